"""Each generation's run, read back from its recording."""

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations import loops
from tests.generations.generations import EVERY, STEPS, V1, numpy_adam
from tests.generations.test_graph_mode import Problem
from tests.recordings.histories import drawn_values


def assert_recorded(path, generation, variable):
    run, rates = slotviz.load(path), generation.rates(range(STEPS))
    np.testing.assert_allclose(run.learning_rate.values, rates, rtol=1e-5)
    second_moment = drawn_values(run, variable, generation.moments[1], STEPS)
    np.testing.assert_allclose(second_moment, numpy_adam(rates)["v"], rtol=1e-3)


@pytest.mark.parametrize("generation", EVERY, ids=str)
def test_a_compiled_loop(generation, tmp_path):
    model, optimizer, train = loops.function(generation, generation.adam)
    with slotviz.watch(model, optimizer, record=tmp_path / "job.slotviz"):
        train()
    assert_recorded(tmp_path / "job.slotviz", generation, "dense/kernel")


def test_a_session_that_is_closed_before_the_run(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        problem, optimizer = Problem(), V1.adam()
        op = optimizer.minimize(problem.loss)
        session.run(tf.compat.v1.global_variables_initializer())
        run = slotviz.watch(None, optimizer, session=session, record=tmp_path / "job.slotviz")
        problem.train(session, op)
    run.detach()
    assert_recorded(tmp_path / "job.slotviz", V1, "dense/kernel")
