"""Variables by their handles, which is all that a traced function knows of them."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from slotviz.core.layout import Array
from slotviz.sources.tensorflow.bulk_reads import read_together
from slotviz.sources.tensorflow.dataflow import Op
from slotviz.sources.tensorflow.private import from_tensorflow
from slotviz.sources.tensorflow.tensors import raw

_FLOAT32 = 1  # In TensorFlow's numbering of types.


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


def read_all(handles: Mapping[int, Any]) -> dict[int, Array]:
    """Copies of their values. An op costs more than a small copy, so most share one."""
    near = {
        key: handle
        for key, handle in handles.items()
        if handle._handle_data.shape_and_type[0].dtype == _FLOAT32
        and handle.device.endswith("/task:0/device:CPU:0")
    }
    copies: dict[int, Array] = {}
    if views := near and read_together(list(near.values()), [_FLOAT32] * len(near)):
        # One large block gets large pages, which the system hands out several times as fast.
        block, start = np.concatenate(views, axis=None), 0
        for key, view in zip(near, views, strict=True):
            copies[key] = block[start : (start := start + view.size)].reshape(view.shape)
    return {key: copies[key] if key in copies else read(each) for key, each in handles.items()}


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
