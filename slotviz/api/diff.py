"""Diffs: whether the right values arrived in a restore."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import numpy as np

from slotviz.analysis.differences import FINE, Pair, Row, pair_up
from slotviz.analysis.restore import Assessment
from slotviz.api import options
from slotviz.api.compared_values import ComparedValues
from slotviz.api.snapshot import Snapshot, resolve
from slotviz.api.viewable import FORMATS, Viewable
from slotviz.core.catalog import WEIGHT
from slotviz.core.contents import Contents
from slotviz.core.errors import SlotvizError
from slotviz.core.findings import Finding
from slotviz.core.paths import join
from slotviz.core.text import listing, plain, table
from slotviz.view.figures import files
from slotviz.view.plot import Plot
from slotviz.view.providers.diff import of_diff
from slotviz.view.providers.provider import ViewProvider

_MOST_LINES = 40


class Diff(Viewable):
    """What `slotviz.diff` returns. In a notebook it displays as a tree of statuses with heatmaps.

    Attributes:
        verdict: The outcome in plain words.
        same: Whether every row is same, pending or not-stored, and no restore leaves state out.
        rows: One for each tensor: `variable`, `quantity`, `status`, `max_abs` and `matched`.
        findings: What went wrong, worst first.
    """

    def __init__(self, a: Contents, b: Contents, pairs: list[Pair]) -> None:
        self._sides, self._pairs = (a, b), pairs
        self._still: ViewProvider | None = None
        assessment = Assessment(a, b, pairs)
        self.verdict = assessment.verdict()
        self.findings: list[Finding] = assessment.findings()
        self.rows = [pair.row() for pair in pairs]
        self.same = assessment.is_complete

    def export(
        self,
        path: str | os.PathLike[str],
        kind: str | None = None,
        variable: Any = None,
        quantity: str | None = None,
        step: int | None = None,
        *,
        max_size: int | str = "15MB",
    ) -> Path:
        """As a run's. With only a path, `.csv` and `.npz` hold the rows.

        Example:
            >>> slotviz.diff("a.keras", model).export("kernel.png", variable="dense/kernel")
        """
        target = files.destination(path, FORMATS)
        if target.suffix.lower() not in files.TABLES or (kind, variable, quantity) != (None,) * 3:
            return super().export(path, kind, variable, quantity, step, max_size=max_size)
        columns = zip(fields(Row), zip(*map(astuple, self.rows), strict=True), strict=False)
        listed = {
            f.name: np.array(c, float) if f.name == "max_abs" else np.array([v or "" for v in c])
            for f, c in columns
        }
        files.write(target, files.table_bytes(listed, target.suffix.lower()))
        return target

    def _provider(self) -> ViewProvider:
        a, b = self._sides
        if self._still is None:
            with contextlib.ExitStack() as stack:
                for side in (a, b):
                    with contextlib.suppress(SlotvizError):  # The view says that it is gone.
                        stack.enter_context(side.reading())
                self._still = of_diff(a, b, self._pairs, self.verdict, self.findings)
        return self._still

    def _plot(self, kind: str, variable: Any, quantity: str | None, step: int | None) -> Plot:
        if kind == "overview" or (variable is None and quantity is None):
            return super()._plot(kind, None, None, step)
        first = next((row.variable for row in self.rows if row.quantity == quantity), "")
        path = first if variable is None else self._path_of(variable)
        return super()._plot(kind, join(path, quantity or WEIGHT), None, step)

    def __repr__(self) -> str:
        renames = dict.fromkeys(
            (row.variable.rpartition("/")[0], row.matched.rpartition("/")[0])
            for row in self.rows
            if row.matched not in (None, row.variable) and row.matched
        )
        lines = [self.verdict, *map(repr, self.findings)]
        if matched := [f"{a} → {b}" for a, b in renames if a != b]:
            lines.append(
                f"Matched: {', '.join(matched[:_MOST_LINES])}{', …' * (len(matched) > _MOST_LINES)}"
            )
        weights = [row for row in self.rows if row.quantity == WEIGHT]
        arrived = [row.variable for row in weights if row.status == "same"]
        if 0 < len(arrived) < len(weights):
            lines.append(f"Arrived: {listing(arrived, _MOST_LINES)}")
        wrong = [row for row in self.rows if row.status not in FINE]
        gaps = ("" if row.max_abs is None else f"by up to {plain(row.max_abs)}" for row in wrong)
        rows = [
            (r.variable, r.quantity, r.status, gap)
            for r, gap in zip(wrong[:_MOST_LINES], gaps, strict=False)
        ]
        counts = Counter(row.status for row in self.rows).most_common()
        total = f"Rows: {', '.join(f'{count:,} {status}' for status, count in counts)}."
        return "\n".join(filter(None, [*lines, table(rows), total]))


def diff(
    a: Any,
    b: Any,
    *,
    layers: str | Iterable[str] | None = None,
    mapping: Mapping[str, str] | None = None,
    rtol: float = 0,
    atol: float = 0,
) -> Diff:
    """Compares weights and optimizer state by value.

    Args:
        a: The source: a model, a snapshot or a checkpoint's path.
        b: The restored side, likewise.
        layers: Glob patterns on paths, to compare only a part.
        mapping: From a's paths, or prefixes of them, to b's.
        rtol: How far b may be from a, relative to a.
        atol: How far b may be from a, absolutely.

    Example:
        >>> model.load_weights("best.weights.h5")
        >>> slotviz.diff("best.weights.h5", model).same
    """
    patterns, renames = options.texts("layers", layers), options.renames(mapping)
    tolerances = options.tolerance("rtol", rtol), options.tolerance("atol", atol)
    sides, live = [resolve(each)[0] for each in (a, b)], []
    for index, given in enumerate((a, b)):
        if not (sides[index].is_file or isinstance(given, Snapshot)):
            live.append(ComparedValues(sides[index]))
            sides[index] = live[-1].contents
    source, restored = sides
    pairs = pair_up(source, restored, patterns, renames, *tolerances)
    for values in live:
        values.read_unread(tensor for pair in pairs for tensor in (pair.a, pair.b))
    return Diff(source, restored, pairs)
