"""Time of `fit` while watched, as a ratio to plain `fit`.

Each arm trains the same model in a process of its own. They take short turns in random order, so
that the machine's drift hits all alike. Identical processes differ in speed by several percent, so
each first trains plainly, and is judged against that. The control stays plain, and shows the noise.
With `--baseline`, one more arm has an open view on the first release of slotviz.

Wall time is noisy, so the ratio is also given "by CPU": the plain arm's wall time, plus the CPU
time that an arm's Python threads took beyond the plain arm's. That leaves out the ops in
TensorFlow's own threads, which `benchmarks.floor` measures.
"""

import argparse
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from benchmarks.intervals import ratio

# The options of `watch`, for each arm that is watched.
WATCHED: dict[str, dict[str, Any]] = {
    "open view": {},
    "view in use": {},
    "no view": {},
    "lean": {"gradients": False, "rewind": False},
}
PEERS = ("TensorBoard", "tf.summary")  # They cost much, so they take every fourth turn.
BASELINE = "baseline"
PEER_STRIDE, SHORT_FIT = 4, 100


class Case(NamedTuple):
    steps_per_turn: int
    turns: int
    steps_per_epoch: int = 100


# They are those of b2fe92a's benchmark, which the baseline runs.
CASES = {
    "small MLP": Case(10, 960, steps_per_epoch=1000),
    "large MLP": Case(1, 1200),
    "CNN": Case(1, 1200),
    "transformer": Case(1, 1200),
    "ResNet50": Case(1, 80, steps_per_epoch=20),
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


def summaries(model: Any, folder: str, interval: int) -> Any:
    """The rate at every step, and histograms of weights and slots at intervals."""
    import keras
    import tensorflow as tf

    writer, steps = tf.summary.create_file_writer(folder), iter(range(10**9))

    def log(batch: int, logs: object) -> None:
        with writer.as_default(step := next(steps)):
            tf.summary.scalar("rate", model.optimizer.learning_rate)
            for variable in (
                (*model.weights, *model.optimizer.variables) if (step + 1) % interval == 0 else ()
            ):
                tf.summary.histogram(variable.path, variable.value)

    return keras.callbacks.LambdaCallback(on_train_batch_end=log)


def compiled(name: str) -> tuple[Any, np.ndarray, np.ndarray, int]:
    """A model that is ready to train, its inputs and targets, and the size of a batch."""
    import keras

    keras.utils.set_random_seed(0)
    model, x = build(name)
    rate = keras.optimizers.schedules.CosineDecay(0.0, 10**6, warmup_target=1e-4, warmup_steps=500)
    model.compile(keras.optimizers.Adam(rate), "mse")
    rows = x.reshape(-1, *x.shape[2:])
    return (
        model,
        rows,
        np.random.default_rng(0).normal(size=(len(rows), 10)).astype("f4"),
        x.shape[1],
    )


class Baton:
    """An arm's end of the pipe. It adds to each report the CPU time of Python's threads."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._used = pipe, self._cpu()

    def send(self, report: Sequence[float]) -> None:
        self._pipe.send((*report, self._cpu() - self._used))

    def recv(self) -> bool:
        goes_on = bool(self._pipe.recv())
        self._used = self._cpu()
        return goes_on

    def _cpu(self) -> float:
        threads = (time.pthread_getcpuclockid(each.ident or 0) for each in threading.enumerate())
        return sum(map(time.clock_gettime, threads))


class Turns:
    """Hands the baton on from within the training function, so that no arm needs a callback."""

    def __init__(self, model: Any, baton: Baton, steps_per_turn: int) -> None:
        self.pacer: Any = None
        self.client: Any = None
        self.is_over, self._steps, self._waited = False, 0, 0.0
        self._model, self._baton, self._steps_per_turn = model, baton, steps_per_turn
        model.make_train_function(force=True)
        self._step, model.train_function = model.train_function, self
        self._started = self.clock()

    def clock(self) -> float:
        """It stands still during the other arms' turns."""
        return time.perf_counter() - self._waited

    def __call__(self, *arguments: Any) -> Any:
        logs = self._step(*arguments)
        self._steps += 1
        if self._steps % self._steps_per_turn == 0:
            self._hand_on()
        return logs

    def _hand_on(self) -> None:
        if self.client:
            self.client.settle()  # Or its work would fall into another arm's turn.
        ended, pacer = self.clock(), self.pacer
        counted = (pacer.spent, pacer.trained) if pacer else (0, 0)
        self._baton.send((ended - self._started, *counted))
        if not self._baton.recv():
            self._model.stop_training = self.is_over = True
        self._waited, self._started = time.perf_counter() - ended, ended


def train(name: str, arm: str, folder: str, pipe: Connection, is_short: bool = False) -> None:
    """With `is_short`, it calls `fit` again and again, on arrays."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import keras
    import tensorflow as tf

    (model, x, y, size), case, baton = compiled(name), CASES[name], Baton(pipe)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(size).cache().repeat()
    arrays = [np.resize(each, (SHORT_FIT * size, *each.shape[1:])) for each in (x, y) if is_short]

    def fit(turns: Turns, callbacks: list[Any]) -> None:
        steps, options = case.steps_per_epoch, {"verbose": 0, "callbacks": callbacks}
        while is_short and not turns.is_over:
            model.fit(*arrays, size, **options)
        if not is_short:
            model.fit(data, epochs=10**6 // steps, steps_per_epoch=steps, shuffle=False, **options)

    fit(Turns(model, baton, case.steps_per_turn), [])
    turns, others = Turns(model, baton, case.steps_per_turn), []
    if arm in WATCHED or arm == BASELINE:
        watch(model, arm, folder, turns)
    elif arm == "TensorBoard":
        others = [keras.callbacks.TensorBoard(folder, 1, write_graph=False)]
    elif arm == "tf.summary":
        others = [summaries(model, folder, min(100, case.steps_per_epoch))]
    fit(turns, others)


def watch(model: Any, arm: str, folder: str, turns: Turns) -> None:
    if arm == BASELINE:  # Its own benchmark has a client that knows its internals.
        sys.path.insert(0, os.path.join(folder, arm))
        del sys.modules["benchmarks"]
    import slotviz
    from benchmarks import client

    if arm == BASELINE:
        importlib.import_module("slotviz.loops.collector").perf_counter = turns.clock
        run = slotviz.watch(model)
        turns.pacer = run._collector.pacer
    else:
        client.use_clock(turns.clock)
        run = slotviz.watch(model, mute="schedule", **WATCHED[arm])
        turns.pacer = run._engine.pacer
    if arm != "no view":
        turns.client = client.Client(run, turns.clock, "use" in arm)


def unpack_baseline(revision: str, folder: str) -> None:
    archive = os.path.join(folder, "baseline.tar")
    subprocess.run(["git", "archive", "--output", archive, revision], check=True)
    shutil.unpack_archive(archive, os.path.join(folder, BASELINE))
    # It only has to find a built view, since no browser takes part.
    shutil.copytree("slotviz/static", os.path.join(folder, BASELINE, "slotviz/static"))


def take_turns(batons: Sequence[Connection], arms: list[str], count: int) -> np.ndarray:
    """Each arm's report at each turn, after a warm-up. It ends their `fit`."""
    warm_up, order = count // 20, np.random.default_rng(0)
    reports = np.full((len(arms), warm_up + count, 4), np.nan)
    for baton in batons:
        baton.recv()
    for turn in range(reports.shape[1]):
        for index in order.permutation(len(arms)):
            if arms[index] not in PEERS or turn % PEER_STRIDE == 0:
                batons[index].send(True)
                reports[index, turn] = batons[index].recv()
    for baton in batons:
        baton.send(False)
    return reports[:, warm_up:]


def measure(name: str, arms: list[str], length: float, is_short: bool, folder: str) -> str:
    context, case = multiprocessing.get_context("spawn"), CASES[name]
    batons, ends = zip(*(context.Pipe() for _ in arms), strict=True)
    workers = [
        context.Process(
            target=train,
            args=(name, arm, folder, end, is_short),
            daemon=True,
        )
        for arm, end in zip(arms, ends, strict=True)
    ]
    for worker in workers:
        worker.start()
    before, after = (take_turns(batons, arms, int(case.turns * length * n)) for n in (0.5, 1))
    for worker in workers:
        worker.kill()
    cells = [name, f"{1000 * after[0, :, 0].mean() / case.steps_per_turn:.1f} ms"]
    for index in range(1, len(arms)):
        cell = ratio(*((phase[index, :, 0], phase[0, :, 0]) for phase in (after, before)))
        by_cpu = ((p[0, :, 0] + p[index, :, 3] - p[0, :, 3], p[0, :, 0]) for p in (after, before))
        cell += f", by CPU {ratio(*by_cpu)}" * (arms[index] not in PEERS)
        _, spent, trained, _ = after[index, -1] - after[index, 0]
        cells.append(f"{cell}, shown {100 * spent / trained:.1f} %" if trained > 0 else cell)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    choices, usual = ["control", *WATCHED, *PEERS], ["control", "open view", "TensorBoard"]
    parser.add_argument("--arms", nargs="+", choices=choices, default=usual)
    parser.add_argument("--short", action="store_true", help="calls of fit of 100 steps, on arrays")
    parser.add_argument("--length", type=float, default=1, help="multiplies the number of turns")
    parser.add_argument("--baseline", choices=["b2fe92a"], help="the release to run beside this")
    options = parser.parse_args()
    arms = [*options.arms, BASELINE] if options.baseline else options.arms
    heads = ["Model", "Step", *arms]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    with tempfile.TemporaryDirectory() as folder:
        if options.baseline:
            unpack_baseline(options.baseline, folder)
        for name in options.models:
            print(
                measure(name, ["plain", *arms], options.length, options.short, folder), flush=True
            )


if __name__ == "__main__":
    main()
