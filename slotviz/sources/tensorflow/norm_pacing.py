"""Measuring gradients at only some updates, where a CPU would take too long over them."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from slotviz.core.layout import Array
from slotviz.sources.tensorflow import devices, norms
from slotviz.sources.tensorflow.journal import Journal, new_variable

UNMEASURED = -1.0  # It stands in the journal in place of a square.
# The seconds of a norm: for its op, for each element that it reads, and for sorting sparse rows.
_PER_GRADIENT, _PER_ELEMENT, _PER_SPARSE = 3e-6, 2e-10, 5e-5
_WORTH_A_BRANCH = 1e-4  # Norms that take fewer seconds in all are measured at every update.
_SHARE, _LONGEST_STRIDE = 0.002, 16  # The share of a step's time that the others may take.
_FIRST_BATCHES = 64  # Most faults show early, so these are all measured.


class NormPacing:
    """The variables by which a traced step decides whether to measure its gradients.

    It does so at every so many batches, and whenever the loss is unusually high or not finite.
    """

    def __init__(self) -> None:
        self._stride, self._paced, self._always = 1, 0.0, 0.0
        self._mask: Any = None
        self._ceiling: Any = None

    @property
    def seconds(self) -> float:
        """An estimate of what the norms add to a step."""
        return self._always + self._paced / self._stride

    def half_squares(self, gradients: Sequence[Any], journal: Journal, loss: Any) -> list[Any]:
        """Traces the norms. With no `loss` to tell an unusual batch by, all are always measured."""
        tf, costs = sys.modules["tensorflow"], list(map(_seconds_of, gradients))
        is_slow = not (devices.is_in_xla() or devices.is_accelerator(journal.device(0)))
        paced = [index for index, each in enumerate(gradients) if each.dtype == tf.float32]
        if loss is None or not is_slow or sum(costs[i] for i in paced) < _WORTH_A_BRANCH:
            paced = []
        # Only now, so that a small model keeps every norm, however many embeddings it has.
        costs = [
            c + _PER_SPARSE * hasattr(g, "indices") for c, g in zip(costs, gradients, strict=True)
        ]
        self._paced = sum(costs[index] for index in paced)
        self._always = is_slow * sum(costs) - self._paced
        squares = {i: norms.half_square(each) for i, each in enumerate(gradients) if i not in paced}
        if paced:  # Each result of a branch costs an op, so they leave it as one.
            found = tf.cond(
                self._is_wanted(journal, loss),
                lambda: tf.stack([norms.half_square(gradients[index]) for index in paced]),
                lambda: tf.constant([UNMEASURED] * len(paced)),
            )
            squares |= zip(paced, tf.unstack(found, len(paced)), strict=True)
        return [squares[index] for index in range(len(gradients))]

    def adjust(self, batches: int, step_seconds: float, losses: Array) -> None:
        """Takes the count of batches so far, and the time and losses of the latest ones."""
        if self._mask is None or batches < _FIRST_BATCHES or len(losses) < 8:
            return
        needed = self._paced / (_SHARE * step_seconds)
        self._set_stride(min(_LONGEST_STRIDE, 2 ** math.ceil(math.log2(max(1, needed)))))
        middle, high = np.sort(losses)[[len(losses) // 2, len(losses) * 7 // 8]]
        # After a NaN it is NaN itself, which no loss lies under.
        self._ceiling.assign(high + 2 * (high - middle), read_value=False)

    def measure_all(self) -> None:
        self._set_stride(1)

    def _set_stride(self, stride: int) -> None:
        if self._mask is not None and stride != self._stride:
            self._mask.assign(stride - 1, read_value=False)
            self._stride = stride

    def _is_wanted(self, journal: Journal, loss: Any) -> Any:
        tf = sys.modules["tensorflow"]
        if self._mask is None:
            self._ceiling = new_variable(np.array(np.inf, np.float32), journal.device(0))
            self._mask = new_variable(np.array(0, np.int64), journal.device(0))
        mask, ceiling = (
            tf.raw_ops.ReadVariableOp(resource=journal.handle(each), dtype=each.dtype)
            for each in (self._mask, self._ceiling)
        )
        is_off_turn = tf.bitwise.bitwise_and(journal.traced_count(), mask) > 0
        return tf.logical_not(tf.logical_and(is_off_turn, tf.cast(loss, tf.float32) <= ceiling))


def _seconds_of(gradient: Any) -> float:
    values = gradient.values if hasattr(gradient, "indices") else gradient
    return _PER_GRADIENT + _PER_ELEMENT * (values.shape.num_elements() or 0)
