"""Each way of getting a restore wrong, really committed, and each way of getting it right."""

import csv
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import slotviz
from slotviz.cli import main

X = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")
v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def net(optimizer="adam", names=(None, None), frozen=None, steps=0, build=False, api=keras):
    layers = [
        api.layers.Dense(3, name=name, trainable=index != frozen)
        for index, name in enumerate(names)
    ]
    model = api.Sequential([api.Input((3,)), *layers])
    if optimizer is not None:
        model.compile(optimizer, "mse")
    if build:
        model.optimizer.build(model.trainable_variables)
    for _ in range(steps):
        model.train_on_batch(X, X[::-1])
    return model


def saved(model, path):
    (model.save_weights if path.name.endswith("weights.h5") else model.save)(str(path))
    return str(path)


def problems(result):
    return {finding.kind for finding in result.findings if finding.severity != "info"}


@pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_correct_restore_under_other_automatic_names(api, name, tmp_path):
    source, target = net(steps=4, api=api), net(build=True, api=api)
    target.load_weights(path := saved(source, tmp_path / name))
    for a in (path, source, slotviz.snapshot(source)):
        result = slotviz.diff(a, target)
        assert (result.same, problems(result)) == (True, set())
        assert (
            result.verdict
            == "Weights restored: 4 of 4. Optimizer state restored: 8 slots, at step 4."
        )
    assert f"{source.layers[0].name} → {target.layers[0].name}" in repr(result)


def test_automatic_names_that_overlap_are_matched_by_order():
    a, b = net(None, ("dense", "dense_1")), net(None, ("dense_1", "dense_2"))
    b.set_weights(a.get_weights())
    result = slotviz.diff(a, b)
    assert (result.same, result.rows[0].matched) == (True, "dense_1/kernel")


def test_loading_before_the_optimizer_is_built(tmp_path):
    target = net()
    target.load_weights(path := saved(net(steps=4), tmp_path / "m.weights.h5"))
    result = slotviz.diff(path, target)
    assert result.verdict == (
        "Weights restored: 4 of 4. Optimizer state was not: m.weights.h5 is at step 4, "
        "the optimizer at 0. Build it before loading."
    )
    assert (result.same, problems(result)) == (False, {"slots-missing"})
    assert {row.status for row in result.rows if row.quantity == "velocity"} == {"missing"}
    assert result.findings[0].advice == "Build the optimizer before loading."
    uncompiled = net(None)
    uncompiled.load_weights(path)
    assert "Compile the model" in slotviz.diff(path, uncompiled).verdict


def test_legacy_h5_on_keras_3(tmp_path):
    source = net(steps=2)
    source.compile("adam", keras.losses.MeanSquaredError())
    source.train_on_batch(X, X)
    path = saved(source, tmp_path / "m.h5")
    assert problems(slotviz.diff(path, keras.models.load_model(path))) == {
        "slots-missing",
        "counter",
    }
    target = net(build=True)
    target.load_weights(path)
    assert problems(slotviz.diff(path, target)) == {"slots-missing"}


def test_by_name_with_a_renamed_layer(tmp_path):
    path, target = saved(net(None, ("base", "old")), tmp_path / "m.h5"), net(None, ("base", "new"))
    target.load_weights(path, by_name=True)
    result = slotviz.diff(path, target)
    assert {(row.variable, row.status) for row in result.rows if "kernel" in row.variable} == {
        ("base/kernel", "same"),
        ("old/kernel", "missing"),
        ("new/kernel", "extra"),
    }
    assert problems(result) == {"weights-differ"}
    assert slotviz.diff(path, target, layers="base").same
    (row,) = slotviz.diff(path, target, mapping={"old": "new"}, layers="old/kernel").rows
    gap = np.abs(slotviz.snapshot(path).weights["old/kernel"] - target.get_weights()[2]).max()
    assert (row.status, row.matched, row.max_abs) == ("different", "new/kernel", pytest.approx(gap))
    target.load_weights(path)  # By position, so the renamed layer does arrive.
    assert slotviz.diff(path, target).same


@pytest.mark.parametrize("name", ["m.keras", "checkpoint", "m.weights.h5"])
def test_another_layer_frozen_at_loading(name, tmp_path):
    source, target = net(frozen=0, steps=2), net(frozen=1, build=True)
    if name == "checkpoint":
        path = tf.train.Checkpoint(optimizer=source.optimizer, model=source).write(tmp_path / name)
        tf.train.Checkpoint(optimizer=target.optimizer).read(path).expect_partial()
    else:
        target.load_weights(path := saved(source, tmp_path / name))
    assert "slots-misplaced" in problems(slotviz.diff(source, target))
    result = slotviz.diff(path, target)
    if name == "m.weights.h5":  # It does not say which layer was frozen.
        assert "cannot be tied to a variable" in result.findings[0].message
        assert len(slotviz.snapshot(path).state) == 4
    else:
        assert "slots-misplaced" in problems(result)


def test_adams_state_in_adamax_and_another_rate(tmp_path):
    target = net("adamax", build=True)
    target.load_weights(path := saved(net(steps=2), tmp_path / "m.weights.h5"))
    assert problems(slotviz.diff(path, target)) == {"optimizer-changed"}
    target = net(tf_keras.optimizers.Adam(1e-5), build=True, api=tf_keras)
    target.load_weights(
        path := saved(net(tf_keras.optimizers.Adam(), steps=2, api=tf_keras), tmp_path / "m.keras")
    )
    result = slotviz.diff(path, target)
    assert (problems(result), "0.001, the optimizer 1e-05" in result.verdict) == (
        {"lr-changed"},
        True,
    )


@pytest.mark.parametrize(
    ("api", "make"),
    [
        (keras, keras.optimizers.Adam),
        (tf_keras, tf_keras.optimizers.Adam),
        (tf_keras, tf_keras.optimizers.legacy.Adam),
    ],
    ids=["keras3", "keras2", "legacy"],
)
def test_a_deferred_restore_is_pending_and_then_the_same(api, make, tmp_path):
    source, target = net(make(0.5), steps=2, api=api), net(make(), api=api)
    path = tf.train.Checkpoint(model=source, optimizer=source.optimizer).write(tmp_path / "ckpt")
    wrong = tf.train.Checkpoint(network=target).read(path).expect_partial()
    assert problems(slotviz.diff(path, target)) >= {"weights-differ", "slots-missing"}
    right = (
        tf.train.Checkpoint(model=target, optimizer=target.optimizer).read(path).expect_partial()
    )
    result = slotviz.diff(path, target)
    assert (result.same, [finding.kind for finding in result.findings]) == (
        True,
        ["restore-pending"],
    )
    getattr(target.optimizer, "build", getattr(target.optimizer, "_create_all_weights", None))(
        target.trainable_variables
    )
    assert {row.status for row in slotviz.diff(path, target).rows} == {"same"}
    del wrong, right


def test_a_module_that_builds_late(tmp_path):
    class Late(tf.Module):
        def build(self, value):
            self.inner = tf.Module()
            self.inner.w, self.inner.b = tf.Variable([value, 2.0]), tf.Variable([value])

    source, target = Late(), Late()
    source.build(1.0)
    path = tf.train.Checkpoint(net=source).write(tmp_path / "ckpt")
    tf.train.Checkpoint(net=target).read(path).expect_partial()
    assert {row.status for row in slotviz.diff(path, target).rows} == {"pending"}
    target.build(7.0)
    assert [row.status for row in slotviz.diff(path, target).rows] == ["same", "same"]


@pytest.mark.parametrize("mistake", [None, "initializer", "early saver", "one scope"])
def test_a_v1_saver(mistake, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        kernels = [v1.get_variable(f"{scope}/kernel", (3, 3)) for scope in ("conv1", "conv2")]
        v1.get_variable("conv2/moving_mean", (3,), trainable=False)
        early, optimizer = v1.train.Saver(), v1.train.AdamOptimizer()
        train = optimizer.minimize(
            tf.reduce_sum(X @ kernels[0] @ kernels[1]), v1.train.create_global_step()
        )
        initialize, saver = (
            v1.global_variables_initializer(),
            early if mistake == "early saver" else v1.train.Saver(),
        )
        session.run(initialize)
        session.run(train)
        path = saver.save(session, str(tmp_path / "m"))
        session.run(initialize)
        scoped = v1.train.Saver(v1.global_variables("conv1"))
        (scoped if mistake == "one scope" else saver).restore(session, path)
        if mistake == "initializer":
            session.run(initialize)
        expected = {
            None: set(),
            "initializer": {"weights-differ", "slots-missing"},
            "early saver": {"slots-missing"},
        }
        for live in (session, slotviz.snapshot(None, optimizer, session=session)):
            result = slotviz.diff(path, live, layers="conv1" if mistake == "one scope" else None)
            assert (problems(result), result.same) == (
                expected.get(mistake, {"counter"}),
                mistake is None,
            )


def test_across_generations_and_formats_that_store_less(tmp_path):
    old, new = net(tf_keras.optimizers.legacy.Adam(), steps=2, api=tf_keras), net(build=True)
    new.set_weights(old.get_weights())
    slots = [old.optimizer.get_slot(v, name).numpy() for v in old.weights for name in "mv"]
    new.optimizer.set_weights([np.array(2), np.float32(0.001), *slots])
    assert {row.status for row in slotviz.diff(old, new).rows} == {"same"}
    for name in ("m.keras", "weights.h5"):
        result = slotviz.diff(old, saved(old, tmp_path / name))
        assert (result.same, problems(result)) == (True, set())
        assert f"Optimizer state is not stored in {name}" in result.verdict
    loaded = tf_keras.models.load_model(tmp_path / "m.keras")
    assert "not stored in m.keras" in slotviz.diff(tmp_path / "m.keras", loaded).verdict


def rich(api, optimizer):
    layers, tokens = api.layers, api.Input((3,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Embedding(5, 4)(tokens))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x))
    x = layers.DepthwiseConv1D(1)(layers.BatchNormalization(center=False)(layers.Dropout(0.1)(x)))
    model = api.Model(
        tokens, layers.GRU(1)(layers.TimeDistributed(layers.Dense(3, use_bias=False))(x))
    )
    model.compile(api.mixed_precision.LossScaleOptimizer(optimizer), "mse", metrics=["mae"])
    model.train_on_batch(np.array([[0, 1, 2], [3, 4, 0]]), np.array([[0.1], [-0.1]]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_model_of_many_layer_kinds_equals_each_of_its_files(api, tmp_path):
    model = rich(api, api.optimizers.Adam(amsgrad=True))
    paths = [saved(model, tmp_path / name) for name in ("m.keras", "m.weights.h5", "m.h5")]
    for path in [*paths, tf.train.Checkpoint(model=model).write(tmp_path / "ckpt")]:
        result = slotviz.diff(path, model)
        assert result.same, (path, result)
    assert set(slotviz.snapshot(paths[0]).state) <= {"step_counter", "dynamic_scale"}


def test_a_gated_attention_layers_slots_find_their_owners(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 5, 12))
    tokens = keras.Input((5, 12))
    model = keras.Model(
        tokens, keras.layers.MultiHeadAttention(3, 4, use_gate=True)(tokens, tokens)
    )
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(x, x)
    stored = slotviz.slots(saved(model, tmp_path / "m.weights.h5"))
    momentums = [stored[path]["momentum"] for path in slotviz.slots(model)]
    np.testing.assert_equal(momentums, [each.numpy() for each in model.optimizer._momentums])


OPTIONS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Lion": {"use_ema": True},
}
OPTIONS["Lamb"] = {"gradient_accumulation_steps": 2}
NAMES = "SGD RMSprop AdamW Adamax Nadam Adadelta Adagrad Ftrl Lion Adafactor".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize(
    ("api", "name"),
    [(api, name) for api in (keras, tf_keras) for name in NAMES]
    + [(keras, "Lamb"), (keras, "Muon")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_each_built_in_optimizers_layout(api, name, tmp_path):
    model = net(getattr(api.optimizers, name)(0.01, **OPTIONS.get(name, {})), steps=3, api=api)
    live = slotviz.snapshot(model)
    for path in (
        saved(model, tmp_path / "m.keras"),
        tf.train.Checkpoint(model=model).write(tmp_path / "ckpt"),
    ):
        file = slotviz.snapshot(path)
        np.testing.assert_equal(
            *({p: dict(s) for p, s in each.slots.items()} for each in (file, live))
        )
        assert slotviz.diff(file, live).same


def subclassed(api):
    class Block(api.layers.Layer):
        def __init__(self):
            super().__init__()
            self.second, self.first = (
                api.layers.LayerNormalization(),
                api.layers.LayerNormalization(),
            )
            self.stack = [api.layers.Dense(3), api.layers.Dense(3)]

        def call(self, x):
            return self.first(self.stack[1](self.stack[0](self.second(x))))

    class Net(api.Model):
        def __init__(self):
            super().__init__()
            self.z, self.block, self.a = api.layers.Dense(3), Block(), api.layers.Dense(3)

        def call(self, x):
            return self.a(self.block(self.z(x)))

    return Net()


def nested(api):
    dense, inputs = api.layers.Dense, api.Input((3,))
    shared = dense(3)
    inner = api.Sequential([api.Input((3,)), shared, dense(3)])
    return api.Model(inputs, dense(3)(inner(shared(inputs))))


@pytest.mark.slow
@pytest.mark.parametrize("make", [subclassed, nested])
@pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
def test_models_whose_files_name_their_layers_poorly(api, make, tmp_path):
    source, target = make(api), make(api)
    for model in (source, target):
        model.compile("adam", "mse")
        model.train_on_batch(X, X[::-1])
    for name in ("ckpt", "m.weights.h5"):
        source.train_on_batch(X, X[::-1])
        path = (
            tf.train.Checkpoint(model=source).write(tmp_path / name)
            if name == "ckpt"
            else saved(source, tmp_path / name)
        )
        assert "weights-differ" in problems(slotviz.diff(path, target))
        tf.train.Checkpoint(model=target).read(path) if name == "ckpt" else target.load_weights(
            path
        )
        result = slotviz.diff(path, target)
        assert (result.same, problems(result)) == (True, set()), (name, result)
    if make is nested:
        assert slotviz.diff(saved(source, tmp_path / "m.h5"), source).same


def test_user_named_layers_that_swapped_values_are_not_rematched(tmp_path):
    source, target = net(None, ("x", "y")), net(None, ("y", "x"))
    path = tf.train.Checkpoint(model=source).write(tmp_path / "ckpt")
    tf.train.Checkpoint(model=target).read(path)
    assert problems(slotviz.diff(path, target)) == {"weights-differ"}


def test_each_of_a_gans_optimizers_is_compared(tmp_path):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.d, self.g = (
                keras.Sequential([keras.Input((n,)), keras.layers.Dense(n)]) for n in (2, 3)
            )
            self.compile()
            self.d_optimizer, self.g_optimizer = (
                keras.optimizers.Adam(0.5),
                keras.optimizers.Adam(0.25),
            )
            self.built = True
            self.step(self.d, self.d_optimizer), self.step(self.g, self.g_optimizer)

        def step(self, part, optimizer):
            optimizer.apply([tf.random.normal(v.shape) for v in part.weights], part.weights)

    source, target = Gan(), Gan()
    source.step(source.d, source.d_optimizer)
    target.load_weights(path := saved(source, tmp_path / "m.weights.h5"))
    sources = [path, source, tf.train.Checkpoint(gan=source).write(tmp_path / "ckpt")]
    assert [slotviz.diff(a, target).same for a in sources] == [True] * 3
    target.g_optimizer.iterations.assign(0)
    for a in sources:
        assert [
            (r.quantity, r.max_abs) for r in slotviz.diff(a, target).rows if r.status == "different"
        ] == [("g_optimizer/step", 1)]


def test_the_users_own_step_variable_is_not_the_counter(tmp_path):
    model = net(keras.optimizers.SGD(gradient_accumulation_steps=2), steps=3)
    path = tf.train.Checkpoint(step=tf.Variable(7), model=model).write(tmp_path / "ckpt")
    paths = [path, saved(model, tmp_path / "m.weights.h5")]
    assert [slotviz.diff(each, model).same for each in paths] == [True, True]
    model.optimizer._iterations.assign(7)
    assert [slotviz.diff(each, model).same for each in paths] == [False, False]


def test_only_what_will_arrive_is_pending(tmp_path):
    source, other = net(steps=2), net(steps=2)
    path = tf.train.Checkpoint(optimizer=source.optimizer, model=source).write(tmp_path / "ckpt")
    targets = net(), net("rmsprop")
    for target in targets:
        tf.train.Checkpoint(optimizer=target.optimizer, model=target).read(path).expect_partial()
    other.set_weights(source.get_weights())
    assert slotviz.diff(source, targets[0]).same
    assert not slotviz.diff(other, targets[0]).same
    assert not slotviz.diff(source, targets[1]).same

    class Bare(tf.Module):
        def __init__(self, *names):  # With no call to its base's.
            for name in names:
                setattr(self, name, tf.Variable(tf.random.normal((2,))))

    path, headless = (
        tf.train.Checkpoint(net=Bare("body", "head")).write(tmp_path / "module"),
        Bare("body"),
    )
    tf.train.Checkpoint(net=headless).read(path).expect_partial()
    assert [row.status for row in slotviz.diff(path, headless).rows] == ["same", "missing"]


def test_a_subclassed_model_gets_no_guessed_owner(tmp_path):
    class Backwards(keras.Model):
        def __init__(self):
            super().__init__()
            self.z, self.a, self.wide = (
                keras.layers.Dense(n, name=f"n{i}") for i, n in enumerate((3, 3, 5))
            )

        def call(self, x):
            return self.wide(self.a(self.z(x)))[:, :3]

    model = Backwards()
    model.compile("adam", "mse")
    model.train_on_batch(X, X)
    file = slotviz.snapshot(saved(model, tmp_path / "m.weights.h5"))
    assert [len(slots) for path, slots in sorted(file.slots.items())] == [0, 0, 0, 0, 2, 2]
    assert (len(file.state), slotviz.diff(file, model).same) == (8, True)


def test_a_snapshot_is_frozen_and_comparison_is_exact():
    model = net(
        keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)), steps=2
    )
    kernel = model.weights[0]
    snapshot, before = slotviz.snapshot(model), kernel.numpy()
    assert (snapshot.step, snapshot.learning_rate) == (2, pytest.approx(0.025))
    snapshot.weights[kernel][:] = 0
    model.train_on_batch(X, X)
    np.testing.assert_array_equal(snapshot.weights[kernel], before)

    def status(a, b, **options):
        (row,) = slotviz.diff(*([tf.Variable(each, name="w")] for each in (a, b)), **options).rows
        return row.status, row.max_abs

    assert status([np.nan, np.inf], [np.nan, np.inf]) == ("same", 0)
    assert status([np.nan], [1.0]) == ("different", np.inf)
    assert status([1.0], [1.5], atol=0.5) == status([1.0], [1.5], rtol=0.5) == ("same", 0.5)
    assert status([2**60], [2**60 + 1])[0] == "different"
    assert status([1.0], [1.0, 1.0]) == ("shape", None)
    for options in (
        {"layers": "nope"},
        {"mapping": {"nope": "w"}},
        {"mapping": ["w"]},
        {"atol": -1},
    ):
        with pytest.raises(slotviz.SlotvizError, match=next(iter(options))):
            status([1.0], [1.0], **options)


def test_rows_that_never_got_a_gradient(tmp_path):
    model = net(names=("first", "second"))
    model.train_on_batch(X * [0, 1, 0], X)
    finding = slotviz.snapshot(saved(model, tmp_path / "m.keras")).findings[-1]
    assert (finding.kind, finding.variables) == ("unused-rows", ("first/kernel",))
    assert finding.message.endswith("2 of 3 rows of first/kernel show no gradient: 0, 2.")


def test_bfloat16_weights(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="bfloat16")])
    assert slotviz.diff(saved(model, tmp_path / "m.weights.h5"), model).same


def test_an_open_snapshot_does_not_break_model_checkpoint(tmp_path):
    model = net(steps=1)
    snapshot = slotviz.snapshot(path := saved(model, tmp_path / "m.weights.h5"))
    next(iter(snapshot.weights.values()))
    model.fit(
        X,
        X,
        epochs=2,
        verbose=0,
        callbacks=[keras.callbacks.ModelCheckpoint(path, save_weights_only=True)],
    )
    assert slotviz.snapshot(path).step == 3


def test_a_load_in_a_watched_run(tmp_path):
    path = saved(net(keras.optimizers.Adam(0.01), steps=2), tmp_path / "best.weights.h5")
    model = net(keras.optimizers.Adam(1e-5))
    run = slotviz.watch(model, every=1)
    model.fit(X, X, epochs=4, verbose=0)
    before = run.stats(model.weights[0], "velocity")["max"]
    model.load_weights(path)
    model.fit(X, X, epochs=2, verbose=0)
    rate = run.learning_rate
    assert (rate.steps.tolist(), rate.segments.tolist()) == ([0, 1, 2, 3, 2, 3], [0, 0, 0, 0, 1, 1])
    assert run.frames == [0, 1, 2, 3, 4, 2, 3, 4]
    np.testing.assert_array_equal(run.stats(model.weights[0], "velocity")["max"][:4], before)
    changed, verdict = run.findings[:2]
    assert (changed.kind, changed.step, "1e-05 by the file's 0.01" in changed.message) == (
        "lr-changed",
        2,
        True,
    )
    assert verdict.message.startswith(
        "best.weights.h5: Weights restored: 4 of 4. Optimizer state restored"
    )
    assert [each.text for each in run.figure("timeline").layout.annotations] == [
        "loaded best.weights.h5"
    ]


def test_figures_and_exports(tmp_path):
    a, b = net(names=("=x", "y"), optimizer=None), net(names=("=x", "y"), optimizer=None)
    result = slotviz.diff(a, b)
    first, second, difference = (trace.z for trace in result.figure("heatmap", "y/kernel").data[:3])
    np.testing.assert_equal(
        [first, second, difference], [a.get_weights()[2], b.get_weights()[2], second - first]
    )
    row = next(csv.DictReader(result.export(tmp_path / "rows.csv").open()))
    assert (row["variable"], row["status"]) == ("'=x/kernel", "different")
    with np.load(slotviz.snapshot(a).export(tmp_path / "stats.npz")) as table:
        assert table["max"].tolist() == [weight.max() for weight in a.get_weights()]
    with pytest.raises(slotviz.SlotvizError, match="no timeline"):
        result.figure("timeline")


def test_the_command_line_as_a_gate(tmp_path, capsys):
    model = net(names=("base", "head"), steps=1)
    a, b = saved(model, tmp_path / "a.keras"), saved(model, tmp_path / "b.weights.h5")
    model.layers[1].bias.assign([np.nan, 0, 0])
    c = saved(model, tmp_path / "c.keras")

    def run(*arguments):
        return main([*arguments, "--json"]), json.loads(
            capsys.readouterr().out, parse_constant=pytest.fail
        )

    status, report = run("diff", a, c)
    assert (status, report["same"], report["findings"][0]["variables"]) == (1, False, ["head/bias"])
    assert run("diff", a, b)[0] == run("diff", a, c, "--layers", "base")[0] == 0
    assert run("diff", a, b, "--map", "base=head", "--map", "head=base")[0] == 1
    status, report = run("diff", a, str(tmp_path / "none"))
    assert (status, "no such file" in report["error"]) == (2, True)
    status, report = run("show", a)
    assert (status, report["step"], report["variables"][0]["slots"]) == (
        0,
        1,
        ["momentum", "velocity"],
    )
    assert main(["show", a]) == 0
    assert "a.keras: 4 variables, Adam, step 1, learning rate 0.001" in capsys.readouterr().out
