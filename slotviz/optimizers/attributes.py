"""Finding what an object holds, in whatever containers its author chose."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from slotviz.optimizers.tensors import is_a, is_framework_class, is_variable

Route = tuple[Any, ...]  # The attribute name, keys and indices that lead to a value.
_MAX_DEPTH = 5
# Keras' and TensorFlow's own indexes of things that are also held somewhere meaningful.
_BOOKKEEPING = ("_self_", "_tracke", "_distribut", "_deferred", "_unconditional_")


def held(
    owner: object,
    wanted: Callable[[Any], bool],
    stop: Callable[[Any], bool] = lambda _: False,
    skip: Container[str] = (),
) -> Iterator[tuple[Route, Any]]:
    """Every wanted value that `owner` holds, through containers and plain helper objects."""
    seen = {id(owner)}

    def visit(route: Route, value: Any) -> Iterator[tuple[Route, Any]]:
        if wanted(value):
            if value is not owner:
                yield route, value
            return
        deeper = len(route) < _MAX_DEPTH and id(value) not in seen and not is_variable(value)
        if deeper and (members := _members(value)) and not stop(value):
            seen.add(id(value))
            for key, member in members:
                yield from visit((*route, key), member)

    for name, value in _attributes(owner):
        if name not in skip:
            yield from visit((name,), value)


def is_helper(value: object) -> bool:
    """Whether this is an object that only groups state, as opposed to a model or machinery."""
    if isinstance(value, (type, FunctionType, MethodType, ModuleType)):
        return False
    if (
        is_a(value, "_DynamicLossScaleState", "LossScale", "LearningRateSchedule")
        or type(value).__name__ == "Module"
    ):
        return True
    if any(map(is_framework_class, type(value).__mro__)):
        return is_a(value, "Module") and not is_a(value, "Layer", "Metric")
    package = str(type(value).__module__).partition(".")[0]
    return hasattr(value, "__dict__") and package not in ("torch", "jax", "logging", "slotviz")


def _attributes(owner: object) -> list[tuple[str, Any]]:
    return [item for item in list(vars(owner).items()) if not item[0].startswith(_BOOKKEEPING)]


def _members(value: Any) -> list[tuple[Any, Any]]:
    if value is None or isinstance(value, (str, int, float)):
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple, deque)):
        members = list(value)
        if members and isinstance(members[0], (str, float)) and len(members) > 1000:
            return []  # A log of numbers can be millions long.
        return list(zip(getattr(value, "_fields", range(len(members))), members, strict=False))
    return list(_attributes(value)) if is_helper(value) else []
