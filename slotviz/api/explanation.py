"""What `run.explain` returns."""

import html
import math
from dataclasses import dataclass, field
from typing import Any

from slotviz.analysis.explain.diagnosis import Cause
from slotviz.analysis.explain.layers import LayerSizes
from slotviz.api.branch import Branch
from slotviz.core.text import plain, table

_MOST_ROWS = 24


@dataclass(frozen=True, repr=False, eq=False)
class Cure:
    """A change that `explain` has tried.

    Attributes:
        change: The arguments with which `run.what_if` gives the same branch.
        worked: Whether training stayed finite, and its loss near the level that it had.
        run: The branch.
    """

    change: dict[str, Any]
    worked: bool
    run: Branch
    _action: str
    _outcome: str

    def _call(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.change.items())
        return f"run.what_if({arguments})"

    def __repr__(self) -> str:
        return f"{self._call()} {'worked' if self.worked else 'did not work'}: {self._outcome}."


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Why an update went wrong. Showing it shows no sample, so a notebook can be shared.

    Attributes:
        step: The update that did the harm. It may lie before the one that was asked about.
        verdict: What happened, and which cure worked.
        exact: Whether the replay matched the record.
        cause: `"data"`, `"update"`, `"model"` or `"unknown"`.
        layer: The path of the layer that made a NaN or infinity of ordinary input, or None.
        batch: The update's batch, as the step received it, in NumPy.
        rows: The culprits' positions in it, worst first.
        samples: Their indices in the arrays given to `fit`, or None.
        cures: What was tried.
        layers: Each layer's `activation` and `gradient`, beside those of a healthy step.
    """

    step: int
    verdict: str
    exact: bool
    cause: Cause
    layer: str | None
    batch: Any
    rows: list[int]
    samples: list[int] | None
    cures: list[Cure]
    layers: list[LayerSizes]
    _healthy_step: int | None = None
    _position: int = 0
    _inputs: list[Any] = field(default_factory=list)  # The first input of each row in `rows`.
    _labels: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        sizes = [table(self._table())] if self.layers else []
        return "\n".join([self.verdict, *map(repr, self.cures), *sizes])

    def _repr_html_(self) -> str:
        cures = "".join(f"<li>{html.escape(repr(cure))}</li>" for cure in self.cures)
        head, *rows = [[html.escape(cell) for cell in row] for row in self._table()]
        body = "".join(f"<tr><td>{'<td>'.join(row)}</tr>" for row in rows)
        sizes = f"<table><tr><th>{'<th>'.join(head)}</tr>{body}</table>" if rows else ""
        return f'<p class="tex2jax_ignore">{html.escape(self.verdict)}</p><ul>{cures}</ul>{sizes}'

    def _table(self) -> list[list[str]]:
        """A large model is cut to the layers around the first that stands out."""
        healthy = "healthy" if self._healthy_step is None else f"at {self._healthy_step:,}"
        rows = [[each.layer, *map(_cell, list(vars(each).values())[1:])] for each in self.layers]
        marked = (i for i, row in enumerate(rows) if row[0] == self.layer or row[1] == _BAD)
        first = max(0, min(next(marked, 0) - _MOST_ROWS // 2, len(rows) - _MOST_ROWS))
        shown, gap = rows[first : first + _MOST_ROWS], [["…"] + [""] * 4]
        head = [
            "layer",
            f"activation at {self.step:,}",
            healthy,
            f"gradient at {self.step:,}",
            healthy,
        ]
        return [head, *gap * (first > 0), *shown, *gap * (first + _MOST_ROWS < len(rows))]


_BAD = "not finite"


def _cell(value: float | None) -> str:
    return "" if value is None else _BAD if math.isnan(value) else f"{plain(value)}"
