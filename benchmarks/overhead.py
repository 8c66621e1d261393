"""Time of `fit` while watched, as a ratio to plain `fit`.

Each arm trains the same model in a process of its own. They take short turns in random order, so
that the machine's drift hits all alike. The control is a second plain arm, and shows the noise.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

ARMS = ("plain", "control", "no view", "open view", "view in use", "TensorBoard", "tf.summary")
BLOCKS = 20


class Case(NamedTuple):
    steps_per_turn: int
    turns: int
    steps_per_epoch: int = 100


CASES = {
    "small MLP": Case(10, 1200, steps_per_epoch=1000),
    "large MLP": Case(1, 1200),
    "CNN": Case(1, 1200),
    "transformer": Case(1, 1200),
    "ResNet50": Case(1, 100),
}


def build(name: str) -> tuple[Any, np.ndarray]:
    """A model, and inputs for a few batches."""
    import keras
    from keras import layers

    rng = np.random.default_rng(0)
    if name.endswith("MLP"):
        widths = [64, 64, 10] if name == "small MLP" else [784, 1024, 1024, 10]
        hidden = [layers.Dense(width, "tanh") for width in widths[1:-1]]
        model = keras.Sequential([keras.Input((widths[0],)), *hidden, layers.Dense(10)])
        return model, rng.normal(size=(128, 32, widths[0])).astype("f4")
    if name == "CNN":
        blocks = [
            layer
            for filters in (16, 32, 64)
            for layer in (layers.Conv2D(filters, 3, 2), layers.BatchNormalization(), layers.ReLU())
        ]
        top = [layers.Flatten(), layers.Dense(10)]
        model = keras.Sequential([keras.Input((32, 32, 3)), *blocks, *top])
        return model, rng.normal(size=(16, 64, 32, 32, 3)).astype("f4")
    if name == "transformer":
        ids = keras.Input((32,), dtype="int32")
        x = layers.Embedding(2000, 64)(ids)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "gelu")(x)))
        model = keras.Model(ids, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
        return model, rng.integers(2000, size=(64, 16, 32), dtype="i4")
    options = {"input_shape": (32, 32, 3), "classes": 10, "classifier_activation": None}
    model = keras.applications.ResNet50(weights=None, **options)
    return model, rng.normal(size=(16, 8, 32, 32, 3)).astype("f4")


def summaries(model: Any, folder: str) -> Any:
    """The rate at every step, and histograms of weights and slots at every hundredth."""
    import keras
    import tensorflow as tf

    writer, steps = tf.summary.create_file_writer(folder), iter(range(10**9))

    def log(batch: int, logs: object) -> None:
        with writer.as_default(step := next(steps)):
            tf.summary.scalar("rate", model.optimizer.learning_rate)
            for variable in (
                (*model.weights, *model.optimizer.variables) if step % 100 == 99 else ()
            ):
                tf.summary.histogram(variable.path, variable.value)

    return keras.callbacks.LambdaCallback(on_train_batch_end=log)


def train(name: str, arm: str, folder: str, baton: Connection) -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import keras
    import tensorflow as tf

    import slotviz
    from benchmarks.client import Client

    keras.utils.set_random_seed(0)
    (model, x), case = build(name), CASES[name]
    rate = keras.optimizers.schedules.CosineDecay(0.0, 10**6, warmup_target=1e-4, warmup_steps=500)
    model.compile(keras.optimizers.Adam(rate), "mse")
    y = np.random.default_rng(0).normal(size=(*x.shape[:2], 10)).astype("f4")

    class Turns(keras.callbacks.Callback):
        steps, elapsed, started = 0, 0.0, time.perf_counter()

        def clock(self) -> float:
            return self.elapsed + (time.perf_counter() - self.started if self.started else 0)

        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            self.steps += 1
            if self.steps % case.steps_per_turn == 0:
                if client:
                    client.settle()  # Or its work would fall into another arm's turn.
                took, self.started = time.perf_counter() - self.started, 0.0
                self.elapsed += took
                pacer = run._collector.pacer if run else None
                baton.send((took, pacer.spent if pacer else 0, pacer.trained if pacer else 0))
                model.stop_training = not baton.recv()
                if pacer:
                    pacer.rest()  # The others' turns are not its training time.
                self.started = time.perf_counter()

    callbacks, run = [Turns()], slotviz.watch(model) if "view" in arm else None
    client = Client(run, callbacks[0].clock, "use" in arm) if run and arm != "no view" else None
    if arm == "TensorBoard":
        callbacks.insert(0, keras.callbacks.TensorBoard(folder, 1, write_graph=False))
    elif arm == "tf.summary":
        callbacks.insert(0, summaries(model, folder))
    baton.send(model.count_params())
    data = tf.data.Dataset.from_tensor_slices((x, y)).cache().repeat()
    options = {"steps_per_epoch": case.steps_per_epoch, "shuffle": False, "verbose": 0}
    model.fit(data, epochs=10**6 // case.steps_per_epoch, callbacks=callbacks, **options)


def ratio(times: np.ndarray, plain: np.ndarray) -> str:
    """The ratio of total times, with a 95 % bootstrap interval over blocks of turns."""
    times, plain = (each.reshape(BLOCKS, -1).sum(1) for each in (times, plain))
    picks = np.random.default_rng(0).integers(BLOCKS, size=(2000, BLOCKS))
    low, high = np.percentile(times[picks].sum(1) / plain[picks].sum(1), [2.5, 97.5])
    digits = 3 if high - low < 0.1 else 2
    return f"{times.sum() / plain.sum():.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def measure(name: str, arms: list[str], length: int, folder: str) -> str:
    context, case = multiprocessing.get_context("spawn"), CASES[name]
    batons, ends = zip(*(context.Pipe() for _ in arms), strict=True)
    workers = [
        context.Process(target=train, args=(name, arm, folder, end), daemon=True)
        for arm, end in zip(arms, ends, strict=True)
    ]
    for worker in workers:
        worker.start()
    weights = [(baton.recv(), baton.recv())[0] for baton in batons]
    warm_up, order = case.turns // 15, np.random.default_rng(0)
    reports = np.zeros((len(arms), warm_up + case.turns * length, 3))
    for turn in range(reports.shape[1]):
        for index in order.permutation(len(arms)):
            batons[index].send(True)
            reports[index, turn] = batons[index].recv()
    for worker in workers:
        worker.kill()
    plain, *others = reports[:, warm_up:, 0]
    cells = [name, f"{weights[0]:,}", f"{1000 * plain.mean() / case.steps_per_turn:.1f} ms"]
    ratios = [ratio(each, plain) for each in others]
    for index, (_, spent, trained) in enumerate(reports[1:, -1] - reports[1:, warm_up - 1]):
        ratios[index] += f", shown {100 * spent / trained:.1f} %" if trained else ""
    return f"| {' | '.join(cells + ratios)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--length", type=int, default=1, help="multiplies the number of turns")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    arms = list(ARMS[:5] if options.no_peers else ARMS)
    heads = ["Model", "Weights", "Step", *arms[1:]]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            print(measure(name, arms, options.length, folder), flush=True)


if __name__ == "__main__":
    main()
