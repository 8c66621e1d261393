"""Reading a tensor of the user's graph without changing how TensorFlow optimises it.

Grappler reorders a chain of products, or of sums, where each link has only one reader. A second
reader would stop that, and so change the last bits of training. Quotients count as products,
and differences as sums.
"""

import functools
import sys
from typing import Any

from slotviz.sources.tensorflow import devices
from slotviz.sources.tensorflow.journal import is_tracing

_QUOTIENTS = ("RealDiv", "Div")
_FAMILIES = {
    **dict.fromkeys(("Mul", *_QUOTIENTS), "product"),
    **dict.fromkeys(("Add", "AddV2", "AddN", "Sub"), "sum"),
}
_LONGEST_CHAIN = 16


def unshared(tensor: Any) -> Any:
    """The same values, up to rounding. If a chain made them, this repeats the chain."""
    if not (is_tracing() and hasattr(tensor, "op")) or devices.is_in_xla():
        return tensor
    family = _FAMILIES.get(_producer(tensor).type)
    return _recomputed(tensor, family, _LONGEST_CHAIN) if family else tensor


def is_link(tensor: Any) -> bool:
    """Whether one more reader of this tensor, in a finished graph, could stop such a reordering."""
    family = _FAMILIES.get(_producer(tensor).type)
    return family is not None and [_FAMILIES.get(op.type) for op in tensor.consumers()] == [family]


def _producer(tensor: Any) -> Any:
    """It looks past the ops that Grappler drops, since they change nothing."""
    op = tensor.op
    while op.type == "Identity" or (
        op.type in ("Reshape", "Sum")
        and tensor.shape.is_fully_defined()
        and op.inputs[0].shape == tensor.shape
    ):
        op = op.inputs[0].op
    return op


def _recomputed(tensor: Any, family: str, depth: int) -> Any:
    tf, op = sys.modules["tensorflow"], _producer(tensor)
    if _FAMILIES.get(op.type) != family or not depth:
        return tensor
    first, *others = (_recomputed(each, family, depth - 1) for each in op.inputs)
    # Without the copy, this would be merged with the op that it repeats.
    copy = tf.raw_ops.Snapshot(input=first)
    if op.type in _QUOTIENTS and (root := _producer(op.inputs[1])).type == "Sqrt":
        others = [tf.sqrt(tf.raw_ops.Snapshot(input=root.inputs[0]))]  # It is a link too.
    if op.type in (*_QUOTIENTS, "Sub"):
        return getattr(tf.raw_ops, op.type)(x=copy, y=others[0])
    return functools.reduce(tf.multiply if family == "product" else tf.add, others, copy)
