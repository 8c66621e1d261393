"""What a view is told about a history."""

from typing import get_args

from slotviz.analysis.findings import findings_of
from slotviz.core.catalog import DERIVED, Variable
from slotviz.core.findings import Finding
from slotviz.core.series import BATCHES, LOSS, VALIDATION_LOSS, SeriesKey
from slotviz.history.state import HistoryState
from slotviz.numerics.summary import STATS
from slotviz.view import data, messages

ALL_STATS: tuple[messages.Stat, ...] = get_args(messages.Stat)
_MOST_FINDINGS, _MOST_BADGES = 100, 24
# A saved copy's share of cells and of columns, over all tensors: about a megabyte in all.
SAVED_CELLS, _SAVED_COLUMNS, _MANY_TENSORS = 60_000, 4_000, 600


def state(history: HistoryState) -> messages.RunState:
    batches = history.points(SeriesKey(BATCHES), history.position - 1)["value"]
    revisions = history.catalog_revision, history.frames.revision, history.series_revision
    return messages.RunState(
        kind=history.kind,
        name=history.name,
        title=history.catalog.title,
        has_step=history.has_step,
        verdict=history.verdict,
        findings=findings(history),
        markers=list(history.markers),
        position=history.position,
        status=history.status,
        cost=history.cost,
        bytes=history.nbytes,
        memory=history.memory,
        thinned=history.frames.thinned,
        notices=list(history.notices.values()),
        optimizers=list(history.optimizers),
        segments=[messages.Segment(**vars(each)) for each in history.segments],
        revisions=messages.Revisions(*revisions, history.model_revision),
        batches=float(batches[0]) if len(batches) else None,
        loss=_latest(history, LOSS),
        validation=_latest(history, VALIDATION_LOSS),
    )


def _latest(history: HistoryState, name: str) -> float | None:
    values = history.points_called(name, history.segments[-1].start)["value"]
    return float(values[-1]) if len(values) else None


def findings(history: HistoryState) -> list[messages.Finding]:
    listed = findings_of(history)[:_MOST_FINDINGS]
    return [_finding(each, listed) for each in listed]


def _finding(finding: Finding, listed: list[Finding]) -> messages.Finding:
    """State is pushed several times a second, and a finding may name thousands of variables."""
    return messages.Finding(
        finding.kind,
        finding.severity,
        finding.step,
        list(finding.variables[:_MOST_BADGES]),
        finding.message,
        finding.advice,
        listed.index(finding.cause) if finding.cause in listed else None,
        finding._evidence,
    )


def catalog(history: HistoryState) -> messages.Catalog:
    variables = [
        messages.Variable(
            path=each.path,
            layers=list(each.layers),
            name=each.name,
            frozen=each.frozen,
            shared_with=list(each.shared_with),
            note=each.note,
            status=each.status,
            quantities=[quantity.name for quantity in each.quantities],
            derived=[quantity.name for quantity in each.derived],
        )
        for each in history.catalog.variables
    ]
    default = data.default_quantity(history)
    return messages.Catalog(variables, history.names_ever(), default, history.catalog.note)


def inspection(
    history: HistoryState, found: data.Inspection, cells: int | None = None, courses: bool = True
) -> messages.Inspection:
    """With `courses`, a scalar's panel comes with its values over the whole run."""
    panels = [panel(each, cells) for each in found.panels]
    for each in panels if courses else ():
        if not each.layout.shape:
            each.course = data.distribution(history, (found.variable, each.name))
    told = messages.Inspection(found.variable, found.position, found.live, panels)
    if frame := found.frame:
        then, now = (each.catalog.by_path.get(found.variable) for each in (frame, history))
        optimizers = None if frame.optimizers is None else list(frame.optimizers)
        is_current = frame.optimizers == history.optimizers or (
            optimizers is None and frame.position == history.position
        )
        if then and not (is_current and now and _is_alike(then, now)):
            told.past = messages.Past(then.note, optimizers)
    return told


def _is_alike(then: Variable, now: Variable) -> bool:
    return (then.note, then.quantities) == (now.note, now.quantities)


def panel(panel: data.Panel, cells: int | None) -> messages.Panel:
    quantity, layout = panel.quantity, panel.quantity.layout
    tile = panel.tile.coarsened(cells) if cells else panel.tile
    digits = layout.digits(layout.rows), layout.digits(layout.columns)
    return messages.Panel(
        name=quantity.name,
        dtype=quantity.dtype,
        meaning=quantity.meaning.text,
        formula=quantity.meaning.formula,
        signed=panel.signed,
        layout=messages.Layout(
            layout.kind, list(layout.shape), *digits, layout.row_name, layout.column_name
        ),
        stats=messages.Stats(**dict(zip(STATS, panel.summary.stats.tolist(), strict=True))),
        tile=messages.Tile(
            tile.window, tile.cell, tile.low, tile.high if tile.pooled else None, tile.flags
        ),
        course=None,
        sampled=quantity.sampled,
        position=panel.position,
    )


def is_large(history: HistoryState) -> bool:
    return len(history.catalog.stored) > _MANY_TENSORS


def saved_copy(
    history: HistoryState, told: messages.RunState, variables: int | None = None
) -> messages.SavedCopy:
    """The latest frame and the whole run in outline: enough for a view with no kernel. It may be
    cut to the first few `variables`."""
    frame = history.frames.all[-1] if history.frames.all else None
    keys = history.catalog.stored
    many, paths = is_large(history), list(history.catalog.by_path)[:variables]
    inspections = [data.inspect_frame(frame, path) for path in paths] if frame else []
    cells = largest_share(
        [frame.tiles[row].low.size for row in frame.catalog.stored_rows] if frame else [],
        SAVED_CELLS,
    )
    columns = min(60, max(8, _SAVED_COLUMNS // max(1, len(keys))))
    overviews = [
        data.overview(history, quantity, stat, columns=40)
        for quantity in history.names_ever()
        if not (many and quantity.startswith(DERIVED))
        for stat in (ALL_STATS[:1] if many or quantity.startswith(DERIVED) else ALL_STATS)
    ]
    return messages.SavedCopy(
        told,
        catalog(history),
        data.timeline(history, points=800),
        [inspection(history, found, cells) for found in inspections],
        overviews,
        [data.distribution(history, key, columns) for key in ([] if many else keys)],
    )


def largest_share(sizes: list[int], total: int) -> int:
    """The most cells for each tile at which all of them fit the total."""
    share = 4096
    while share > 16 and sum(min(size, share) for size in sizes) > total:
        share //= 2
    return share
