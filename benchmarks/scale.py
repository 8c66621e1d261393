"""Frames, memory and start-up at large sizes. Each figure comes from a process of its own."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np

import slotviz

# It takes so many steps, and calls the function after each.
Training = Callable[[int, Callable[[], None]], None]


def best(work: Callable[[], object], times: int = 5) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(times))


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that the process grows by while it runs."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    start, done = resident(), threading.Event()
    seen = [start]

    def follow() -> None:
        while not done.wait(0.001):
            seen.append(resident())

    thread = threading.Thread(target=follow)
    thread.start()
    work()
    done.set()
    thread.join()
    return max(seen) - start


def stepper(variables: list[Any]) -> tuple[Any, Callable[[], None]]:
    """Adam on gradients of noise, built with no trace, which takes long for many variables."""
    import keras
    import tensorflow as tf

    optimizer = keras.optimizers.Adam()
    gradients = [tf.random.normal(each.shape, stddev=0.01) for each in variables]
    optimizer.apply(gradients, variables)
    return optimizer, lambda: optimizer.apply(gradients, variables)


def frame_time(run: Any, step: Callable[[], None], times: int = 5) -> float:
    """With `every=1`, slotviz's own time in a step is one whole frame, with both its samples."""
    pacer, costs = run._engine.pacer, []
    for _ in range(times):
        before = pacer.spent
        step()
        costs.append(pacer.spent - before)
    return min(costs)


def time_calls(owner: Any, name: str) -> list[float]:
    """The seconds of each call of this method from now on."""
    method, seconds = getattr(owner, name), []
    setattr(owner, name, lambda *given: seconds.append(best(lambda: method(*given), 1)))
    return seconds


def frame_costs(model: Any, optimizer: Any, train: Training, rounds: int) -> dict[str, float]:
    """The median seconds of a frame and its yardsticks. Each is timed right after an update, since
    that leaves the processor's caches as a frame finds them."""
    variables = [*model.weights, *optimizer.variables[2:]]
    others = {".numpy() on each": lambda: deque((each.numpy() for each in variables), 0)}
    with slotviz.watch(model, optimizer, every=1) as run:
        if hasattr(run, "_engine"):
            collector, sampler = run._engine._collector, run._engine._sampler
            source, keys = sampler._source, run._current().catalog.stored

            def passes_alone() -> None:
                """The floor of a full frame: no derived quantity, no rule and no history."""
                sampler._passes.before.run(source)
                sampler._passes.frame.run(source)

            others["its two passes alone"] = passes_alone
            others["quick frame"] = sampler.quick_frame
            others["fetching alone"] = lambda: deque(source.read(keys), 0)
        else:  # The first release, as a baseline.
            collector = run._collector.readings
            sampler = collector.reader
        samples, frames = time_calls(sampler, "begin"), time_calls(collector, "take_frame")
        train(rounds + 1, lambda: None)
        found = {"full frame": np.add(samples[1 : rounds + 1], frames[1 : rounds + 1])}
        collector._pacer.every, turns = 10**9, itertools.cycle(others)
        found |= {name: [] for name in others}
        train(rounds * len(others), lambda: found[n := next(turns)].append(best(others[n], 1)))
    views = [np.asarray(each.value.value()) for each in variables]
    found["one read"] = [best(lambda: [each.max() for each in views])]
    return {name: float(np.median(seconds)) for name, seconds in found.items()}


def report_frames(name: str, costs: dict[str, float], yardstick: str) -> None:
    print(f"{name}, in ms and as a ratio to {yardstick}:")
    for what, seconds in costs.items():
        print(f"  {what:22} {1e3 * seconds:8.2f} {seconds / costs[yardstick]:7.2f}")


def small_frames() -> None:
    """The demo's network and a wide one, in `fit` on the demo's digits."""
    import keras
    from keras import layers
    from sklearn.datasets import load_digits

    digits, images = load_digits(), keras.Input((8, 8, 1))
    x, y = digits.images[..., None].astype("f4") / 16, digits.target
    filters = [layers.Conv2D(count, 3, activation="relu") for count in (32, 16)]
    top = [layers.Flatten(), layers.Dropout(0.4), layers.Dense(128, "relu"), layers.Dense(10)]
    flat = layers.Flatten()(images)
    joined = layers.Add()([layers.Dense(32)(flat) for _ in range(100)])
    for name, model in (
        ("The demo's CNN", keras.Sequential([images, *filters, *top])),
        ("202 variables", keras.Model(images, layers.Dense(10)(joined))),
    ):
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.optimizer.build(model.trainable_variables)

        def train(steps: int, after: Callable[[], None], model: Any = model) -> None:
            rows = np.arange(32 * steps) % len(x)
            callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: after())
            model.fit(x[rows], y[rows], 32, verbose=0, callbacks=[callback])

        report_frames(name, frame_costs(model, model.optimizer, train, 25), ".numpy() on each")


def demo_frames() -> None:
    """The frames in the first 10,000 steps of demo.ipynb's own run, with a view left open."""
    from benchmarks.client import Client

    cells = json.loads(Path("demo.ipynb").read_text())["cells"]
    names: dict[str, Any] = {}
    for cell in [each for each in cells if each["cell_type"] == "code"][:2]:
        exec("".join(cell["source"]), names)
    model, epochs = names["model"], 10_000 * names["EPOCHS"] // names["STEPS"]
    with slotviz.watch(model) as run:
        Client(run, time.perf_counter)
        fit = partial(model.fit, names["x"], names["y"], names["BATCH_SIZE"], epochs, verbose=0)
        seconds = best(fit, 1)
        frames, steps, cost = len(run.frames), len(run.learning_rate), run._engine.pacer.cost
    print(f"The demo: {frames} frames in {steps:,} steps and {seconds:.0f} s, shown {cost:.1%}")


def large_frames() -> None:
    import keras

    dense = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(4096)])
    for name, model in (
        ("A 4096 × 4096 layer", dense),
        ("ResNet50", keras.applications.ResNet50(weights=None)),
    ):
        optimizer, step = stepper(model.trainable_variables)

        def train(steps: int, after: Callable[[], None], step: Any = step) -> None:
            for _ in range(steps):
                step()
                after()

        report_frames(name, frame_costs(model, optimizer, train, 3), "one read")


def histograms() -> None:
    import tensorflow as tf

    tensor = tf.random.normal((4096, 4096))
    with (
        tempfile.TemporaryDirectory() as folder,
        tf.summary.create_file_writer(folder).as_default(0),
    ):
        seconds = best(lambda: tf.summary.histogram("h", tensor), 2)
    print(f"tf.summary.histogram: {seconds / best(np.asarray(tensor).max):.0f} × one read")


def embedding() -> None:
    import tensorflow as tf
    import tf_keras

    table = tf.Variable(tf.random.normal((1 << 21, 128)), name="embeddings")
    optimizer = tf_keras.optimizers.legacy.Ftrl()  # Two slots, and a step that is truly sparse.

    @tf.function
    def step() -> None:
        ids = tf.random.uniform([512], 0, table.shape[0], tf.int32)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    before = best(step, 300)
    runs = []
    first = peak_bytes(lambda: runs.append(slotviz.watch([table], optimizer, every=10**9)))
    later = peak_bytes(lambda: runs[0]._engine.catch_up(frame=True))
    runs[0].detach()
    print(
        f"1 GB embedding and two slots: {first / 1e6:.0f} MB at the first frame, "
        f"{later / 1e6:.0f} MB at a later one; steps afterwards "
        f"take {best(step, 300) / before:.2f} × as long as before"
    )


def wide_model(variables: int) -> Any:
    """Keras itself cannot build a chain of so many layers."""
    import keras

    inputs = keras.Input((16,))
    branches = [keras.layers.Dense(16)(inputs) for _ in range(variables // 2)]
    return keras.Model(inputs, keras.layers.Add()(branches))


def variables() -> None:
    results = []
    for count in (200, 2000):
        model = wide_model(count)
        optimizer, step = stepper(model.trainable_variables)
        attach = best(lambda m=model, o=optimizer: slotviz.watch(m, o, every=1), 1)
        run = slotviz.current()
        results.append((attach, frame_time(run, step, 2), run._current().frames.all[-1].nbytes))
        run.detach()
    attach, frame, size = np.divide(*results[::-1])
    print(f"2,000 variables: attach {results[1][0]:.2f} s, a frame {results[1][1]:.2f} s")
    print(f"10 × the variables: attach {attach:.1f} ×, frame {frame:.1f} ×, its bytes {size:.1f} ×")


def weights() -> None:
    import keras

    results = []
    for rows in (1024, 10240):
        weight = [keras.Variable(keras.random.normal((rows, 2048)))]
        optimizer, step = stepper(weight)
        with slotviz.watch(weight, optimizer, every=1) as run:
            results.append((frame_time(run, step), run._current().frames.all[-1].nbytes))
    frame, size = np.divide(*results[::-1])
    print(f"10 × the weights: frame {frame:.1f} ×, its bytes {size:.1f} ×")


def long_run() -> tuple[Any, Callable[[], None]]:
    """A run, and a function that takes a thousand of its steps. One step has a spike."""
    import keras
    import tensorflow as tf

    weight = keras.Variable(keras.random.normal((32, 32)), name="w")
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1e-3, 10**6), 0.9)
    optimizer.build([weight])

    @tf.function(jit_compile=True)
    def thousand_steps() -> None:
        for _ in tf.range(1000):
            slotviz.tap("probe", tf.where(tf.equal(optimizer.iterations, 7_777), 50.0, 1.0))
            slotviz.tap("loss", tf.reduce_mean(weight.value**2))
            optimizer.apply([weight.value * 1e-3], [weight])

    return slotviz.watch([weight], optimizer, memory="64MB", every=1000), thousand_steps


def steps() -> None:
    from slotviz.view import data

    (run, thousand_steps), results = long_run(), []
    for calls in (100, 900):
        for _ in range(calls):
            thousand_steps()
        history = run._current()
        results.append(
            (run._engine.pacer.spent, history.nbytes, best(lambda h=history: data.timeline(h)))
        )
    peak = max(line.values.max() for line in data.timeline(history).lines if line.name == "probe")
    print(
        f"1,000,000 steps: {history.nbytes / 1e6:.0f} MB of 64 MB, "
        f"{len(run.learning_rate):,} rates kept, a one-step spike of 50 drawn as {peak:.0f}, "
        f"a timeline in {1e3 * results[1][2]:.0f} ms"
    )
    spent, size, timeline = np.divide(*results[::-1])
    print(f"10 × the steps: time {spent:.1f} ×, bytes {size:.1f} ×, timeline {timeline:.1f} ×")


def imports() -> None:
    shell = "from IPython import InteractiveShell; shell = InteractiveShell.instance()"
    for name, setup, code in (
        ("import slotviz", "", "import slotviz"),
        ("%load_ext slotviz", shell, "shell.run_line_magic('load_ext', 'slotviz')"),
    ):
        script = (
            f"import time\n{setup}\nt = time.perf_counter()\n{code}\nprint(time.perf_counter() - t)"
        )
        seconds = min(
            float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)
        )
        print(f"{name}: {seconds:.2f} s")


def breakpoints() -> None:
    from benchmarks.overhead import build

    for name, count in (("small MLP", 1000), ("large MLP", 60)):
        model, x = build(name)
        model.compile("adam", "mse")
        x = np.resize(x, (count * 32, x.shape[-1]))
        # Noise, since a target that can be met would let the gradients vanish.
        y, times = np.random.default_rng(0).normal(size=(len(x), 10)).astype("f4"), []
        for condition in (None, 10**9, "nonfinite") * 12:
            with slotviz.watch(model) as run:
                if condition:
                    run.break_when(condition)
                times.append(best(lambda m=model, x=x, y=y: m.fit(x, y, 32, verbose=0), 1))
        # The machine's speed drifts, so each round is its own yardstick. The first one traces.
        rounds = np.reshape(times, (-1, 3))[1:]
        _, at_step, nonfinite = np.median(rounds / rounds[:, :1], axis=0)
        print(
            f"{name}, against plain watching: "
            f"a breakpoint at a step {at_step:.2f} ×, "
            f"on nonfinite {nonfinite:.2f} ×"
        )


FRAMES = (small_frames, large_frames)
OTHERS = (demo_frames, histograms, embedding, variables, weights, steps, imports, breakpoints)
PARTS = {part.__name__: part for part in (*FRAMES, *OTHERS)}


def run_baseline(revision: str, name: str) -> None:
    print(f"With {revision}:", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision, "slotviz"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        environment = {**os.environ, "PYTHONPATH": folder}
        subprocess.run([sys.executable, __file__, name], env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(PARTS))
    parser.add_argument("--baseline", metavar="REVISION", help="times that one's frames as well")
    options = parser.parse_args()
    for name in [options.part] if options.part else PARTS:
        if options.part:
            PARTS[name]()
        else:
            subprocess.run([sys.executable, "-m", "benchmarks.scale", name], check=True)
        if options.baseline and PARTS[name] in FRAMES:
            run_baseline(options.baseline, name)
