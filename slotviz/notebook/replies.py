"""What a view is told about a history. The shapes are declared in `src/protocol.ts`."""

from dataclasses import replace
from typing import Any

from slotviz.analysis.findings import findings_of
from slotviz.history.history import History
from slotviz.plots import data
from slotviz.state.findings import Finding
from slotviz.state.summary import STATS

Reply = dict[str, Any]
_MOST_FINDINGS = 100
# A saved copy's share of cells and of columns, over all tensors: about a megabyte in all.
_SAVED_CELLS, _SAVED_COLUMNS, _MANY_TENSORS = 60_000, 4_000, 600


def state(history: History) -> Reply:
    return {
        "kind": history.kind,
        "name": history.name,
        "hasStep": history.has_step,
        "verdict": history.verdict,
        "findings": [_finding(each) for each in findings_of(history)[:_MOST_FINDINGS]],
        "markers": history.markers[-_MOST_FINDINGS:],
        "title": history.catalog.title,
        "position": history.position,
        "status": history.status,
        "cost": history.cost,
        "bytes": history.nbytes,
        "memory": history.memory,
        "thinned": history.frames.thinned,
        "notices": list(history.notices.copy().values()),
        "optimizers": history.optimizers,
        "segments": history.segments,
        "revisions": {
            "catalog": history.catalog_revision,
            "frames": history.frames.revision,
            "series": history.series_revision,
            "model": history.model_revision,
        },
    }


def _finding(finding: Finding) -> Finding:
    """State is pushed several times a second, and a finding may name thousands of variables."""
    return replace(finding, variables=finding.variables[:1], cause=None)


def catalog(history: History) -> Reply:
    variables = [
        {
            "path": variable.path,
            "layers": variable.layers,
            "name": variable.name,
            "frozen": variable.frozen,
            "sharedWith": variable.shared_with,
            "note": variable.note,
            "status": variable.status,
            "quantities": [quantity.name for quantity in variable.quantities],
        }
        for variable in history.catalog.variables
    ]
    return {
        "variables": variables,
        "quantities": history.catalog.quantity_names,
        "defaultQuantity": data.default_quantity(history),
        "note": history.catalog.note,
    }


def inspection(history: History, found: data.Inspection, cells: int | None = None) -> Reply:
    panels = [_panel(history, found.variable, panel, cells) for panel in found.panels]
    return {
        "variable": found.variable,
        "position": found.position,
        "live": found.live,
        "panels": panels,
    }


def _panel(history: History, path: str, panel: data.Panel, cells: int | None) -> Reply:
    quantity, layout = panel.quantity, panel.quantity.layout
    tile = panel.tile.coarsened(cells) if cells else panel.tile
    return {
        "name": quantity.name,
        "dtype": quantity.dtype,
        "meaning": quantity.meaning.text,
        "formula": quantity.meaning.formula,
        "signed": panel.signed,
        "layout": {
            "kind": layout.kind,
            "shape": layout.shape,
            "rows": layout.digits(layout.rows),
            "columns": layout.digits(layout.columns),
            "rowName": layout.row_name,
            "columnName": layout.column_name,
        },
        "stats": dict(zip(STATS, panel.summary.stats, strict=True)),
        "tile": {
            "window": tile.window,
            "cell": tile.cell,
            "low": tile.low,
            "high": tile.high if tile.pooled else None,
            "flags": tile.flags,
        },
        "course": data.distribution(history, (path, quantity.name)) if not layout.shape else None,
    }


def saved_copy(history: History) -> Reply:
    """The latest frame and the whole run in outline: enough for a view with no kernel."""
    frame = history.frames.all[-1] if history.frames.all else None
    keys = list(history.catalog.quantities)
    many = len(keys) > _MANY_TENSORS
    inspections = (
        [data.inspect_frame(frame, path) for path in history.catalog.by_path] if frame else []
    )
    cells = _largest_share([tile.low.size for tile in frame.tiles] if frame else [], _SAVED_CELLS)
    columns = min(60, max(8, _SAVED_COLUMNS // max(1, len(keys))))
    return {
        "state": state(history),
        "catalog": catalog(history),
        "timeline": data.timeline(history, points=800),
        "inspections": [inspection(history, found, cells) for found in inspections],
        "overviews": [
            data.overview(history, quantity, stat, columns=40)
            for quantity in history.catalog.quantity_names
            for stat in (("rms",) if many else STATS)
        ],
        "distributions": [
            data.distribution(history, key, columns) for key in ([] if many else keys)
        ],
    }


def _largest_share(sizes: list[int], total: int) -> int:
    """The most cells for each tile at which all of them fit the total."""
    share = 4096
    while share > 16 and sum(min(size, share) for size in sizes) > total:
        share //= 2
    return share
