"""What watching adds to `fit`, as a ratio to plain `fit` in the same process.

Three identical models take turns at short rounds, in random order: one plain, one plain as a
control, one watched. The control's ratio shows the noise.
"""

import argparse
import os
import time
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import slotviz

# Name -> layer widths and steps in a round.
MODELS = {"small": ([64, 64, 10], 400), "large": ([784, 1024, 1024, 10], 60)}


def trainer(
    widths: list[int], steps: int, watched: bool
) -> tuple[keras.Model, Callable[[], float]]:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="relu") for width in widths[1:-1]]
    model = keras.Sequential([keras.Input((widths[0],)), *hidden, keras.layers.Dense(widths[-1])])
    rate = keras.optimizers.schedules.CosineDecay(0.0, 10**6, warmup_target=1e-4, warmup_steps=500)
    model.compile(keras.optimizers.Adam(rate), "mse")
    if watched:
        slotviz.watch(model)
    # Fresh noise keeps the gradients alive: denormal moments would slow the later rounds.
    rng = np.random.default_rng(0)
    arrays = tuple(rng.normal(size=(1024, n)).astype("f4") for n in (widths[0], widths[-1]))
    data = (
        tf.data.Dataset.from_tensor_slices(arrays).batch(32, drop_remainder=True).cache().repeat()
    )

    def one_round() -> float:
        started = time.perf_counter()
        model.fit(data, steps_per_epoch=steps, verbose=0, shuffle=False)
        return time.perf_counter() - started

    return model, one_round


def ratio(times: np.ndarray, plain: np.ndarray) -> str:
    """The ratio of total times, with a 95 % bootstrap interval over rounds."""
    picks = np.random.default_rng(0).integers(len(plain), size=(2000, len(plain)))
    low, high = np.percentile(times[picks].sum(1) / plain[picks].sum(1), [2.5, 97.5])
    return f"{times.sum() / plain.sum():.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    print("| Weights | Step | Control | Watched |\n|---|---|---|---|")
    for widths, steps in MODELS.values():
        models, arms = zip(*(trainer(widths, steps, w) for w in (False, False, True)), strict=True)
        for arm in arms * 2:
            arm()
        times, order = np.zeros((3, rounds)), np.random.default_rng(0)
        for turn in range(rounds):
            for index in order.permutation(3):
                times[index, turn] = arms[index]()
        plain, control, watched = times
        step = f"{1000 * plain.mean() / steps:.1f} ms"
        cells = f"{models[0].count_params():,}", step, ratio(control, plain), ratio(watched, plain)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
