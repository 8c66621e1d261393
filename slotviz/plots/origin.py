"""Where a view's or a figure's data comes from: a run in progress, or values that stand still."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

import numpy as np

from slotviz.history.frames import Frame, tile_cells
from slotviz.history.history import History
from slotviz.loops.collector import Collector
from slotviz.plots.data import Inspection, Panel
from slotviz.state.catalog import Key, Quantity
from slotviz.state.contents import Stored, with_progress
from slotviz.state.layout import Tensor, Window
from slotviz.state.summaries import Summaries
from slotviz.state.tiles import MAX_SIDE, pool


class Origin(Protocol):
    history: History
    budget: float  # The share of time that a view's refreshes may take.
    on_progress: list[Callable[[], None]]

    def schedule(self, job: Callable[[], None], reads_values: bool) -> None:
        """Runs a view's request as soon as that is safe."""

    def guarded(self) -> AbstractContextManager[object]:
        """Around work that no user is waiting for, and that must not raise."""

    def inspect(
        self, path: str, windows: Mapping[str, Window], derived: str | None = None
    ) -> Inspection | None:
        """A variable as it is now, at any zoom. None if a frame has to do."""


class Training:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self.history, self.on_progress = collector.history, collector.on_progress
        self.budget, self.halts = collector.pacer.budget, collector.halts

    def schedule(self, job: Callable[[], None], reads_values: bool) -> None:
        if reads_values:
            self._collector.between_updates(job)
        else:
            with self._collector.charged():
                job()

    def guarded(self) -> AbstractContextManager[object]:
        return self._collector.working()

    def inspect(
        self, path: str, windows: Mapping[str, Window], derived: str | None = None
    ) -> Inspection | None:
        collector = self._collector
        # A LookupError means that JAX is evaluating or predicting with the variables.
        with collector.working(), contextlib.suppress(LookupError):
            if collector.catch_up():
                inventory = collector.inventory()
                variable = self.history.catalog.by_path[path]
                tensors = collector.subject.read(
                    [inventory.variables[path, q.name] for q in variable.quantities]
                )
                panels = _panels(variable.quantities, tensors, windows)
                for quantity in variable.derived_called(derived):
                    panels += self._derived(path, quantity, windows)
                return Inspection(path, self.history.position, True, panels)
        return None

    def _derived(self, path: str, quantity: Quantity, windows: Mapping[str, Window]) -> list[Panel]:
        """What takes two states comes from the latest frame that has it."""
        tensor = self._collector.readings.looker.at_full_resolution(path, quantity.name)
        if tensor is not None:
            return _panels([replace(quantity, sampled=False)], [tensor], windows)
        key = path, quantity.name
        for frame in self.history.frames_with(key)[-1:]:
            summary = frame.summary(key)
            return [Panel(frame.catalog.quantities[key], summary, summary.tile, frame.position)]
        return []


class Still:
    """Making it reads every tensor once, for the overview."""

    budget = 1.0

    def __init__(self, history: History, tensors: Mapping[Key, Stored]) -> None:
        self.history, self._tensors = history, tensors
        self.on_progress: list[Callable[[], None]] = []
        catalog, cells = history.catalog, tile_cells(history.memory, len(tensors))
        keys = with_progress(catalog.quantities, lambda key: tensors[key].size, "Reading")
        summaries = Summaries(cells)
        for key in keys:
            summaries.add(key, tensors[key].load(), catalog.quantities[key].layout)
        found = summaries.finish()
        history.add_frame(Frame.of(history.position, catalog, [found[k] for k in catalog.rows]))

    def load(self, key: Key) -> Tensor:
        return self._tensors[key].load()

    def schedule(self, job: Callable[[], None], reads_values: bool) -> None:
        job()

    def guarded(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def inspect(
        self, path: str, windows: Mapping[str, Window], derived: str | None = None
    ) -> Inspection | None:
        if path not in self.history.catalog.by_path:
            return None
        quantities = self.history.catalog.by_path[path].quantities
        tensors = (self._tensors[path, quantity.name].load() for quantity in quantities)
        return Inspection(path, self.history.position, True, _panels(quantities, tensors, windows))


def _panels(
    quantities: Sequence[Quantity], tensors: Iterable[Tensor], windows: Mapping[str, Window]
) -> list[Panel]:
    summaries, zoomed = Summaries(MAX_SIDE**2), {}
    for quantity, tensor in zip(quantities, tensors, strict=True):
        layout = quantity.layout
        summaries.add(("", quantity.name), tensor, layout)
        if (window := layout.clip(windows.get(quantity.name, layout.whole))) != layout.whole:
            with np.errstate(all="ignore"):
                zoomed[quantity.name] = pool(tensor, layout, window, MAX_SIDE**2)
    found = {name: summary for (_, name), summary in summaries.finish().items()}
    return [Panel(q, found[q.name], zoomed.get(q.name, found[q.name].tile)) for q in quantities]
