"""Small pieces of a compiled step's tensors, handed to Python when it asks for them."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slotviz.core.layout import Array
from slotviz.sources.tensorflow import devices
from slotviz.sources.tensorflow.bulk_reads import read_one
from slotviz.sources.tensorflow.journal import Journal, new_variable
from slotviz.sources.tensorflow.unshared import unshared


class Piece(NamedTuple):
    """A tensor, and the part of it that is wanted. Each slice has a stop and a step."""

    tensor: Any
    slices: tuple[slice, ...]

    @property
    def room(self) -> int:
        return math.prod(math.ceil(each.stop / each.step) for each in self.slices)


class Mailbox:
    """Variables of a fixed size, which a step fills after `ask` and `collect` empties.

    Each holds the number of its sender, and then each piece's shape and padded values.
    """

    def __init__(self) -> None:
        self._is_asked: Any = None
        self._boxes: dict[tuple[int, str], Any] = {}
        self._layouts: list[list[tuple[int, int]]] = []  # Each sender's ranks and rooms.

    def post(self, pieces: Sequence[Piece], journal: Journal) -> int:
        """Adds the ops to the function that is being traced, and gives its number as a sender."""
        tf, number = sys.modules["tensorflow"], len(self._layouts)
        self._layouts.append([(len(each.slices), each.room) for each in pieces])
        size, is_compiled = 1 + sum(map(sum, self._layouts[number])), devices.is_in_xla()
        # On the host, testing the flag makes no device wait. XLA can only use its own device, where
        # a branch would cost more than the copy does.
        device = journal.device(0) if is_compiled else devices.HOST
        if (size, device) not in self._boxes:
            self._boxes[size, device] = new_variable(np.zeros(size, np.float32), device)
        if self._is_asked is None and not is_compiled:
            self._is_asked = new_variable(np.array(True), device)
        box = journal.handle(self._boxes[size, device])
        flag = None if is_compiled else journal.handle(self._is_asked)

        def fill() -> None:
            parts = [[number + 1.0], *(part for piece in pieces for part in _packed(piece))]
            tf.raw_ops.AssignVariableOp(resource=box, value=tf.concat(parts, 0))
            if flag is not None:
                tf.raw_ops.AssignVariableOp(resource=flag, value=False)

        with tf.name_scope("slotviz"):
            if flag is None:
                fill()
            else:
                tf.cond(tf.raw_ops.ReadVariableOp(resource=flag, dtype=tf.bool), fill, lambda: None)
        return number

    def ask(self) -> None:
        if self._is_asked is not None:
            self._is_asked.assign(True, read_value=False)

    def collect(self) -> Iterator[tuple[int, list[Array]]]:
        """Each sender that has written since the last time, with its pieces."""
        for box in list(self._boxes.values()):
            values = read_one(box)
            if values[0]:
                box.assign(np.zeros_like(values), read_value=False)
                number = int(values[0]) - 1
                yield number, list(_unpacked(values[1:], self._layouts[number]))


def _packed(piece: Piece) -> tuple[Any, Any]:
    tf = sys.modules["tensorflow"]
    part = tf.stop_gradient(tf.cast(unshared(piece.tensor)[piece.slices], tf.float32))
    padded = tf.concat([tf.reshape(part, [-1]), tf.zeros(piece.room)], 0)[: piece.room]
    return tf.cast(tf.shape(part), tf.float32), padded


def _unpacked(values: Array, layout: Sequence[tuple[int, int]]) -> Iterator[Array]:
    for rank, room in layout:
        shape = values[:rank].astype(int)
        yield values[rank : rank + shape.prod()].reshape(shape).copy()
        values = values[rank + room :]
