"""What watching adds to `fit`, as a ratio to plain `fit` in the same run.

Identical models train in separate processes, each in one long `fit`: one plain, one plain as a
control, one watched. They take turns of about 50 ms in random order, so that a busy machine slows
them alike. The control's ratio shows the noise that is left.
"""

import argparse
import multiprocessing
import os
import time
from multiprocessing.connection import Connection

import numpy as np

# Layer widths, and steps in a turn.
MODELS = [([64, 64, 10], 40), ([784, 1024, 1024, 10], 4)]
ARMS = ("plain", "control", "watched")
WARM_UP_TURNS, TURNS_PER_BLOCK = 20, 20


def train(widths: list[int], steps: int, arm: str, baton: Connection) -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import keras
    import tensorflow as tf

    import slotviz

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="tanh") for width in widths[1:-1]]
    model = keras.Sequential([keras.Input((widths[0],)), *hidden, keras.layers.Dense(widths[-1])])
    rate = keras.optimizers.schedules.CosineDecay(0.0, 10**6, warmup_target=1e-4, warmup_steps=500)
    model.compile(keras.optimizers.Adam(rate), "mse")
    run = slotviz.watch(model) if arm == "watched" else None
    rng = np.random.default_rng(0)
    arrays = tuple(rng.normal(size=(4096, n)).astype("f4") for n in (widths[0], widths[-1]))
    data = tf.data.Dataset.from_tensor_slices(arrays).batch(32, drop_remainder=True).cache()

    class Turns(keras.callbacks.Callback):
        started = 0.0

        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            if batch % steps == 0:
                baton.send(time.perf_counter() - self.started)
                model.stop_training = not baton.recv()
                if run:
                    run._collector.pacer.rest()  # The others' turns are not its training time.
                self.started = time.perf_counter()

    baton.send(model.count_params())
    model.fit(data.repeat(), steps_per_epoch=10**9, verbose=0, shuffle=False, callbacks=[Turns()])


def ratio(times: np.ndarray, plain: np.ndarray) -> str:
    """The ratio of total times, with a 95 % bootstrap interval over blocks of turns."""
    times, plain = (each.reshape(-1, TURNS_PER_BLOCK).sum(1) for each in (times, plain))
    picks = np.random.default_rng(0).integers(len(plain), size=(2000, len(plain)))
    low, high = np.percentile(times[picks].sum(1) / plain[picks].sum(1), [2.5, 97.5])
    return f"{times.sum() / plain.sum():.3f} ({low:.3f} to {high:.3f})"


def measure(widths: list[int], steps: int, turns: int) -> str:
    context = multiprocessing.get_context("spawn")
    batons, ends = zip(*(context.Pipe() for _ in ARMS), strict=True)
    for arm, end in zip(ARMS, ends, strict=True):
        context.Process(target=train, args=(widths, steps, arm, end), daemon=True).start()
    weights = [(baton.recv(), baton.recv())[0] for baton in batons]
    times, order = np.zeros((len(ARMS), WARM_UP_TURNS + turns)), np.random.default_rng(0)
    for turn in range(times.shape[1]):
        for index in order.permutation(len(ARMS)):
            batons[index].send(True)
            times[index, turn] = batons[index].recv()
    for baton in batons:
        baton.send(False)
    plain, *others = times[:, WARM_UP_TURNS:]
    cells = [f"{weights[0]:,}", f"{1000 * plain.mean() / steps:.1f} ms"]
    return f"| {' | '.join(cells + [ratio(each, plain) for each in others])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=25, help=f"of {TURNS_PER_BLOCK} turns")
    turns = parser.parse_args().blocks * TURNS_PER_BLOCK
    print("| Weights | Step | Control | Watched |\n|---|---|---|---|")
    for widths, steps in MODELS:
        print(measure(widths, steps, turns), flush=True)


if __name__ == "__main__":
    main()
