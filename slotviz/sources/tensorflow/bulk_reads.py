"""Reading many small TensorFlow variables in one op, since an op costs more than their summary."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from slotviz.core.layout import Array, Tensor
from slotviz.sources.tensorflow.on_device import is_reduced_there, on_device
from slotviz.sources.tensorflow.private import from_tensorflow
from slotviz.sources.tensorflow.tensors import (
    SLICED_FROM,
    is_plain,
    raw,
    shape_of,
    to_array,
    to_tensor,
)

# A read may be a copy, so a group is bounded in size.
_GROUP_ELEMENTS = 1 << 22


class BulkRead:
    """A way to read some variables again and again, with no Python for each."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._reads: list[Callable[[], Iterable[Tensor]]] = []
        group: list[Any] = []
        held = 0
        for variable in map(raw, variables):
            size = math.prod(shape_of(variable))
            joins = (
                size < SLICED_FROM and _has_own_handle(variable) and not is_reduced_there(variable)
            )
            fits = joins and held < _GROUP_ELEMENTS and group and variable.device == group[0].device
            if group and not fits:
                self._reads.append(_together(group))
                group, held = [], 0
            if joins:
                group.append(variable)
                held += size
            else:
                self._reads.append(partial(_read_alone, variable))
        self._reads += [_together(group)] if group else []

    def __call__(self) -> Iterator[Tensor]:
        return chain.from_iterable(read() for read in self._reads)


def read_one(value: Any) -> Array:
    """`to_array`, in half the time for an ordinary variable."""
    if _has_own_handle(variable := raw(value)):
        attributes = "dtype", variable.dtype.as_datatype_enum
        if values := _execute(b"ReadVariableOp", [variable.handle], attributes):
            return values[0]
    return to_array(value)


def read_together(handles: list[Any], dtypes: list[int]) -> list[Array] | None:
    """Views of variables that lie on one device, or None if they must be read one by one."""
    return _execute(b"_ReadVariablesOp", handles, ("N", len(handles), "dtypes", dtypes))


def _has_own_handle(variable: Any) -> bool:
    """A variable that was made while a function was traced, as slots are in `fit`, has a class of
    its own."""
    return is_plain(variable) or type(variable).__name__ == "UnliftedInitializerVariable"


def _read_alone(variable: Any) -> tuple[Tensor]:
    return (on_device(variable) or to_tensor(variable),)


def _together(variables: list[Any]) -> Callable[[], Iterable[Array]]:
    handles = [each.handle for each in variables]
    dtypes = [each.dtype.as_datatype_enum for each in variables]
    return lambda: read_together(handles, dtypes) or map(to_array, variables)


def _execute(op: bytes, handles: list[Any], attributes: tuple[Any, ...]) -> list[Array] | None:
    try:  # Neither the op for many nor this short way to an op has a public name.
        execute, context = from_tensorflow("execute"), from_tensorflow("context")()
        return list(map(np.asarray, execute(op, len(handles), handles, attributes, context)))
    except Exception:  # The public way is slower, with the same values.
        return None
