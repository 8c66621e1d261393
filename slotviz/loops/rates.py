"""Learning rates read from outside a compiled function, and the proof that it applies them."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotviz.history.series import Source
from slotviz.optimizers.adapter import Adapter
from slotviz.optimizers.dataflow import Op, flatten_function, is_write
from slotviz.optimizers.keras3 import Keras3
from slotviz.optimizers.probe import isolated, stand_in, trace, trace_update
from slotviz.optimizers.tensors import is_a, is_tf_variable, is_variable, raw, to_array
from slotviz.state.layout import Array

Scalar = Callable[[Any], float]


@dataclass(frozen=True, eq=False)
class RateReader:
    """Gives the rate for each counter value. A `pure` one depends on nothing else, so it can be
    asked later, in bulk."""

    read: Callable[[Array], Array]
    pure: bool
    source: Source = "reported"


def setting_fingerprint(adapter: Adapter) -> Hashable:
    setting = adapter.rate_setting
    if is_a(setting, "LearningRateSchedule"):
        plain = (value for value in vars(setting).values() if isinstance(value, (int, float)))
        return id(setting), *plain
    return setting if isinstance(setting, (int, float)) else id(setting)


def rate_reader(
    adapter: Adapter, graphs: Sequence[Any], variables: Sequence[Any], scalar: Scalar
) -> RateReader | None:
    """`graphs` are the traced functions that apply the update, if they are TensorFlow's."""
    setting = adapter.rate_setting
    if is_a(setting, "LearningRateSchedule"):
        reader, provable = _schedule_reader(adapter)
    else:
        provable = is_variable(setting)
        reader = None if setting is None else _value_reader(adapter, setting, scalar)
    trained = adapter.trained(variables) or list(variables)
    if not graphs or not trained:
        return reader
    if reader and provable and _computed_by(graphs, adapter, trained[-1]):
        return RateReader(reader.read, reader.pure, "applied")
    if isinstance(adapter, Keras3):  # The graph may still use a variable that has been replaced.
        for read in _replaced_rates(graphs[0]):
            if _computed_by(graphs, adapter, trained[-1], {"_learning_rate": read}):
                return RateReader(_value_reader(adapter, read, scalar).read, False, "applied")
    return reader


def _value_reader(adapter: Adapter, setting: Any, scalar: Scalar) -> RateReader:
    def read(counters: Array) -> Array:
        value = scalar(setting() if callable(setting) else setting)
        return adapter.decayed(np.full(len(counters), value), counters)

    return RateReader(read, pure=isinstance(setting, (int, float)))


def _schedule_reader(adapter: Adapter) -> tuple[RateReader | None, bool]:
    """The reader, and whether the rate depends on the step, without which nothing is provable."""
    schedule = stand_in(adapter.rate_setting)
    if adapter.counter is not None and not is_tf_variable(raw(adapter.counter)):
        return RateReader(lambda counters: _evaluate_elsewhere(schedule, counters), True), False
    import tensorflow as tf

    dtype = tf.int64 if adapter.counter is None else raw(adapter.counter).dtype

    def rate(counter: Any) -> Any:
        return tf.cast(schedule(adapter.schedule_argument(counter)), tf.float64)

    one = isolated(lambda: trace(rate, tf.TensorSpec((), dtype)))
    ops = flatten_function(one, ["step"])
    if any(is_write(op.kind) or op.kind.startswith(("Random", "EagerPy", "Py")) for op in ops):
        return None, False  # Running it would change, or not repeat, what training does.

    def rates(counters: Any) -> Any:
        return tf.map_fn(one, tf.cast(counters, dtype), fn_output_signature=tf.float64)

    many = isolated(lambda: trace(rates, tf.TensorSpec([None], tf.int64)))

    def read(counters: Array) -> Array:
        return adapter.decayed(np.ravel(many(tf.constant(counters, tf.int64))), counters)

    pure = not any(op.kind == "Variable" for op in ops)
    uses_step = any(source.source == "step" for op in ops for source in op.inputs)
    return RateReader(read, pure), uses_step


def _evaluate_elsewhere(schedule: Any, counters: Array) -> Array:
    ops = sys.modules["keras"].ops
    steps = (ops.convert_to_tensor(int(counter), "int32") for counter in counters)
    if sys.modules["keras"].config.backend() == "jax":
        # Padded, so that JAX compiles for a few lengths only.
        padded = np.resize(counters, 1 << len(counters).bit_length()).astype("int32")
        rates = isolated(lambda: to_array(ops.vectorized_map(schedule, ops.array(padded))))
        return np.ravel(rates)[: len(counters)]
    return isolated(lambda: np.array([to_array(schedule(step)).item() for step in steps]))


def _replaced_rates(graph: Any) -> list[Callable[[], Any]]:
    import tensorflow as tf

    def reader(handle: Any, dtype: Any) -> Callable[[], Any]:
        return lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)

    return [
        reader(handle, tf.as_dtype(sys.modules["keras"].config.floatx()))
        for handle in graph.captured_inputs
        if "learning_rate" in str(getattr(handle, "_name", ""))
    ]


def _computed_by(
    graphs: Sequence[Any], adapter: Adapter, variable: Any, change: dict[str, Any] | None = None
) -> bool:
    """Whether every graph holds the same scalar formulas that a fresh trace would.

    The rate is part of those formulas. Each is taken whole, up to where it meets a tensor, so a
    graph that halves the rate before using it does not match.
    """
    try:
        fresh = trace_update(adapter.optimizer, [variable], change)
    except Exception:
        return False
    scalars = {
        id(handle)
        for graph in graphs
        for handle in graph.captured_inputs
        if handle.dtype.name == "resource" and _holds_scalar(handle)
    }
    if is_variable(adapter.rate_setting) and not change:
        scalars.add(id(raw(adapter.rate_setting).handle))
    numbers: dict[Hashable, int] = {}
    expected = _scalar_formulas(fresh, scalars, numbers)
    captured = {id(handle) for graph in graphs for handle in graph.captured_inputs}
    return (
        bool(expected)
        and all(op.source in captured for op in fresh if op.kind == "Variable")
        and all(expected <= _scalar_formulas(flatten_function(g), scalars, numbers) for g in graphs)
    )


def _holds_scalar(handle: Any) -> bool:
    import tensorflow as tf

    try:
        return not len(tf.raw_ops.VariableShape(input=handle))
    except tf.errors.OpError:  # Another kind of resource, such as a lookup table.
        return False


def _scalar_formulas(ops: list[Op], scalars: set[int], numbers: dict[Hashable, int]) -> set[int]:
    """The formulas over scalar variables and constants that feed anything else. Equal formulas
    get equal numbers, across calls that share `numbers`."""
    formula: dict[Op, int] = {}
    varying: set[Op] = set()
    used: set[int] = set()
    for op in ops:
        if op.source is not None:
            pure = op.source in scalars
        else:
            pure = not is_write(op.kind) and all(source in formula for source in op.inputs)
        if pure:
            key = (op.kind, op.attributes, op.source, *(formula[source] for source in op.inputs))
            formula[op] = numbers.setdefault(key, len(numbers))
            if op.source is not None or not varying.isdisjoint(op.inputs):
                varying.add(op)
        else:
            used.update(formula[source] for source in op.inputs if source in varying)
    return used
