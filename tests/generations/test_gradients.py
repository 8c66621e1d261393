"""Gradient norms against NumPy, or against a twin that trains with a `GradientTape`."""

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from slotviz.sources.tensorflow import norm_pacing
from tests.generations import loops
from tests.generations.generations import (
    EVERY,
    KERAS2,
    KERAS3,
    KERNEL,
    LEGACY,
    STEPS,
    V1,
    WITH_FIT,
    X,
    Y,
    linear_model,
)

NEWEST, RATE = WITH_FIT[0], 0.1


def sgd(generation, **options):
    if generation is V1:
        return lambda: tf.compat.v1.train.GradientDescentOptimizer(RATE)
    return lambda: generation.optimizers.SGD(RATE, **options)


def gradient_at(weights, batch):
    x = np.hstack([X[batch], np.ones((4, 1))])
    return 2 * x.T @ (x @ weights - Y[batch]) / 8


def numpy_gradients(clip=lambda gradient: gradient, each=1):
    """Of plain SGD on the linear problem. The last row is the bias."""
    weights, found = np.vstack([KERNEL, np.zeros(2)]), []
    for first in range(0, STEPS, each):
        found.append(np.mean([gradient_at(weights, first + i) for i in range(each)], axis=0))
        weights = weights - RATE * clip(found[-1])
    return np.array(found)


def assert_norms(run, gradients, rtol=1e-4):
    parts = {"grad_norm": gradients, ("grad_norm", "dense/kernel"): gradients[:, :3]}
    for key, part in (parts | {("grad_norm", "dense/bias"): gradients[:, 3:]}).items():
        series = run.series[key]
        assert (series.source, series.steps.tolist()) == ("applied", list(range(len(part))))
        np.testing.assert_allclose(series.values, np.linalg.norm(part, axis=(1, 2)), rtol)


def trained(loop, generation, make, **options):
    model, optimizer, train = loop(generation, make, **options)
    with slotviz.watch(model, optimizer) as run:
        train()
    return run


@pytest.mark.parametrize(
    ("generation", "loop"),
    [
        *((g, loop) for g in WITH_FIT for loop in (loops.fit, loops.mirrored_fit)),
        *((NEWEST, loop) for loop in (loops.fit_xla, loops.train_on_batch, loops.tape)),
        (NEWEST, loops.loop_in_function),
        *((V1, loop) for loop in (loops.tape, loops.function, loops.mirrored_loop)),
    ],
)
def test_the_norms_are_those_of_the_true_gradient(generation, loop):
    run = trained(loop, generation, sgd(generation))
    assert_norms(run, numpy_gradients())
    assert "clipped" not in run.series


@pytest.mark.parametrize("generation", EVERY, ids=str)
def test_the_first_gradient_of_adam_in_every_generation(generation):
    run = trained(loops.function, generation, generation.adam)
    assert len(run.series["grad_norm"]) == STEPS
    first = np.linalg.norm(numpy_gradients()[0])
    assert run.series["grad_norm"].values[0] == pytest.approx(first, 1e-5)


def _shrunk(part, limit):
    return part * min(1, limit / np.linalg.norm(part))


CLIPS = {
    "global_clipnorm": (2.0, lambda g: _shrunk(g, 2.0)),
    "clipnorm": (1.8, lambda g: np.vstack([_shrunk(g[:3], 1.8), _shrunk(g[3:], 1.8)])),
    "clipvalue": (1.2, lambda g: np.clip(g, -1.2, 1.2)),
}


@pytest.mark.parametrize("generation", WITH_FIT, ids=str)
@pytest.mark.parametrize("setting", CLIPS)
def test_the_norm_is_from_before_clipping_and_says_whether_that_bit(generation, setting):
    limit, clip = CLIPS[setting]
    run = trained(loops.fit, generation, sgd(generation, **{setting: limit}))
    gradients = numpy_gradients(clip)
    bites = [float((clip(each) != each).any()) for each in gradients]
    assert_norms(run, gradients)
    assert run.series["clipped"].values.tolist() == bites
    assert set(bites) == {0, 1}


@pytest.mark.parametrize("generation", KERAS3, ids=str)
def test_replicas_that_each_clip_their_share(generation):
    run = trained(loops.mirrored_fit, generation, sgd(generation, global_clipnorm=1e-3))
    first = np.linalg.norm(numpy_gradients()[0])
    assert run.series["grad_norm"].values[0] == pytest.approx(first, 1e-5)
    assert run.series["clipped"].values.tolist() == [1] * STEPS


@pytest.mark.parametrize("generation", WITH_FIT, ids=str)
def test_loss_scaling_is_taken_out(generation):
    holder = generation.keras.optimizers if generation in KERAS3 else KERAS2.keras.mixed_precision
    run = trained(loops.fit, generation, lambda: holder.LossScaleOptimizer(sgd(generation)()))
    assert_norms(run, numpy_gradients())


@pytest.mark.parametrize("generation", KERAS3, ids=str)
@pytest.mark.parametrize("loop", [loops.fit, loops.fit_xla, loops.fit_eager])
def test_accumulation_under_loss_scaling_gives_the_norm_of_the_mean(generation, loop):
    inner = sgd(generation, gradient_accumulation_steps=2, global_clipnorm=1e3)
    run = trained(loop, generation, lambda: generation.optimizers.LossScaleOptimizer(inner()))
    assert_norms(run, numpy_gradients(each=2))
    assert run.series["clipped"].values.tolist() == [0] * (STEPS // 2)


@pytest.mark.parametrize(
    ("generation", "options"), [*((g, {}) for g in WITH_FIT), (NEWEST, {"jit_compile": True})]
)
def test_a_sparse_gradient_counts_a_repeated_id_once(generation, options):
    run = trained(loops.embedding_fit, generation, sgd(generation), **options)
    table, expected = tf.Variable(X.reshape(-1, 2)[:5]), []
    for ids, y in zip(loops.IDS, Y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.reduce_mean(tf.gather(table, ids), 1) - y) ** 2)
        sparse = tape.gradient(loss, table)
        dense = tf.convert_to_tensor(sparse)
        assert np.linalg.norm(dense) != pytest.approx(np.linalg.norm(sparse.values), 1e-2)
        expected.append(np.linalg.norm(dense))
        table.assign_sub(RATE * dense)
    np.testing.assert_allclose(run.series["grad_norm"].values, expected, 1e-4)


def test_a_sparse_gradient_with_no_rows_has_the_norm_zero():
    table, optimizer = tf.Variable(tf.ones((3, 2))), NEWEST.optimizers.SGD(RATE, clipvalue=1.0)
    empty = tf.IndexedSlices(tf.zeros((0, 2)), tf.zeros(0, tf.int64), tf.constant([3, 2], tf.int64))
    with slotviz.watch([table], optimizer) as run:
        tf.function(lambda: optimizer.apply_gradients([(empty, table)]))()
    assert (run.series["grad_norm"].values.tolist(), run.series["clipped"].values[0]) == ([0], 0)


@pytest.mark.parametrize("is_built_first", [True, False])
def test_a_session_fetches_the_gradients(is_built_first):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        kernel = v1.Variable(KERNEL, name="dense/kernel")
        bias = v1.Variable(tf.zeros(2), name="dense/bias")
        x, y = v1.placeholder(tf.float32, (4, 3)), v1.placeholder(tf.float32, (4, 2))
        optimizer = sgd(V1)() if is_built_first else LEGACY.optimizers.SGD(RATE, clipnorm=1e3)
        loss, weights = tf.reduce_mean((x @ kernel + bias - y) ** 2), [kernel, bias]

        def build():
            return optimizer.apply_gradients(zip(tf.gradients(loss, weights), weights))

        update = build() if is_built_first else None
        run = slotviz.watch(weights, optimizer, session=session)
        update = build() if update is None else update
        session.run(v1.global_variables_initializer())
        for batch in range(STEPS):
            session.run(update, {x: X[batch], y: Y[batch]})
    assert_norms(run, numpy_gradients())
    assert ("clipped" in run.series) != is_built_first


def test_gradients_false_leaves_them_out_and_a_users_own_series_keeps_the_name():
    model, _, train = loops.fit(NEWEST, sgd(NEWEST))
    with slotviz.watch(model) as run:
        train()
        run.log(grad_norm=7.0)
    assert run.series["grad_norm"].values.tolist() == [7]
    assert len(run.series["grad_norm (optimizer)"]) == STEPS
    with slotviz.watch(model, gradients=False) as run:
        train()
    assert "grad_norm" not in run.series
    assert "need gradients=True" in str(run.summary())


@pytest.mark.parametrize("every", [None, 1])
def test_the_norms_of_many_variables_are_paced_and_keep_the_largest(every):
    variables = [tf.Variable(1.0, name=f"w{index}") for index in range(70)]
    optimizer = sgd(V1)()

    @tf.function
    def step(gradient):
        optimizer.apply_gradients([(gradient, each) for each in variables])

    sizes = np.where(np.arange(40) == 22, 9.0, 1.0).astype("f4")
    with slotviz.watch(variables, optimizer, every=every) as run:
        for size in sizes:
            step(tf.constant(size))
    np.testing.assert_allclose(run.series["grad_norm"].values, sizes * 70**0.5, 1e-6)
    own = run.series["grad_norm", "w69"]
    assert (own.source, len(own) == 40) == (("applied", True) if every else ("sampled", False))
    assert own.values.tolist() == sizes[own.steps].tolist()
    assert 22 in own.steps


def test_the_whole_norm_covers_variables_that_are_not_watched():
    model = linear_model(NEWEST)
    model.compile(sgd(NEWEST)(), "mse")
    with slotviz.watch(model, layers="dense/bias") as run:
        loops._fit(model)()
    expected = np.linalg.norm(numpy_gradients(), axis=(1, 2))
    np.testing.assert_allclose(run.series["grad_norm"].values, expected, 1e-4)
    assert ("grad_norm", "dense/kernel") not in list(run.series)


@pytest.mark.parametrize(("scale", "kinds"), [(1e-4, ["epsilon"]), (1, [])])
def test_an_epsilon_under_the_root_is_named_once_it_drags(scale, kinds):
    model = linear_model(NEWEST)
    model.compile(
        NEWEST.optimizers.RMSprop(1e-3), lambda a, b: scale * tf.reduce_mean((a - b) ** 2)
    )
    with slotviz.watch(model) as run:
        model.fit(X.reshape(-1, 3), Y.reshape(-1, 2), batch_size=2, verbose=0)
    assert [each.kind for each in run.findings] == kinds


def wide_model(generation):
    keras = generation.keras
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(1024, name="wide", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((600,)), dense])
    model.compile(generation.optimizers.SGD(RATE), "mse")
    return model


@pytest.mark.parametrize("generation", WITH_FIT[:2], ids=str)
def test_a_sparse_gradient_is_paced_with_the_others(generation, monkeypatch):
    monkeypatch.setattr(norm_pacing, "_SHARE", 1e-9)
    monkeypatch.setattr(norm_pacing, "_WORTH_A_BRANCH", 0)
    keras, ids = generation.keras, np.random.default_rng(0).integers(5, size=(130, 4))
    table = keras.layers.Embedding(5, 1, "ones", name="table")
    model = keras.Sequential([keras.Input((4,), dtype="int32"), table])
    model.compile(generation.optimizers.SGD(0.0), "mse")
    with slotviz.watch(model) as run:
        for part in (ids[:65], ids[65:]):
            model.fit(part, np.zeros((65, 4, 1)), 1, verbose=0, shuffle=False)
    norms = run.series["grad_norm"]
    assert set(range(64)) < set(norms.steps) < set(range(130))
    # Each of a batch's four outputs is 1, and adds 2 / 4 to the gradient of its row.
    expected = [np.linalg.norm(np.bincount(ids[step]) / 2) for step in norms.steps]
    np.testing.assert_allclose(norms.values, expected, 1e-6)


@pytest.mark.parametrize("generation", WITH_FIT[:2], ids=str)
def test_large_gradients_on_a_cpu_are_paced_but_measured_where_the_loss_is_high(
    generation, monkeypatch
):
    monkeypatch.setattr(norm_pacing, "_SHARE", 1e-9)  # So that the machine's speed decides nothing.
    x = np.random.default_rng(0).normal(size=(160, 600)).astype("f4")
    y = np.zeros((160, 1024), "f4")
    y[141] = 30
    twin, model, plain = (wide_model(generation) for _ in range(3))
    plain.fit(x, y, 1, verbose=0, shuffle=False)

    @tf.function
    def step(row, target):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((twin(row) - target) ** 2) + tf.add_n(twin.losses)
        gradients = tape.gradient(loss, twin.trainable_variables)
        twin.optimizer.apply_gradients(zip(gradients, twin.trainable_variables))
        return tf.linalg.global_norm(gradients)

    expected = np.array([step(row[None], target[None]) for row, target in zip(x, y)])
    with slotviz.watch(model) as run:
        model.fit(x, y, 1, verbose=0, shuffle=False)
    whole = run.series["grad_norm"]
    bias = run.series["grad_norm", "wide/bias"]
    assert (whole.source, bias.source, list(bias.steps)) == (
        "sampled",
        "sampled",
        list(whole.steps),
    )
    assert {*range(64), 141} < set(whole.steps)
    assert len(whole) < 140
    np.testing.assert_allclose(whole.values, expected[whole.steps], 1e-3)
    np.testing.assert_array_equal(model.get_weights()[0], plain.get_weights()[0])
    with slotviz.watch(model, every=1) as run:
        model.fit(x[:20], y[:20], 1, verbose=0)
    assert (run.series["grad_norm"].source, len(run.series["grad_norm"])) == ("applied", 20)
