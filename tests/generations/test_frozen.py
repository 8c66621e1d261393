"""`trainable` changed with no `compile`. Keras 2 hides that for the length of each `fit`."""

import pytest

import slotviz
from tests.generations.generations import KERAS2, WITH_FIT, X, Y


def two_layers(generation, trainable):
    keras = generation.keras
    first = keras.layers.Dense(4, name="first", trainable=trainable)
    model = keras.Sequential([keras.Input((3,)), first, keras.layers.Dense(2)])
    model.compile(generation.optimizers.Adam(), "mse")
    return model, first


@pytest.mark.parametrize(("trainable", "kind"), [(True, "frozen-moving"), (False, "not-training")])
@pytest.mark.parametrize("generation", WITH_FIT, ids=str)
def test_a_flag_that_training_ignores_is_found(generation, trainable, kind):
    model, first = two_layers(generation, trainable)
    run = slotviz.watch(model, mute="no-slots")
    for _ in range(2):
        assert not run.findings
        model.fit(X.reshape(-1, 3), Y.reshape(-1, 2), 4, verbose=0)
        first.trainable = not trainable
    (finding,) = run.findings
    assert (finding.kind, finding.step, finding.variables[0]) == (kind, 6, "first/kernel")


def test_keras_2s_way_to_train_a_frozen_discriminator_is_no_fault():
    model, _ = two_layers(KERAS2, True)
    model.trainable = False
    run = slotviz.watch(model, mute="no-slots")
    for x, y in zip(X, Y):
        model.train_on_batch(x, y)
    assert run.findings == []
