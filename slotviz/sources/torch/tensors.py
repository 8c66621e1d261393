"""Recognising PyTorch's objects, and reading its tensors as NumPy arrays."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from slotviz.core.interrupts import with_cleanup
from slotviz.core.layout import Array

T = TypeVar("T")


@lru_cache(maxsize=1024)
def _lineage(kind: type) -> frozenset[str]:
    ours = (base for base in kind.__mro__ if str(base.__module__).partition(".")[0] == "torch")
    return frozenset(base.__name__ for base in ours)


def is_torch(value: object, *class_names: str) -> bool:
    """Whether it is an instance of one of PyTorch's classes. It does not import them."""
    kind: Any = type(value)
    return not _lineage(kind).isdisjoint(class_names)


def is_tensor(value: object) -> bool:
    kind: Any = type(value)
    return "Tensor" in _lineage(kind)


def is_readable(value: Any) -> bool:
    """Whether it is a dense tensor of real numbers that has its values."""
    if not is_tensor(value) or is_torch(value, "UninitializedTensorMixin"):
        return False
    is_dense = value.layout == sys.modules["torch"].strided and not value.is_nested
    return is_dense and not (value.is_meta or value.is_quantized or value.is_complex())


def is_on_host(tensor: Any) -> bool:
    """Reading any other tensor waits for all the work that its device has been given."""
    return bool(tensor.is_cpu)


def dtype_name(value: Any) -> str:
    return str(value.dtype if is_tensor(value) else np.asarray(value).dtype).removeprefix("torch.")


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def to_array(tensor: Any) -> Array:
    """It may be a view: do not keep it across an update. Floats that NumPy lacks become float32."""
    tensor = tensor.detach().cpu()
    if str(tensor.dtype).startswith(("torch.bfloat", "torch.float8")):
        tensor = tensor.float()
    # `numpy()` would forbid the user to resize this tensor ever again.
    return np.from_dlpack(tensor.contiguous())


def as_array(value: Any) -> Array:
    return to_array(value) if is_tensor(value) else np.asarray(value)


def without_autograd(work: Callable[[], T]) -> T:
    """An interrupt at the end of a `no_grad` block would leave autograd off for the user."""
    torch = sys.modules["torch"]
    was_enabled = torch.is_grad_enabled()

    def run() -> T:
        torch.set_grad_enabled(False)
        return work()

    return with_cleanup(run, lambda: torch.set_grad_enabled(was_enabled))


def _joined(tensors: Sequence[Any]) -> Any:
    return without_autograd(lambda: sys.modules["torch"].cat([e.reshape(-1) for e in tensors]))


def fetched(tensors: Sequence[Any]) -> list[Array]:
    """Copies of small tensors, with one transfer for each device and type."""
    kinds = defaultdict(list)
    for index, tensor in enumerate(tensors):
        kinds[tensor.device, tensor.dtype].append(index)
    arrays: dict[int, Array] = {}
    for indices in kinds.values():
        joined, start = to_array(_joined([tensors[index] for index in indices])), 0
        for index in indices:
            end = start + tensors[index].numel()
            arrays[index], start = joined[start:end].reshape(tuple(tensors[index].shape)), end
    return [arrays[index] for index in range(len(tensors))]


def numbers(values: Sequence[Any]) -> list[float]:
    """The value of each number, or tensor with one element."""
    is_far = [is_tensor(each) and not is_on_host(each) for each in values]
    far = iter(fetched([each for each, far in zip(values, is_far, strict=True) if far]))
    near = (next(far) if far_off else each for each, far_off in zip(values, is_far, strict=True))
    return [float(each.item() if hasattr(each, "item") else each) for each in near]


def kept(value: Any) -> Any:
    """A number as it is now. On an accelerator it stays there, so that nothing waits for it."""
    if not is_tensor(value):
        return float(value.item() if hasattr(value, "item") else value)
    return float(value.item()) if is_on_host(value) else value.detach().clone()


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph, in which nothing runs or may be read."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
