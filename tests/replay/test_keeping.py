"""What is kept within the limit, and what is said about the rest."""

import re

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from slotviz.sources.keras.replay.batches import makes_own_batches
from tests.generations import loops
from tests.generations.generations import WITH_FIT
from tests.replay.problems import BATCH, after_batch, fit, keras, net, regression

NEWEST = WITH_FIT[0]


def test_the_start_the_worst_spike_and_the_first_failure_outlast_the_rest():
    x, y = regression(1200 * BATCH)
    y[200 * BATCH], y[400 * BATCH + 1], x[700 * BATCH + 2] = 30, 900, np.nan
    model, sizes = net(keras.optimizers.Adam(0.01)), []
    run = slotviz.watch(model, rewind="250kB")
    fit(model, x, y, callbacks=[after_batch(lambda _: sizes.append(run._replays.keeper.nbytes))])
    assert 200_000 < max(sizes) <= 250_000
    assert run.at(0).exact
    assert run.explain(400).samples == [400 * BATCH + 1]
    found = run.explain()
    assert (found.step, found.samples, found.cures[0].worked) == (700, [700 * BATCH + 2], True)
    assert re.fullmatch(r"Steps 0 to \d+, .* to 1,200 can be replayed.", run._replay_note())
    for step in (200, 900):
        with pytest.raises(slotviz.SlotvizError, match=f"Step {step} is not kept.*above 250 kB"):
            run.at(step)
    assert "ends early" in repr(run.what_if(700, skip=[700]))


class Choosy(keras.Sequential):
    """It makes no update on a batch whose first input is over 1."""

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        gradients = tape.gradient(loss, self.trainable_weights)

        def update():
            self.optimizer.apply(gradients, self.trainable_weights)

        tf.cond(data[0][0, 0] <= 1, update, lambda: None)
        return {"loss": loss}


@pytest.mark.parametrize("kind", [keras.Sequential, Choosy])
def test_savepoints_between_two_drains_are_dated_rightly(kind):
    x, y = regression(200 * BATCH)
    model, weights = kind([keras.Input((4,)), keras.layers.Dense(1, name="a")]), {}
    model.compile(keras.optimizers.SGD(0.02), "mse")
    model.optimizer.build(model.trainable_weights)
    run = slotviz.watch(model, rewind="300kB")

    def note(_):
        weights[int(model.optimizer.iterations)] = model.get_weights()[0]

    fit(model, x, y, callbacks=[after_batch(note)])
    stretches = run._replays.keeper._stretches
    assert len(stretches) > 5
    assert run._replay_note() == f"Steps 0 to {max(weights)} can be replayed."
    for stretch in stretches[1:]:
        held = (each for each in stretch.savepoint.values() if each.shape == (4, 1))
        np.testing.assert_array_equal(next(held), weights[stretch.position])


def test_a_model_that_is_too_large_says_what_size_would_do():
    def train(size):
        model = net(middle=lambda layers: [layers.Dense(2000)])
        run = slotviz.watch(model, rewind=size)
        fit(model)
        return run, model

    run, _ = train("20kB")
    with pytest.raises(slotviz.SlotvizError, match="rewind allows 20 kB") as refusal:
        run.at(3)
    run, _ = train(re.search('rewind="(.*)"', str(refusal.value))[1])
    assert run._replay_note() == "Steps 0 to 12 can be replayed."


def test_savepoints_that_the_budget_cannot_pay_for_leave_gaps_and_a_note():
    model = net()
    run = slotviz.watch(model, rewind="40kB", budget=1e-6)
    fit(model, epochs=3)
    assert re.match(
        r"Steps 0 to \d+ can be replayed. Some steps in between are missing", run._replay_note()
    )
    assert run.at(2).exact


def mirrored_fit(generation, make):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        return loops.fit(generation, make)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (loops.tape, "a tf.function that takes one batch as its arguments"),
        (loops.loop_in_function, "a tf.function that takes one batch as its arguments"),
        (mirrored_fit, "under a distribution strategy cannot be replayed"),
    ],
)
def test_training_that_cannot_be_replayed_says_why(loop, words):
    model, optimizer, train = loop(NEWEST, NEWEST.adam)
    with slotviz.watch(model, optimizer) as run:
        train()
    with pytest.raises(slotviz.SlotvizError, match=words):
        run.at(1)
    assert words in run._replay_note()


@pytest.mark.thorough
def test_an_eager_fit_is_replayed_as_nearly_as_a_compiled_step_can():
    x, y = regression()
    x[43] = np.nan
    model = net(run_eagerly=True)
    run = slotviz.watch(model)
    fit(model, x, y)
    assert run.explain().samples == [43]


def test_compiling_again_and_turning_it_off(shell):
    model = shell.user_ns["model"] = net()
    run = slotviz.watch(model)
    fit(model)
    model.compile(model.optimizer, "mae")
    with pytest.raises(slotviz.SlotvizError, match="compiled again"):
        run.at(3)
    fit(model)
    assert run._replay_note() == "Steps 12 to 24 can be replayed."
    assert shell.run_line_magic("slotviz", "model --rewind 2GB")._replays.keeper.limit == 2e9
    run = shell.run_line_magic("slotviz", "model --no-rewind")
    fit(model)
    with pytest.raises(slotviz.SlotvizError, match="rewind is off"):
        run.at(25)


def test_the_callback_keeps_from_the_first_step_and_finds_samples():
    x, y = regression()
    x[43] = np.nan
    model, callback = net(), slotviz.Callback(rewind="1MB")
    fit(model, x, y, callbacks=[callback])
    assert callback.run.at(0).exact
    assert callback.run.explain().samples == [43]


def test_only_batches_with_memory_of_their_own_are_kept_without_a_copy():
    rows = tf.data.Dataset.from_tensor_slices(np.zeros((8, 4, 3), "f4"))
    shared = [rows.batch(2), rows.batch(2).map(abs).cache().repeat().prefetch(1)]
    copied = [rows, rows.batch(2).unbatch().prefetch(1), (row for row in rows), None]
    assert all(map(makes_own_batches, shared))
    assert not any(map(makes_own_batches, copied))
