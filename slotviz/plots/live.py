"""Inspecting a variable as it is now, at any zoom."""

from collections.abc import Mapping

import numpy as np

from slotviz.loops.collector import Collector
from slotviz.plots.data import Inspection, Panel
from slotviz.state.layout import Window
from slotviz.state.summary import summarize
from slotviz.state.tiles import MAX_SIDE, pool


def inspect_live(
    collector: Collector, path: str, windows: Mapping[str, Window]
) -> Inspection | None:
    """None if the variable cannot be read now, in which case a frame has to do."""
    with collector.working():
        if not collector.catch_up():
            return None
        inventory = collector.inventory()
        if path not in inventory.catalog.by_path:
            return None
        quantities, panels = inventory.catalog.by_path[path].quantities, []
        try:
            tensors = collector.subject.read(
                [inventory.variables[path, q.name] for q in quantities]
            )
            for quantity, tensor in zip(quantities, tensors, strict=True):
                layout = quantity.layout
                summary = summarize(tensor, layout, MAX_SIDE**2)
                window, tile = layout.clip(windows.get(quantity.name, layout.whole)), summary.tile
                if window != layout.whole:
                    with np.errstate(all="ignore"):
                        tile = pool(tensor, layout, window, MAX_SIDE**2)
                panels.append(Panel(quantity, summary, tile))
        except LookupError:  # JAX is evaluating or predicting with them.
            return None
        return Inspection(path, collector.history.position, True, panels)
    return None
