"""What slotviz adds to a graph runs wherever the step does. Two logical CPUs stand in for two GPUs,
since XLA's check compares the names of devices."""

import inspect
import sys
from collections import Counter, namedtuple

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.python.framework.config import disable_op_determinism

import slotviz
from slotviz.sources.keras.optimizers.probe import is_probing
from slotviz.sources.keras.tracking.compiled import traces_of
from slotviz.sources.tensorflow import devices, on_device, rows, tensors
from slotviz.sources.tensorflow.dataflow import flatten_function
from tests.generations import loops
from tests.generations.generations import (
    KERAS2,
    KERAS3,
    STEPS,
    WITH_FIT,
    X,
    Y,
    linear_model,
    numpy_adam,
    rate_at,
)

NEWEST = WITH_FIT[0]
_SHAPE = "It only moves or describes data, and has a kernel for every device."
_TRAINING = "Training itself needs it for these types, so every device that trains has it."
_CLIPPING = "Clipping gradients, or a plain reduction, needs it too."
# Each op that slotviz may add: its types, and why it is safe on CUDA and on Metal.
ALLOWED = {
    "Const": ("bool float32 int32 int64", _SHAPE),
    "Placeholder": (
        "resource float32 int32 int64",
        "It is how a function or a branch takes a value.",
    ),
    "Identity": ("bool float32 int64", _SHAPE),
    "Shape": ("float32 int32", _SHAPE),
    "Size": ("int32 int64", _SHAPE),
    "Fill": ("float32 int32", _SHAPE),
    "StridedSlice": ("float32 int32 int64", _SHAPE),
    "If": ("bool float32 int32 int64 resource", "Its flag is on the host, and XLA never gets it."),
    "AssignVariableOp": ("resource bool float32", "The bool is on the host."),
    "L2Loss": ("float32", _CLIPPING),
    **dict.fromkeys(("Abs", "Max", "Sum", "Greater"), ("bool float32 int32", _CLIPPING)),
    **dict.fromkeys(
        ("TopKV2", "NotEqual", "Cumsum", "GatherV2", "UnsortedSegmentSum", "AddV2"),
        ("bool float32 int32 int64", "It uses no variable, so it runs on the host where it must."),
    ),
    "StopGradient": ("float32", _SHAPE),
    "Squeeze": ("bool", _SHAPE),
    "Snapshot": ("float16 float32", _SHAPE),
    "Mul": ("float16 float32", "It repeats an op of the user's, on the same types."),
    "Reshape": ("float16 float32 int32 int64", _SHAPE),
    "Pack": ("float32 int64", _SHAPE),
    "ConcatV2": ("float32 int32 int64", _SHAPE),
    "Cast": ("bfloat16 bool float16 float32 int32 int64", _TRAINING),
    "Sub": ("int64", _TRAINING),
    "Mean": ("float32 int32", _TRAINING),
    "ReadVariableOp": ("resource bool float32 int32 int64", _TRAINING),
    "AssignAddVariableOp": ("resource int64", "Every optimizer counts its steps with it."),
    "BitwiseAnd": ("int64", "Unlike FloorMod, its GPU kernel needs no compiler at run time."),
    "ResourceScatterUpdate": ("resource float32 int64", "Metal has it for float32 only."),
}


# The first only passes calls on. The second builds a dataset on the host, which a test below holds.
NOT_IN_THE_STEP = ("slotviz.sources.patches", "slotviz.sources.keras.replay.tee")


Added = namedtuple("Added", "type dtypes")


@pytest.fixture
def added_ops(monkeypatch):
    """Every op whose creation slotviz asked for, whatever its name."""
    found, create = [], tf.Graph._create_op_internal

    def noting(*arguments, **options):
        op, frame = create(*arguments, **options), sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("tensorflow", "contextlib")) and frame.f_back:
            frame = frame.f_back
        module = frame.f_globals["__name__"]
        is_ours = module.startswith("slotviz.") and module not in NOT_IN_THE_STEP
        if is_ours and not is_probing():
            # TensorFlow 2.12 takes the ops of a discarded graph apart, so they are described now.
            tensors = (*op.inputs, *op.outputs)
            found.append(Added(op.type, [each.dtype.name for each in tensors]))
        return op

    monkeypatch.setattr(tf.Graph, "_create_op_internal", noting)
    return found


def tapping(generation):
    class Tapping(generation.optimizers.SGD):
        def update_step(self, gradient, variable, *rate):
            slotviz.tap("size", tf.reduce_max(tf.abs(gradient)), variable)
            slotviz.tap("half", tf.constant([0.5], tf.float16))
            slotviz.tap("third", 1 / 3)
            super().update_step(gradient, variable, *rate)

    return Tapping


def accumulating():
    inner = tapping(NEWEST)(0.1, **{"gradient_accumulation_steps": 2} if KERAS3 else {})
    holder = NEWEST.keras.optimizers if KERAS3 else NEWEST.keras.mixed_precision
    return holder.LossScaleOptimizer(inner)


@pytest.mark.parametrize(
    ("generation", "loop", "make"),
    [
        *((g, loop, g.adam) for g in WITH_FIT for loop in (loops.fit, loops.mirrored_fit)),
        (NEWEST, loops.fit_xla, accumulating),
        (NEWEST, loops.function, tapping(NEWEST)),
        (NEWEST, loops.custom_train_step, NEWEST.adam),
        (NEWEST, loops.fit, lambda: NEWEST.optimizers.SGD(clipvalue=0.1)),
        (NEWEST, loops.embedding_fit, lambda: NEWEST.optimizers.SGD(global_clipnorm=0.1)),
    ],
)
def test_each_added_op_is_on_the_allow_list(generation, loop, make, added_ops):
    model, optimizer, train = loop(generation, make)
    with slotviz.watch(model, optimizer):
        train()
    assert "ResourceScatterUpdate" in {op.type for op in added_ops}
    for op in added_ops:
        used = set(op.dtypes)
        assert used <= set(ALLOWED.get(op.type, [""])[0].split()), (op.type, used)
        if op.type == "ResourceScatterUpdate":
            assert op.dtypes[2] == "float32"


@pytest.mark.parametrize("generation", [*KERAS3, KERAS2], ids=str)
def test_keeping_adds_no_op_and_a_replay_stays_on_the_device_of_the_model(generation):
    kinds = []
    for rewind in (False, True):
        with tf.device("CPU:1"):
            model, optimizer, train = loops.fit(generation, generation.adam, steps_per_execution=2)
            optimizer.build(model.trainable_variables)
        run = slotviz.watch(model, rewind=rewind)
        train()
        held = (
            inspect.getclosurevars(model.train_function).nonlocals if generation in KERAS3 else {}
        )
        (trace,) = traces_of(held.get("multi_step_on_iterator", model.train_function))
        kinds.append(Counter(op.kind for op in flatten_function(trace)))
    assert kinds[0] == kinds[1]
    assert run._replays._hooks._tee._queue.queue_ref.device.endswith("CPU:0")
    assert run.at(3).exact
    assert {each.device[-5:] for each in run._replays._traces.gauges.values()} == {"CPU:1"}


@given(st.floats(), st.integers(-(2**53), 2**53), st.floats(width=32))
def test_a_row_of_float32_gives_back_every_number_exactly(double, whole, single):
    constants = [tf.constant(double, tf.float64), tf.constant(single), tf.constant(whole, tf.int64)]
    scalars = [double, whole, *constants]
    row = rows.pack(scalars).numpy()
    found = rows.unpack(row[None], list(map(rows.kind_of, scalars)))
    assert row.dtype == np.float32
    np.testing.assert_array_equal(np.ravel(found), [double, whole, double, single, whole])


def test_a_tap_in_an_update_that_xla_compiles_for_each_mirror():
    def make():
        optimizer = tapping(KERAS2)(0.1)
        optimizer.jit_compile = True  # As tf_keras does when it sees a GPU.
        return optimizer

    model, _, train = loops.mirrored_fit(KERAS2, make)
    with slotviz.watch(model) as run:
        train()
    assert run.series["third"].values.tolist() == [1 / 3] * STEPS
    error = X[0] @ linear_model(KERAS2).get_weights()[0] - Y[0]
    first = np.abs(2 * error.sum(0) / error.size).max()
    assert run.series["size", "dense/bias"].values[0] == pytest.approx(first, 1e-5)


def test_the_loss_of_each_replica_within_a_compiled_forward_pass():
    class Compiled(KERAS2.keras.Model):
        @tf.function(jit_compile=True)
        def gradients(self, x, y):
            with tf.GradientTape() as tape:
                loss = self.compiled_loss(y, self(x))
            return tape.gradient(loss, self.trainable_variables)

        def train_step(self, data):
            self.optimizer.apply_gradients(zip(self.gradients(*data), self.trainable_variables))
            return {metric.name: metric.result() for metric in self.metrics}

    with loops.mirrored_strategy().scope():
        model = linear_model(KERAS2, Compiled)
        model.compile(KERAS2.adam(), "mse")
        model.compiled_loss.build(tf.zeros((1, 2)))
    with slotviz.watch(model) as run:
        loops._fit(model)()
    assert run.series["loss"].source == "applied"
    expected = numpy_adam(rate_at(range(STEPS)))["losses"]
    np.testing.assert_allclose(run.series["loss"].values, expected, 1e-4)


def test_a_tap_in_a_compiled_function_of_each_replica():
    strategy = loops.mirrored_strategy()
    with strategy.scope():
        model, optimizer = linear_model(NEWEST), NEWEST.adam()
        optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=True)
    def gradients(number):
        slotviz.tap("number", number)
        return [tf.ones_like(each) * each for each in model.trainable_variables]

    def update(number):
        optimizer.apply_gradients(zip(gradients(number), model.trainable_variables))

    step = tf.function(lambda number: strategy.run(update, (number,)))
    with slotviz.watch(model, optimizer) as run:
        for number in range(4):
            step(tf.constant(number))
    assert run.series["number"].values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("generation", WITH_FIT[:2], ids=str)
def test_a_scalar_on_another_device_is_read_at_frames_and_a_notice_says_so(generation):
    def make():
        optimizer = generation.adam()
        with tf.device("CPU:1"):  # Beside a GPU, an int32 variable lives on the host.
            optimizer.epoch = tf.Variable(7, name="epoch")
        return optimizer

    model, _, train = loops.fit_xla(generation, make)
    with slotviz.watch(model, every=3) as run:
        train()
    assert len(run.learning_rate) == STEPS
    assert set(run.series["optimizer/epoch"].values) == {7}
    assert "another device than the rest of the step: epoch." in repr(run)


@pytest.mark.parametrize("in_scope", [False, True])
def test_the_journal_stands_beside_a_model_on_the_second_device(in_scope):
    with tf.device("CPU:1"):  # Outside that scope, XLA refuses the model's own variables.
        model, optimizer, step = loops.tape(NEWEST, NEWEST.adam, tf.function(jit_compile=in_scope))
        optimizer.build(model.trainable_variables)
    with slotviz.watch(model, optimizer) as run, tf.device("CPU:1" if in_scope else None):
        step()
        assert run._tracker.feed.journal.device(0) == "CPU:1"
    np.testing.assert_allclose(run.learning_rate.values, rate_at(range(STEPS)), 1e-5)


def test_under_determinism_the_ring_of_an_accelerator_is_on_the_host(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: device == "CPU:1")
    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()
    try:
        with tf.device("CPU:1"):
            model, optimizer, step = loops.function(NEWEST, NEWEST.adam)
            run = slotviz.watch(model, optimizer)
            step()
    finally:
        disable_op_determinism()
        tf.random.set_seed(None)
    (ring,) = run._tracker.feed.journal._lanes[0].rings.values()
    assert ring.device.endswith("CPU:0")
    np.testing.assert_allclose(run.learning_rate.values, rate_at(range(STEPS)), 1e-5)


def test_a_large_matrix_on_a_device_without_xla_still_gets_frames(monkeypatch):
    def refuse(*_):
        raise tf.errors.NotFoundError(None, None, "could not find registered platform")

    monkeypatch.setattr(on_device, "is_on_accelerator", lambda variable: True)
    monkeypatch.setattr(on_device, "compiled_gather", lambda: refuse)
    values = np.random.default_rng(0).normal(size=(1500, 1500)).astype("f4")
    run = slotviz.watch([tf.Variable(values, name="w")], NEWEST.optimizers.SGD())
    assert run.stats("w", "weight")["max"].tolist() == [values.max()]


def test_a_sparse_matrix_is_gathered_on_its_own_device(monkeypatch):
    with tf.device("CPU:1"):
        table = tf.Variable(tf.zeros((2048, 1024)))
    table.scatter_add(tf.IndexedSlices(tf.ones((1, 1024)), [5]))
    scopes, gather = set(), tensors.compiled_gather()

    def noting(*arguments):
        scopes.add(devices.scope_device())
        return gather(*arguments)

    monkeypatch.setattr(tensors, "compiled_gather", lambda: noting)
    sliced = tensors.to_tensor(table)
    assert not isinstance(sliced, np.ndarray)
    assert (sliced[4:7, 0:1].ravel().tolist(), scopes) == ([0, 1, 0], {"CPU:1"})
