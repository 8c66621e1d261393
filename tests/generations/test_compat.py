"""`slotviz.compat.OptimizerV2`. The reference is the same class on the real legacy base."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from slotviz.checks.trial import functions_run_eagerly
from tests.generations.generations import HAS_KERAS3, KERAS3, LEGACY, X, Y, linear_model, rate_at
from tests.generations.loops import mirrored_strategy
from tests.generations.old_style import (
    HOSTS,
    compat_base,
    fused_momentum,
    installed,
    lookahead,
    row_scaled,
    textbook_adam,
)

each_host = pytest.mark.parametrize("host", HOSTS, ids=str)
FLAT_X, FLAT_Y = X.reshape(-1, 3), Y.reshape(-1, 2)
IDS = np.random.default_rng(1).integers(0, 5, (24, 3))  # They repeat, and row 5 never occurs.
CASES = {
    "textbook": (textbook_adam, {"decay": 0.1}),
    "rows": (row_scaled, {"clipnorm": 1.5, "clipvalue": 1.0}),
    "fused": (fused_momentum, {"global_clipnorm": 2.0}),
    "SGD": (installed("SGD"), {"lr": 0.03, "gradient_transformers": [lambda pairs: pairs[1:]]}),
    "SGD-nesterov": (installed("SGD"), {"momentum": 0.9, "nesterov": True, "decay": 0.05}),
    "Adam": (installed("Adam"), {"learning_rate": 0.01}),
    "Adam-amsgrad": (installed("Adam"), {"learning_rate": 0.01, "amsgrad": True}),
    "RMSprop": (installed("RMSprop"), {"centered": True}),
    "RMSprop-momentum": (installed("RMSprop"), {"momentum": 0.5}),
    "Adagrad": (installed("Adagrad"), {"learning_rate": 0.1}),
    "Nadam": (installed("Nadam"), {"learning_rate": 0.01}),
}


def assert_equal_arrays(actual, expected, atol=1e-6):
    assert [np.shape(each) for each in actual] == [np.shape(each) for each in expected]
    for one, other in zip(actual, expected):
        np.testing.assert_allclose(one, other, rtol=0, atol=atol)


def own_loop(optimizer, steps=50, compiled=tf.function):
    """A matrix and a vector with dense gradients, and a table with sparse ones."""
    rng = np.random.default_rng(0)
    variables = [tf.Variable(rng.normal(size=s).astype("f4")) for s in ((3, 2), (2,), (6, 2))]

    def step(kernel, bias, rows, ids):
        gradients = kernel, bias, tf.IndexedSlices(rows, ids, tf.constant([6, 2]))
        optimizer.apply_gradients(zip(gradients, variables))

    step = compiled(step)
    for _ in range(steps):
        gradients = [tf.constant(rng.normal(size=s), "float32") for s in ((3, 2), (2,), (4, 2))]
        step(*gradients, tf.constant(rng.integers(0, 5, 4)))
    return [variable.numpy() for variable in variables]


def fit(model, x=FLAT_X, epochs=2, **options):
    return model.fit(x, FLAT_Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)


def embedding_model(generation):
    layers = generation.keras.layers
    inputs = generation.keras.Input((3,), dtype="int32")
    rows = layers.Flatten()(layers.Embedding(6, 2, name="table")(inputs))
    model = generation.keras.Model(inputs, layers.Dense(2, name="dense")(rows))
    rng = np.random.default_rng(2)
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    return model


def compiled(generation, optimizer, build=linear_model, **options):
    model = build(generation)
    model.compile(optimizer, "mse", **options)
    return model


def both(host, write=textbook_adam):
    """The class on the compatibility base and on the real one, each with its Keras."""
    return (host, write(compat_base(host))), (LEGACY, write(LEGACY.base))


@pytest.mark.filterwarnings("ignore:.*`lr`")
@pytest.mark.parametrize("case", CASES)
def test_fifty_steps_equal_the_legacy_base(case):
    write, options = CASES[case]
    real = write(LEGACY.base)(**options)
    expected = own_loop(real)
    for host in HOSTS:
        optimizer = write(compat_base(host))(**options)
        assert_equal_arrays(own_loop(optimizer), expected)
        assert_equal_arrays(optimizer.get_weights(), real.get_weights())
        assert optimizer.get_slot_names() == real.get_slot_names()
        assert optimizer.get_config() == pytest.approx(real.get_config())


@pytest.mark.parametrize("case", ["rows", "Nadam"])
def test_eager_steps_equal_the_legacy_base(case):
    write, options = CASES[case]
    ours, real = (kind(**options) for _, kind in both(HOSTS[0], write))
    assert_equal_arrays(*(own_loop(each, 6, lambda step: step) for each in (ours, real)))


@each_host
@pytest.mark.parametrize(
    ("write", "build", "x", "options"),
    [
        (row_scaled, embedding_model, IDS, {}),
        (installed("Adam"), linear_model, FLAT_X, {"jit_compile": True}),
    ],
    ids=["embedding", "xla"],
)
def test_fit_with_a_schedule(host, write, build, x, options):
    models = [
        compiled(side, kind(side.schedule()), build, **options) for side, kind in both(host, write)
    ]
    for model in models:
        fit(model, x, epochs=9)
    assert_equal_arrays(*(model.get_weights() for model in models))


@each_host
def test_mirrored_strategy(host):
    strategy, models = mirrored_strategy(), []
    for side, kind in both(host, installed("Nadam")):
        with strategy.scope():
            models.append(compiled(side, kind(0.05, clipnorm=0.5), embedding_model))
        fit(models[-1], IDS)
    assert_equal_arrays(*(model.get_weights() for model in models))
    assert_equal_arrays(*(model.optimizer.get_weights() for model in models))
    slot = models[0].optimizer.get_slot(models[0].weights[0], "m")
    assert len(slot.values) == 2
    np.testing.assert_array_equal(*slot.values)


@each_host
def test_learning_rate_callbacks_and_constraints(host):
    def constrained(generation):
        inputs = generation.keras.Input((3,))
        layer = generation.keras.layers.Dense(2, kernel_constraint="non_neg")
        model = generation.keras.Model(inputs, layer(inputs))
        model.set_weights(linear_model(generation).get_weights())
        return model

    models = []
    for side, kind in both(host):
        models.append(compiled(side, kind(), constrained))
        halve = side.keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        plateau = side.keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=1e9)
        fit(models[-1], epochs=3, callbacks=[halve, plateau])
    assert float(models[0].optimizer.lr) == pytest.approx(0.01 / 8 / 100)
    assert models[0].get_weights()[0].min() == 0
    assert_equal_arrays(*(model.get_weights() for model in models))


@each_host
def test_a_wrapper_with_a_rate_of_its_inner_optimizer(host, tmp_path):
    models = []
    for side, kind in both(host, lookahead):
        models.append(compiled(side, kind(), embedding_model))
        halve = side.keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        # Traced on the legacy base, the table and the kernel, of one shape, would share slots.
        with functions_run_eagerly(side is LEGACY):
            fit(models[-1], IDS, callbacks=[halve])
    assert float(models[0].optimizer.inner.lr) == pytest.approx(0.01 / 4)
    assert_equal_arrays(*(model.get_weights() for model in models))
    assert set(slotviz.slots(models[0])["dense/bias"]) == {"first", "second", "slow"}
    loaded = save_and_load(host, models[0], str(tmp_path / "model.keras"))
    assert {row.status for row in slotviz.diff(models[0], loaded).rows} == {"same"}


@each_host
def test_keras_reads_a_schedules_value_and_old_code_the_schedule(host):
    optimizer = textbook_adam(compat_base(host))(host.schedule())
    plateau = host.keras.callbacks.ReduceLROnPlateau("loss")
    logs = fit(compiled(host, optimizer), epochs=1, callbacks=[plateau]).history
    assert logs.get("learning_rate", logs.get("lr")) == pytest.approx(rate_at([6]))
    assert float(optimizer.learning_rate(2)) == pytest.approx(rate_at(2))


@each_host
def test_loss_scaling(host):
    kind = textbook_adam(compat_base(host))
    scaled = host.keras.mixed_precision.LossScaleOptimizer(kind())
    models = [compiled(host, scaled), compiled(LEGACY, textbook_adam(LEGACY.base)())]
    for model in models:
        fit(model)
    assert_equal_arrays(*(model.get_weights() for model in models))


@pytest.mark.parametrize(
    "method",
    [
        None,
        lambda self, grad, var: 1 / 0,
        lambda self, grad, var, apply_state=None: 1 / 0,
        lambda self, grad, var, indices: None,
        LEGACY.base._resource_apply_sparse,
    ],
    ids=["absent", "no indices", "state for indices", "empty", "not implemented"],
)
def test_sparse_gradients_are_made_dense_without_a_usable_method(method):
    kind = textbook_adam(slotviz.compat.OptimizerV2)
    del kind._resource_apply_sparse
    if method:
        kind._resource_apply_sparse = method
    assert_equal_arrays(own_loop(kind(), 5), own_loop(textbook_adam(LEGACY.base)(), 5))


def test_hyperparameters():
    optimizer = textbook_adam(slotviz.compat.OptimizerV2)(beta_1=lambda: 0.5)
    assert optimizer._get_hyper("beta_2", var_dtype=tf.float64).dtype == tf.float64
    assert optimizer.beta_1 == optimizer.get_config()["beta_1"] == 0.5
    variable = optimizer.beta_2
    optimizer.beta_2, optimizer.lr = 0.25, 0.125
    assert optimizer.beta_2 is variable
    assert (float(variable), optimizer.get_config()["learning_rate"]) == (0.25, 0.125)
    with pytest.raises(slotviz.SlotvizError, match=r"'beta1'.*Choose from 'beta_1'"):
        optimizer._get_hyper("beta1")
    assert not hasattr(optimizer, "beta1")


def test_minimize():
    results = []
    for _, kind in both(HOSTS[0]):
        variable, optimizer = tf.Variable([1.0, -2.0]), kind()
        optimizer.minimize(lambda v=variable: tf.reduce_sum(v**2), [variable])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(variable**4)
        optimizer.minimize(loss, [variable], tape=tape)
        results.append([variable.numpy(), *optimizer.get_weights()])
    assert_equal_arrays(*results)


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


def save_and_load(host, model, path):
    model.save(path, **{} if HAS_KERAS3 else {"save_format": "keras_v3"})
    kind = type(model.optimizer)
    return host.keras.models.load_model(path, custom_objects={kind.__name__: kind})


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


@each_host
def test_slotviz_shows_its_slots_and_rate_and_changes_nothing(host):
    models = [compiled(side, kind(side.schedule())) for side, kind in both(host, row_scaled)]
    run = slotviz.watch(models[0], every=3)
    assert "not built yet" in run.findings[0].message
    for model in models:
        fit(model)
    assert_equal_arrays(*(model.get_weights() for model in models))
    assert run.learning_rate.source == "applied"
    np.testing.assert_allclose(run.learning_rate.values, rate_at(range(12)), rtol=1e-5)
    slots, real = slotviz.slots(models[0]), models[1]
    assert list(slots["dense/kernel"]) == ["row_sum", "anchor", "trail"]
    for name, values in slots["dense/kernel"].items():
        assert_equal_arrays([values], [real.optimizer.get_slot(real.weights[0], name).numpy()])
    assert dict(slots.state) == {"warmth": pytest.approx(1 - 0.8**12)}


def subclass(**members):
    return type("Mine", (slotviz.compat.OptimizerV2,), members)


ADAM = textbook_adam(slotviz.compat.OptimizerV2)


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda: ADAM(use_ema=True), "argument 'use_ema'"),
        (lambda: ADAM(weight_decay=0.1), "argument 'weight_decay'"),
        (lambda: ADAM(clipnorm=-1), "clipnorm must be 0 or more"),
        (lambda: ADAM(clipnorm=1, global_clipnorm=1), "exclude each other"),
        (lambda: ADAM(name=0.1), "first argument is the optimizer's name"),
        (lambda: ADAM().get_updates(None, []), "get_updates"),
        (lambda: ADAM().add_variable_from_reference(None, "m"), "Use add_slot"),
        (lambda: ADAM().get_slot(tf.Variable(1.0), "m"), "made by add_slot"),
        (lambda: ADAM().apply_gradients([(None, tf.Variable(1.0))]), "No variable has a gradient"),
        (subclass(get_updates=lambda *_: []), r"Mine\.get_updates"),
        (subclass(update_step=lambda *_: None), r"Mine\.update_step"),
        (subclass(), "without an update rule"),
    ],
)
def test_what_is_unsupported_fails_by_name(action, named):
    with pytest.raises(slotviz.SlotvizError, match=named):
        action()


def test_graph_mode_is_refused():
    with tf.Graph().as_default(), pytest.raises(slotviz.SlotvizError, match="graph mode"):
        ADAM()


@each_host
def test_a_callback_cannot_silently_miss_a_plain_rate(host):
    class Plain(compat_base(host)):
        def __init__(self):
            super().__init__("plain")
            self.learning_rate = 0.1

        def _resource_apply_dense(self, grad, var):
            return var.assign_sub(self.learning_rate * grad)

    halve = host.keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    # Keras 2 assigns to what it reads, and so fails by itself, as it did on the legacy base.
    error, words = (slotviz.SlotvizError, "plain") if host in KERAS3 else (AttributeError, "float")
    with pytest.raises(error, match=words):
        fit(compiled(host, Plain()), callbacks=[halve])


@pytest.mark.parametrize("host", KERAS3, ids=str)
def test_a_hook_that_fit_would_skip_is_refused(host):
    class Doubling(ADAM):
        def _get_gradients(self, tape, loss, var_list, grad_loss=None):
            return [(2 * g, v) for g, v in super()._get_gradients(tape, loss, var_list)]

    with pytest.raises(slotviz.SlotvizError, match=r"Doubling\._get_gradients"):
        fit(compiled(host, Doubling()))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_KERAS3, reason="tf.keras is Keras 2 already")
def test_the_base_follows_tf_keras():
    code = """if True:
        import slotviz, tf_keras
        from tests.generations.old_style import row_scaled
        print(issubclass(slotviz.compat.OptimizerV2, tf_keras.optimizers.Optimizer))
        print(slotviz.check(row_scaled(slotviz.compat.OptimizerV2)).findings)
    """
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1"}
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=root)
    assert printed.split() == [b"True", b"[]"]
