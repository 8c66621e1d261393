"""The result of `slotviz.slots`."""

import html
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from slotviz.state.layout import Array
from slotviz.state.text import unknown

V = TypeVar("V")


class Named(Mapping[str, V]):
    """A read-only mapping whose errors name the nearest keys."""

    def __init__(self, what: str, items: Mapping[str, V], note: str = "") -> None:
        self._what, self._items, self._note = what, items, note

    def __getitem__(self, name: Any) -> V:
        if isinstance(name, str) and name in self._items:
            return self._items[name]
        error = unknown(self._what, name, self._items)
        raise type(error)(f"{error} {self._note}".strip())

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(dict(self._items)) + (f"  # {self._note}" if self._note and not self else "")


class Slots(Named[Named[Array]]):
    """Path -> slot name -> NumPy copy. `state` holds what belongs to no variable."""

    def __init__(
        self,
        items: Mapping[str, Named[Array]],
        state: Named[Array],
        path_of: Callable[[Any], str | None] = lambda _: None,
    ) -> None:
        super().__init__("variable", items)
        self.state = state
        self._path_of = path_of

    def __getitem__(self, variable: Any) -> Named[Array]:
        # A foreign variable is refused even if its name is one of the paths.
        path = variable if isinstance(variable, str) else self._path_of(variable)
        return super().__getitem__(path or f"<{getattr(variable, 'name', variable)}>")

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for path, slots in self.items():
            rows += [(path, name, _describe(array)) for name, array in slots.items()]
            if not slots:
                rows.append((path, "no slots", slots._note))
        return rows + [("(no variable)", name, _describe(a)) for name, a in self.state.items()]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        lines = [f"{path:{widths[0]}}  {name:{widths[1]}}  {text}" for path, name, text in rows]
        return "\n".join(lines) or "No variables."

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">{}</td>'.format
        rows = ("".join(cell(html.escape(text)) for text in row) for row in self._rows())
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table><tr><th>variable<th>slot<th>values</tr>{body}</table>"


def _describe(array: Array) -> str:
    if array.size <= 1:
        return f"{array.shape} {array.dtype}" + (
            f" {float(array.item()):.6g}" if array.size else ""
        )
    finite = array[np.isfinite(array)]
    text = f"{array.shape} {array.dtype}"
    if finite.size:
        text += f" from {float(finite.min()):.4g} to {float(finite.max()):.4g}"
    return text + (f", {array.size - finite.size:,} not finite" if finite.size < array.size else "")
