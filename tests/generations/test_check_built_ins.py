"""Every built-in optimizer passes `slotviz.check`, but for the defects in docs/porting.md."""

import inspect

import numpy as np
import pytest

import slotviz
from tests.generations.generations import (
    HAS_KERAS3,
    KERAS2,
    KERAS3,
    KERNEL,
    LEGACY,
    X,
    Y,
    linear_model,
)

pytestmark = pytest.mark.slow
DEFECTS = {
    ("keras3", "ScheduleFreeAdamW"): {("trace-time", "error")},
    ("keras2", "Nadam"): {("trace-time", "error"), ("state-not-saved", "error")},
}
if "adaptive_epsilon" in inspect.signature(KERAS2.optimizers.Adam).parameters:
    DEFECTS["keras2", "Adam"] = {("config", "error")}


def built_ins(generation):
    members = ((name, getattr(generation.optimizers, name)) for name in dir(generation.optimizers))
    kinds = {n for n, k in members if isinstance(k, type) and issubclass(k, generation.base)}
    return sorted(kinds - {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"})


# Beside Keras 3, the older ones are left to the environments that have only them.
CASES = [(g, name) for g in KERAS3 or [KERAS2, LEGACY] for name in built_ins(g)]
CASES += [(KERAS2, "Adam")] * HAS_KERAS3
# The commonest two, and those about which `check` has something to say.
ALWAYS_CHECKED = {"SGD", "Adam", "Adagrad", "ScheduleFreeAdamW"}


@pytest.mark.parametrize(
    ("generation", "name"),
    [
        pytest.param(generation, name, marks=() if name in ALWAYS_CHECKED else pytest.mark.thorough)
        for generation, name in CASES
    ],
    ids=str,
)
def test_built_in(generation, name):
    report = slotviz.check(getattr(generation.optimizers, name))
    found = {(f.kind, f.severity) for f in report.findings if f.severity != "info"}
    assert found == DEFECTS.get((generation.name, name), set())
    if (generation.name, name) == ("keras3", "Adagrad"):
        assert "occurs twice" in report.findings[0].message


@pytest.mark.parametrize("generation", KERAS3, ids=str)
def test_wrappers_and_options(generation):
    optimizers = generation.optimizers
    inner = optimizers.SGD(generation.schedule(), 0.9, use_ema=True, gradient_accumulation_steps=2)
    several = optimizers.OptimizerMap(optimizers.SGD(), {".*bias": optimizers.SGD(0.1, 0.9)})
    for optimizer in (optimizers.LossScaleOptimizer(inner), optimizers.MultiOptimizer(several)):
        assert slotviz.check(optimizer).findings == []


@pytest.mark.parametrize(
    ("generation", "name"),
    [*((g, "ScheduleFreeAdamW") for g in KERAS3), (KERAS2, "Nadam")],
    ids=str,
)
def test_the_tracing_defects_are_real(generation, name):
    """Shown under `fit`, without slotviz."""
    moves = []
    for eagerly in (True, False):
        model = linear_model(generation)
        model.compile(getattr(generation.optimizers, name)(), "mse", run_eagerly=eagerly)
        model.fit(X[0], Y[0], verbose=0)
        moves.append(model.get_weights()[1] if name == "Nadam" else model.get_weights()[0] - KERNEL)
    assert not np.allclose(*moves, rtol=0.1)
