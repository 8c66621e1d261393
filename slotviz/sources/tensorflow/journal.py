"""Numbers written at every batch, from eager or compiled code, and read back in bulk.

A ring holds rows of a batch number and one value for each of its channels. A second write for the
same batch lands on the same row, and a stale row gives itself away by its number. Reading changes
nothing, so any number of runs can share a journal.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from slotviz.core.events import Column
from slotviz.core.layout import Array
from slotviz.sources.tensorflow import devices, rows
from slotviz.sources.tensorflow.bulk_reads import read_one
from slotviz.sources.tensorflow.exporting import exportable_handle
from slotviz.sources.tensorflow.private import from_tensorflow
from slotviz.sources.tensorflow.tensors import to_array

CAPACITY = 4096  # A power of two, so that a mask finds a batch's row.
_WIDE = 32


class Channel(NamedTuple):
    """What a value in the journal is."""

    kind: Literal[
        "counter", "rate", "applied", "fed", "loss", "weight", "tap", "state", "trace",
        "gradient", "clipped",
    ]  # fmt: skip
    name: str = ""
    # A rate's depth among wrappers, a loss's replica, a tap's variable, or several of these.
    detail: Hashable = None


class _Shape(NamedTuple):
    """What the rows of a ring hold. `kinds` is None for a ring that eager code writes."""

    channels: tuple[Channel, ...]
    capacity: int
    kinds: tuple[rows.Kind, ...] | None = None
    device: str = ""


@dataclass
class _Lane:
    """One replica's count of batches and its rings, on the device that the replica runs on."""

    eager_count: int = 0
    variable: Any = None  # The count, once compiled code takes part.
    weight_devices: set[str] = field(default_factory=set)
    rings: dict[_Shape, Any] = field(default_factory=dict)

    def count(self) -> int:
        return self.eager_count if self.variable is None else int(read_one(self.variable))


def is_tracing() -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and not tf.executing_eagerly()


def in_function() -> bool:
    """Unlike `is_tracing`, false in plain graph mode."""
    return is_tracing() and bool(sys.modules["tensorflow"].inside_function())


def current_graph() -> Any:
    return sys.modules["tensorflow"].compat.v1.get_default_graph() if is_tracing() else None


def can_reach(value: Any) -> bool:
    """Whether it is a number, or of the function being traced: at this level of branching or an
    outer one."""
    graph = current_graph()
    own = getattr(value, "graph", graph) if is_tracing() else object()
    while graph is not own and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph is own


class Journal:
    """The values of one optimizer's latest batches. `weights` gives the variables it trains."""

    def __init__(self, weights: Callable[[], Sequence[Any]]) -> None:
        self.capacity = CAPACITY
        self.has_late_writes = False  # Whether a batch can change after it has been counted.
        # Keras' own step is never exported, so it can be cheaper.
        self.in_keras_batch: Callable[[], bool] = lambda: False
        self._weights, self._lanes = weights, {0: _Lane()}

    def is_counted_by(self, handles: set[int]) -> bool:
        """Whether a function that captures these handles journals its updates. One that only
        taps, or tracks a loss, does not."""
        return any(
            shape.kinds and channel.kind in ("rate", "applied") and id(ring.handle) in handles
            for shape, ring in self._lanes[0].rings.copy().items()
            for channel in shape.channels
        )

    def reserve(self, batches: int) -> None:
        """Makes room, in functions traced from now on, for calls of this many batches."""
        while self.capacity < 2 * batches:
            self.capacity *= 2

    def has_latest(self, kind: str) -> bool:
        count = self.count()
        return any(channel.kind == kind for channel in self.read(count - 1, count + 1))

    def count(self, replica: int = 0) -> int:
        return self._lanes.setdefault(replica, _Lane()).count()

    def set_count(self, count: int, replica: int) -> None:
        lane = self._lanes[replica]
        if lane.variable is not None:
            lane.variable.assign(count, read_value=False)
        lane.eager_count = count

    def trace_advance(self, replica: int) -> None:
        """Adds the op that counts a batch."""
        tf, lane = sys.modules["tensorflow"], self._graph_lane(replica)
        if self.can_write(replica):
            with tf.name_scope("slotviz"):
                one = tf.constant(1, tf.int64)
                tf.raw_ops.AssignAddVariableOp(resource=self.handle(lane.variable), value=one)

    def traced_count(self, replica: int = 0) -> Any:
        """The number of the batch under way, as a tensor."""
        tf, handle = sys.modules["tensorflow"], self.handle(self._graph_lane(replica).variable)
        batch = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
        return tf.reshape(batch, ()) if batch.shape.rank is None else batch

    def device(self, replica: int) -> str:
        return devices.short_name(self._graph_lane(replica).variable.device)

    def can_write(self, replica: int) -> bool:
        """False under XLA, unless this code is known to run on the device of the journal."""
        if not (is_tracing() and devices.is_in_xla()):
            return True
        scope, own = devices.scope_device(), self.device(replica)
        return scope == own if scope else self._lanes[replica].weight_devices <= {own}

    def write(self, values: Mapping[Channel, Any], replica: int = 0, back: int = 0) -> None:
        """Writes for the batch under way or, with `back`, for one that has been counted. In a
        graph, values written together cost hardly more than one."""
        self.has_late_writes |= back > 0
        if is_tracing():
            with sys.modules["tensorflow"].name_scope("slotviz"):
                self._trace_write(values, replica, back)
            return
        batch, shape = self.count(replica) - back, _Shape(tuple(values), self.capacity)
        rings = self._lanes[replica].rings
        if shape not in rings:
            rings[shape] = np.full((self.capacity, 1 + len(values)), -np.inf)
        rings[shape][batch % self.capacity] = batch, *(to_array(v).item() for v in values.values())

    def read(self, start: int, stop: int) -> dict[Channel, Column]:
        columns: dict[Channel, Column] = {}
        for replica, lane in sorted(self._lanes.items()):
            # A replica counts only from its own first batch, so the lanes agree at their ends.
            batches = np.arange(start, stop) + (lane.count() - self.count() if replica else 0)
            for shape, ring in lane.rings.copy().items():
                places = batches % shape.capacity
                # Reading a ring copies it, which for a wide one takes longer than gathering does.
                is_wide = shape.kinds and len(shape.kinds) > _WIDE
                found = to_array(ring.sparse_read(places)) if is_wide else read_one(ring)[places]
                tags, *values = rows.unpack(found, shape.kinds) if shape.kinds else found.T
                if (present := tags == batches).any():
                    for channel, numbers in zip(shape.channels, values, strict=True):
                        columns[channel] = overlay(columns.get(channel), Column(present, numbers))
        return columns

    def _trace_write(self, values: Mapping[Channel, Any], replica: int, back: int) -> None:
        import tensorflow as tf

        batch, lane = self.traced_count(replica), self._graph_lane(replica)
        scalars = [batch - back if back else batch, *map(rows.as_scalar, values.values())]
        kinds, device = tuple(map(rows.kind_of, scalars)), devices.short_name(lane.variable.device)
        if devices.scatters_on_host(device) and not devices.is_in_xla():
            device = devices.HOST
        shape = _Shape(tuple(values), self.capacity, kinds, device)
        if shape not in lane.rings:
            empty = np.full((self.capacity, rows.width(kinds)), -self.capacity, np.float32)
            lane.rings[shape] = new_variable(empty, device)
        tf.raw_ops.ResourceScatterUpdate(
            resource=self.handle(lane.rings[shape]),
            # A GPU compiles its kernel for an integer modulo at run time, which can fail.
            indices=tf.bitwise.bitwise_and(scalars[0], self.capacity - 1),
            updates=rows.pack(scalars),
        )

    def handle(self, variable: Any) -> Any:
        """How the function that is being traced reaches a variable of slotviz's."""
        return variable.handle if self.in_keras_batch() else exportable_handle(variable)

    def _graph_lane(self, replica: int) -> _Lane:
        lane = self._lanes.setdefault(replica, _Lane())
        if lane.variable is None:
            found = lane.weight_devices = devices.devices_of(self._weights(), replica)
            device = next(iter(found)) if len(found) == 1 else devices.scope_device()
            lane.variable = new_variable(np.array(lane.eager_count, np.int64), device)
        return lane


def overlay(under: Column | None, over: Column) -> Column:
    if under is None:
        return over
    return Column(under.present | over.present, np.where(over.present, over.values, under.values))


def new_variable(initial: Array, device: str) -> Any:
    import tensorflow as tf

    # `tf.Variable` would be mirrored by a strategy, and would make `tf.function` trace twice.
    with tf.init_scope(), tf.device(device):
        return from_tensorflow("ResourceVariable")(initial, trainable=False, name="slotviz")
