"""Ctrl-C at each line of slotviz that a real training step executes."""

from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations import loops
from tests.generations.generations import KERAS3, WITH_FIT, X, Y, linear_model
from tests.interrupts import interrupt_at, lines_of

NEWEST = WITH_FIT[0]
# The engine's own tests interrupt the rest, in a fraction of the time.
HOOKS = ["sources/patches", "sources/outbox", "sources/keras/track", "sources/tensorflow/journal"]
EXHAUSTIVE = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        not KERAS3, reason="It takes minutes, so only the newest TensorFlow has it."
    ),
]


def schedule():
    return NEWEST.keras.optimizers.schedules.InverseTimeDecay(0.01, 1, 1.0)


def fit():
    model, optimizer, _ = loops.fit(NEWEST, lambda: NEWEST.optimizers.Adam(schedule()))
    data = tf.data.Dataset.from_tensors((X[0], Y[0]))
    return model, optimizer, lambda: model.fit(data, verbose=0, shuffle=False)


def train_on_batch():
    model, optimizer, _ = fit()
    return model, optimizer, lambda: model.train_on_batch(X[0], Y[0])


def eager(wrap=lambda step: step):
    model, optimizer = linear_model(NEWEST), NEWEST.optimizers.Adam(schedule())
    variables = model.trainable_variables
    return model, optimizer, wrap(lambda: loops._step(model, optimizer, variables, X[0], Y[0]))


def function():
    return eager(tf.function)


def traced_earlier():
    model, optimizer, step = function()
    step()
    return model, optimizer, step


def session():
    v1, graph = tf.compat.v1, tf.Graph()
    with graph.as_default():
        weight, counter = v1.get_variable("w", [3]), v1.train.create_global_step()
        optimizer = v1.train.MomentumOptimizer(
            v1.train.inverse_time_decay(0.01, counter, 1, 1), 0.9
        )
        update = optimizer.minimize(tf.reduce_sum(weight * weight), counter)
        opened = v1.Session()
        opened.run(v1.global_variables_initializer())
    return opened, optimizer, lambda: opened.run(update)


@pytest.mark.slow
@pytest.mark.parametrize(
    "within",
    [[*HOOKS, "sources/keras/graph_mode/feed"], pytest.param([""], marks=EXHAUSTIVE)],
    ids=["hooks", "all"],
)
@pytest.mark.parametrize(
    "loop",
    [
        fit,
        function,
        session,
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in (train_on_batch, eager, traced_earlier)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(900)
@pytest.mark.one_in(3)
def test_after_an_interrupt_at_any_line_the_run_goes_on_whole(loop, within):
    model, optimizer, step = loop()
    if loop is session:
        run = slotviz.watch(None, optimizer, session=model, every=1)
    else:
        run = slotviz.watch(model, optimizer, every=1)

    def counter():
        if loop is session:
            return model.run(tf.compat.v1.train.get_global_step(model.graph))
        return int(optimizer.iterations.numpy())

    first = counter()
    for _ in range(3):
        step()
    places, reached = lines_of(step, within), set()
    for place in places:
        reached |= {place} if interrupt_at(place, step) else set()
        if loop is not fit:  # There the next interrupted call does as well, in half the time.
            step()
        rate = run.learning_rate
        assert rate.steps.tolist() == list(range(first, counter())), place
        assert not rate.segments.any(), place
    # Some lines run only early in a run, or when the clock says so.
    usual = set(places).intersection(*(lines_of(step, within) for _ in range(3)))
    assert len(usual & reached) > 0.95 * len(usual) > 80
    rate = run.learning_rate
    np.testing.assert_allclose(rate.values, 0.01 / (1 + rate.steps), 1e-5)
    if loop in (fit, train_on_batch):
        assert run.series["loss"].steps.tolist() == rate.steps.tolist()
        assert run.series["loss"].source == "applied"
    run.break_when(counter() + 1, "stop")
    with nullcontext() if loop is fit else pytest.raises(slotviz.StopTraining):
        step()
    assert run._current().markers[-1] == (counter(), "stopped")
