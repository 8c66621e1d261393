"""The least that watching can add to a step of `fit`: its graph ops, and one Python wrapper.

One model is traced plainly and while watched, and the runs are then detached, so no hook is left.
The traces share their variables and take turns, which takes out the differences between models.
Two traces of one step differ by a point or two, so each arm has several. The last column is the
least that a short `fit` adds besides: the frame at its end, as a share of its steps' time.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

from benchmarks.overhead import SHORT_FIT, WATCHED, compiled
from benchmarks.scale import best

ROUNDS = {"small MLP": 600, "large MLP": 100, "CNN": 100, "transformer": 100}
STEPS, TRACES = 2, 3  # Steps in a turn, after one that is not timed. Traces of each arm.


def wrapped(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """All that a wrapper must do to notice a NaN: it looks at the loss."""

    def wrapper(iterator: Any) -> Any:
        logs = step(iterator)
        float(logs["loss"]._numpy())  # `float` alone takes several times as long.
        return logs

    return wrapper


def measure(name: str, share: float) -> str:
    import tensorflow as tf

    import slotviz

    model, x, y, size = compiled(name)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(size).cache().repeat()
    fit = functools.partial(model.fit, data, steps_per_epoch=40, verbose=0, shuffle=False)

    iterator, draws, frames = iter(data), np.random.default_rng(0), []

    def traced(options: dict[str, Any] | None) -> Callable[[Any], Any]:
        run = None if options is None else slotviz.watch(model, mute="schedule", **options)
        model.make_train_function(force=True)
        fit()
        fit()  # The norms are paced by the time of these steps, which include no tracing.
        if run:
            model.train_function(iterator)
            frames.append(best(run._engine._collector.take_frame, 1))
            run.detach()
        return model.train_function

    steps = []
    for _ in range(TRACES):
        plain, control, *watched = map(traced, (None, None, WATCHED["lean"], WATCHED["open view"]))
        steps += [plain, control, *map(wrapped, (plain, *watched))]
    times = np.zeros((int(ROUNDS[name] * share), len(steps)))
    for row in times:
        for index in draws.permutation(len(steps)):
            steps[index](iterator)
            started = time.perf_counter()
            for _ in range(STEPS):
                steps[index](iterator)
            row[index] = (time.perf_counter() - started) / STEPS
    times = np.median(times.reshape(len(times), TRACES, -1), axis=1)
    ratios = times[:, 1:] / times[:, :1]
    drawn = np.median(ratios[draws.integers(len(ratios), size=(1000, len(ratios)))], axis=1)
    bounds = zip(np.median(ratios, axis=0), *np.percentile(drawn, [2.5, 97.5], axis=0), strict=True)
    cells = [f"{found:.3f} ({low:.3f}–{high:.3f})" for found, low, high in bounds]
    step = np.median(times[:, 0])
    cells.append(f"{np.median(frames) / (SHORT_FIT * step):.1%}")
    return f"| {name} | {1000 * step:.1f} ms | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(ROUNDS), default=list(ROUNDS))
    parser.add_argument("--length", type=float, default=1, help="multiplies the number of rounds")
    options = parser.parse_args()
    heads = "Model", "Step", "Control", "The loss alone", "Lean", "Defaults", "A last frame"
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for name in options.models:
        print(measure(name, options.length), flush=True)


if __name__ == "__main__":
    main()
