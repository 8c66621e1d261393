"""Variables by their handles, which is all that a traced function knows of them."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np

from slotviz.core.layout import Array
from slotviz.sources.tensorflow.bulk_reads import read_together
from slotviz.sources.tensorflow.dataflow import Op
from slotviz.sources.tensorflow.private import from_tensorflow
from slotviz.sources.tensorflow.tensors import raw

_PLAIN = ("float32", "float64", "int32", "int64", "uint32", "uint64", "bool")
_LARGE = 1 << 14  # In elements.


def key_of(variable: Any) -> int:
    return id(raw(variable).handle)


def is_variable_handle(captured: Any) -> bool:
    """Other resources, such as lookup tables, do not say what they hold."""
    data = getattr(captured, "_handle_data", None)
    is_resource = getattr(captured, "dtype", None) == sys.modules["tensorflow"].resource
    return is_resource and data is not None and len(data.shape_and_type) == 1


def variables_of(trace: Any) -> list[Any]:
    """The handles of the user's variables that a traced function uses. slotviz's own are not."""
    found = filter(is_variable_handle, trace._captured_inputs)
    return [each for each in found if "slotviz" not in str(getattr(each, "_name", ""))]


def written_by(ops: Iterable[Op]) -> set[int]:
    """The keys of the variables that these ops change. A draw changes its generator's state."""
    found: list[Hashable] = []
    for op in ops:
        is_draw = op.kind.startswith(("Rng", "Stateful"))
        found += [i.source for i in op.inputs if i.kind == "Variable"] if is_draw else op.written()
    return {key for key in found if isinstance(key, int)}


def dtype_of(handle: Any) -> Any:
    return sys.modules["tensorflow"].as_dtype(handle._handle_data.shape_and_type[0].dtype)


def read_tensor(handle: Any) -> Any:
    return sys.modules["tensorflow"].raw_ops.ReadVariableOp(resource=handle, dtype=dtype_of(handle))


def read(handle: Any) -> Array:
    """A copy of its value."""
    value = read_tensor(handle).numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)


class Copier:
    """Copies some variables' values. An op costs more than a small copy, so most share one."""

    def __init__(self, handles: Mapping[int, Any]) -> None:
        self.handles = handles
        self._near = {
            key: handle
            for key, handle in handles.items()
            if dtype_of(handle).name in _PLAIN and handle.device.endswith("/task:0/device:CPU:0")
        }
        self._dtypes = [dtype_of(each).as_datatype_enum for each in self._near.values()]

    def __call__(self) -> dict[int, Array]:
        copies: dict[int, Array] = {}
        if views := self._near and read_together(list(self._near.values()), self._dtypes):
            copies = dict(zip(self._near, _copied(views), strict=True))
        return {k: copies[k] if k in copies else read(each) for k, each in self.handles.items()}


def _copied(views: list[Array]) -> list[Array]:
    """One large block gets large pages, which the system hands out several times as fast."""
    is_large = [each.size >= _LARGE and each.dtype == np.float32 for each in views]
    if not any(is_large):
        return [each.copy() for each in views]
    block, start = np.concatenate(list(compress(views, is_large)), axis=None), 0
    return [
        block[start : (start := start + each.size)].reshape(each.shape) if joins else each.copy()
        for each, joins in zip(views, is_large, strict=True)
    ]


def write(handle: Any, values: Any) -> None:
    """It passes by the hooks on `assign`."""
    tf = sys.modules["tensorflow"]
    tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(values, dtype_of(handle)))


def new_variable(values: Any, device: str, dtype: Any = None, shape: Any = None) -> Any:
    """One that no strategy mirrors, and that makes no `tf.function` trace twice."""
    tf = sys.modules["tensorflow"]
    with tf.init_scope(), tf.device(device):
        return from_tensorflow("ResourceVariable")(
            values, trainable=False, name="slotviz", dtype=dtype, shape=shape
        )


def copy_of(handle: Any, values: Any) -> Any:
    """A variable that can stand in for this one, on its device."""
    shape = sys.modules["tensorflow"].TensorShape(handle._handle_data.shape_and_type[0].shape)
    return new_variable(values, handle.device, dtype_of(handle), shape)
