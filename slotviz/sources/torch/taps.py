"""Taps within compiled code, where a call into slotviz would break the graph."""

import sys
from collections.abc import Iterator
from typing import Any

from slotviz.core.errors import SlotvizError
from slotviz.core.text import type_name
from slotviz.sources.torch.tensors import shape_of


class _Shelf:
    """It has an attribute for each tap. `torch.compile` sets those once the graph has run."""


_shelf = _Shelf()
shelved = vars(_shelf)


def is_compiling() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def shelve(name: str, value: Any, variable: Any) -> None:
    where = (
        variable if isinstance(variable, str) else "" if variable is None else f"#{id(variable)}"
    )
    setattr(_shelf, f"{name}\n{where}", value.detach() if hasattr(value, "detach") else value)


def take_shelved() -> Iterator[tuple[str, str | int | None, Any]]:
    """Each tap's name, the path or identity of its variable, and its value."""
    while shelved:
        key, value = shelved.popitem()
        name, _, where = key.rpartition("\n")
        yield name, int(where[1:]) if where.startswith("#") else where or None, value


def require_scalar(name: str, value: Any) -> None:
    dtype = str(getattr(value, "dtype", ""))
    is_real = any(kind in dtype for kind in ("float", "int", "bool"))
    if not (is_real or isinstance(value, (int, float))):
        raise SlotvizError(f"{name!r} must be a real number or tensor, not a {type_name(value)}.")
    if any(size != 1 for size in shape_of(value)):
        raise SlotvizError(
            f"{name!r} must be a scalar, but it has the shape {shape_of(value)}. Reduce it first, "
            "for example with .mean() or .max()."
        )
