"""What a view is told about a comparison."""

import numpy as np

from slotviz.analysis.level import levels, window
from slotviz.core.layout import Array
from slotviz.core.series import LOSS, SOURCES, VALIDATION_LOSS
from slotviz.history.frames import Frame
from slotviz.history.state import HistoryState
from slotviz.view import data, messages, replies
from slotviz.view.compared_runs import ComparedRuns

# How many values it takes to judge their scatter, and how many are used if there are more.
_FEWEST_VALUES, _ENOUGH_VALUES = 5, 12


def state(compared: ComparedRuns) -> messages.RunState:
    runs = list(map(compared_run, compared.labels, compared.histories))
    told = replies.state(compared.history)
    told.findings, told.comparison = [], messages.Comparison(runs, compared.differences())
    return told


def compared_run(label: str, history: HistoryState) -> messages.ComparedRun:
    findings = [each for each in replies.findings(history) if each.kind != "no-slots"]
    return messages.ComparedRun(
        label,
        history.catalog.title,
        history.step,
        history.status,
        _course(history, LOSS),
        _course(history, VALIDATION_LOSS),
        findings,
        any(each.kind in ("diverged", "nonfinite") for each in findings),
    )


def _course(history: HistoryState, name: str) -> messages.Course | None:
    points = history.points_called(name, history.segments[0].start)
    if not len(points):
        return None
    values = levels(points["value"]) if name == LOSS else points["value"]
    lowest = np.where(np.isfinite(values), values, np.inf).argmin()
    if not np.isfinite(values[lowest]):
        return messages.Course(float(values[-1]), None, None)
    step = history.step_at(points["position"][-len(values) :][lowest])
    course = messages.Course(float(values[-1]), float(values[lowest]), step)
    if SOURCES.index("mean") not in points["source"]:  # A running mean hides the batches' scatter.
        count = window(points["value"]) if name == LOSS else 1
        course.last_noise = _noise(points["value"], len(points), count)
        course.best_noise = _noise(points["value"], int(lowest) + count, count)
    return course


def _noise(values: Array, end: int, count: int) -> float | None:
    """The standard error of the mean of the `count` values before `end`."""
    enough = max(count, _ENOUGH_VALUES)
    near = values[max(0, end - enough) :][:enough].astype(float)
    if len(near) < _FEWEST_VALUES or not np.isfinite(near).all():
        return None
    # Second differences leave a trend out, and have six times the values' variance.
    return float(np.sqrt(np.mean(np.diff(near, 2) ** 2) / 6 / count))


def catalog(compared: ComparedRuns) -> messages.Catalog:
    """It opens on a quantity that every run has."""
    shared = set.intersection(*(set(each.quantity_names) for each in compared.catalogs))
    listed = replies.catalog(compared.history)
    if listed.default_quantity not in shared:
        listed.default_quantity = next(iter(listed.quantities), "")
    return listed


def inspection(
    compared: ComparedRuns, request: messages.InspectionRequest, cells: int | None = None
) -> messages.Inspection:
    """From each run, the frame nearest to the step, or its latest."""
    path, step, found = request.variable, request.position, {}
    for run in range(len(compared.labels)):
        own = compared.own_path(run, path)
        frames = compared.frames_by_step(run) if step is not None else _latest(compared, run)
        if own and frames:
            nearest = min(frames, key=lambda each: abs(each - (step or 0)))
            found[run] = data.inspect_frame(frames[nearest], own, request.derived)
    # A run with less memory pools more, and would look different for that alone.
    tiles = [panel.tile for each in found.values() for panel in each.panels[:1]]
    if len({tile.window for tile in tiles}) == 1 < len({tile.cell for tile in tiles}):
        cells = min(filter(None, [cells, *(tile.low.size for tile in tiles)]))
    panels = [p for run, each in found.items() for p in of_run(compared, run, each, cells).panels]
    position = compared.history.position if step is None else round(step)
    return messages.Inspection(path, position, False, panels)


def of_run(
    compared: ComparedRuns, run: int, found: data.Inspection, cells: int | None
) -> messages.Inspection:
    history = compared.histories[run]
    # A scalar's course is not on the comparison's axis.
    panels = replies.inspection(history, found, cells, courses=False).panels
    step, path = history.step_at(found.position), found.variable
    for panel in panels:
        panel.source = messages.PanelSource(run, path, step)
    return messages.Inspection(compared.paths[run].get(path, path), step, False, panels, run=run)


def saved_copy(compared: ComparedRuns) -> messages.SavedCopy:
    sizes = [
        tile.low.size
        for run in range(len(compared.labels))
        for frame in _latest(compared, run).values()
        for tile in frame.tiles
    ]
    cells = replies.largest_share(sizes, replies.SAVED_CELLS)
    requests = map(messages.InspectionRequest, compared.history.catalog.by_path)
    inspections = [inspection(compared, request, cells) for request in requests]
    timeline = compared.timeline(None, None, 800)
    return messages.SavedCopy(state(compared), catalog(compared), timeline, inspections, [], [])


def _latest(compared: ComparedRuns, run: int) -> dict[int, Frame]:
    history = compared.histories[run]
    return {history.step_at(frame.position): frame for frame in history.frames.all[-1:]}
