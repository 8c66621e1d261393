"""Saving, loading and copying an optimizer on `slotviz.compat.OptimizerV2`."""

import copy

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations.generations import KERAS3, LEGACY, X, Y, linear_model
from tests.generations.old_style import (
    compat_base,
    installed,
    row_scaled,
    textbook_adam,
)
from tests.generations.ported import (
    assert_equal_arrays,
    both,
    compiled,
    each_host,
    fit,
    own_loop,
    save_and_load,
)


@each_host
def test_set_weights_takes_the_legacy_list(host):
    (_, kind), (_, real) = both(host, installed("Nadam"))
    source, target = compiled(LEGACY, real()), compiled(host, kind())
    fit(source)
    with pytest.raises(slotviz.SlotvizError, match=r"given 6.*optimizer\.build"):
        target.optimizer.set_weights(source.optimizer.get_weights())
    target.optimizer.build(target.trainable_variables)
    target.optimizer.set_weights(source.optimizer.get_weights())
    assert_equal_arrays(target.optimizer.get_weights(), source.optimizer.get_weights(), 0)


@each_host
@pytest.mark.parametrize("rate", ["number", "schedule", "function"])
def test_keras_file_round_trip(host, rate, tmp_path):
    rate = {"number": 0.05, "schedule": host.schedule(), "function": lambda: 0.05}[rate]
    model = compiled(host, row_scaled(compat_base(host))(rate, 0.3, clipnorm=1.0))
    fit(model, epochs=1)
    loaded = save_and_load(host, model, str(tmp_path / "model.keras"))
    for each in (model, loaded):
        each.train_on_batch(X[0], Y[0])
    assert int(loaded.optimizer.iterations) == 7
    assert_equal_arrays(loaded.get_weights(), model.get_weights(), 0)


@each_host
def test_weights_file_round_trip(host, tmp_path):
    source, target = (compiled(host, row_scaled(compat_base(host))()) for _ in range(2))
    source.train_on_batch(X[0], Y[0])
    source.save_weights(path := str(tmp_path / "model.weights.h5"))
    target.optimizer.build(target.trainable_variables)
    target.load_weights(path)
    assert {row.status for row in slotviz.diff(source, target).rows} == {"same"}


@each_host
def test_slots_keep_their_layers_in_a_file_after_unfreezing(host, tmp_path):
    layers = [host.keras.layers.Dense(2, name=name) for name in "ab"]
    model = host.keras.Sequential([host.keras.Input((2,)), *layers])
    optimizer = textbook_adam(compat_base(host))()
    for layers[0].trainable in (False, True):
        model.compile(optimizer, "mse")
        model.train_on_batch(Y[0], Y[1])
    loaded = save_and_load(host, model, str(tmp_path / "model.keras"))
    assert_equal_arrays(
        *([m.optimizer.get_slot(v, "first").numpy() for v in m.weights] for m in (loaded, model)), 0
    )


@pytest.mark.parametrize("source", ["legacy", "compat"])
@pytest.mark.parametrize("built", [False, True], ids=["deferred", "built"])
def test_tensorflow_checkpoints_of_either_base_restore(source, built, tmp_path):
    def train(base, path=None):
        variable, optimizer = tf.Variable([[1.0, 2.0]]), row_scaled(base)()
        checkpoint = tf.train.Checkpoint(variable=variable, optimizer=optimizer)
        if path and built:
            optimizer.build([variable])
        status = checkpoint.read(path) if path else None
        for _ in range(2 if path else 4):
            if not path and int(optimizer.iterations) == 2:
                checkpoint.write(str(tmp_path / "halfway"))
            optimizer.apply_gradients([(variable * 1, variable)])
        if status:
            status.assert_consumed()
        return [variable.numpy(), *optimizer.get_weights()]

    straight = train(LEGACY.base if source == "legacy" else slotviz.compat.OptimizerV2)
    assert_equal_arrays(train(slotviz.compat.OptimizerV2, str(tmp_path / "halfway")), straight, 0)


@each_host
def test_a_saved_model_loads_and_checkpoints_still_name_slots(host, tmp_path):
    model = compiled(host, textbook_adam(compat_base(host))())
    model.train_on_batch(X[0], Y[0])
    module = tf.Module()
    module.optimizer, module.variable = model.optimizer, tf.Variable([1.0])
    module.optimizer.apply_gradients([(tf.ones(1), module.variable)])
    tf.saved_model.save(module, str(tmp_path / "export"))
    assert tf.saved_model.load(str(tmp_path / "export")).variable == module.variable
    path = tf.train.Checkpoint(model=model).write(str(tmp_path / "state"))
    stored = slotviz.slots(path)
    kernel = next(name for name in stored if name.endswith("kernel"))
    expected = model.optimizer.get_slot(model.weights[0], "second")
    np.testing.assert_array_equal(stored[kernel]["second"], expected)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@each_host
def test_a_legacy_h5_file_loads(host, tmp_path):
    kind = installed("Nadam")(compat_base(host))
    model = linear_model(host)
    model.compile(kind(), host.keras.losses.MeanSquaredError())
    model.train_on_batch(X[0], Y[0])
    model.save(path := str(tmp_path / "model.h5"))
    loaded = host.keras.models.load_model(path, custom_objects={"OldNadam": kind})
    assert_equal_arrays(loaded.get_weights(), model.get_weights(), 0)
    # Keras 3 restores no optimizer's slots from this format.
    expected = [0] if host in KERAS3 else model.optimizer.get_weights()
    assert_equal_arrays(loaded.optimizer.get_weights(), expected, 0)


def test_a_deep_copy_has_its_own_state():
    optimizer = textbook_adam(slotviz.compat.OptimizerV2)(0.5)
    own_loop(optimizer, 1)
    twin = copy.deepcopy(optimizer)
    twin.lr = 0.25
    own_loop(twin, 1)
    assert [(int(o.iterations), float(o.lr)) for o in (optimizer, twin)] == [(1, 0.5), (2, 0.25)]
