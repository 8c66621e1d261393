"""Every message between Python and a view. `make messages` writes `src/messages.ts` from these.

Saved notebooks hold some of them. So a field is never renamed or removed, and a new one has a
default, which makes it optional for the view.
"""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from slotviz.core.catalog import OptimizerInfo
from slotviz.core.findings import Evidence, Severity
from slotviz.core.jobs import JobState
from slotviz.core.rates import RateCause
from slotviz.core.series import SeriesSource

# A vector and a matrix. They travel in the binary buffer.
Values = Annotated[np.ndarray, Meta(extra_json_schema={"tsType": "Values"})]
Grid = Annotated[np.ndarray, Meta(extra_json_schema={"tsType": "Grid"})]
Stat = Literal["rms", "max", "min", "mean", "zeros", "nonfinite"]
# Top, bottom, left and right, in elements of a tensor's picture. The ends are exclusive.
Box = tuple[int, int, int, int]


class _Message(Struct, rename="camel"):
    """The base of all messages, which gives their fields JavaScript's kind of name."""


class Segment(_Message):
    """A stretch of a run. Steps can repeat across segments, and positions cannot."""

    start: int
    first_step: int
    reason: str


class Finding(_Message):
    """A finding. `variables` holds only the first few, and `cause` is an index into the list."""

    kind: str
    severity: Severity
    step: int
    variables: list[str]
    message: str
    advice: str
    cause: int | None = None
    evidence: Evidence | None = None


class Controls(_Message):
    """What the buttons show. `halt` says why training is paused, and `refusal` why it cannot be."""

    breakpoints: list[tuple[int, str]]
    halt: str | None
    pending: Literal["pause", "step", "stop"] | None
    refusal: str
    takes_orders: bool = False


class Course(_Message):
    """Where a series has ended, and its lowest finite value with the step of that.

    Each noise is the standard error of that value, where the series is long enough to tell.
    """

    last: float
    best: float | None
    best_step: int | None
    last_noise: float | None = None
    best_noise: float | None = None


class ComparedRun(_Message):
    """One of the runs in a comparison. One that `has_diverged` does not set the shared scales."""

    label: str
    title: str
    step: int
    status: str
    loss: Course | None = None
    validation: Course | None = None
    findings: list[Finding] = []
    has_diverged: bool = False


class Comparison(_Message):
    """The runs in a comparison. Each of `differences` is a setting, and its value in each run."""

    runs: list[ComparedRun]
    differences: list[tuple[str, list[str]]]


class Revisions(_Message):
    """Counters that change whenever an answer about that part would."""

    catalog: int
    frames: int
    series: int
    model: int


class ReplayProgress(_Message):
    """What a replay is doing, and how many updates of how many are over. `total` may be 0."""

    what: str
    done: int
    total: int


class ReplayState(_Message):
    """Which positions can be replayed, and how the latest order stands. `snapshot` is the one whose
    every element is at hand, and `revision` changes with what a replay has brought."""

    note: str
    spans: list[tuple[int, int]]
    revision: int
    job: ReplayProgress | None
    error: str
    snapshot: int | None
    is_exact: bool


class Job(_Message):
    """How the process behind a recording stands, and the Unix time of its last write, if known."""

    state: JobState
    written: float | None


class RunState(_Message):
    """The little that is pushed to a view unasked. In a comparison, every position is a step."""

    kind: Literal["run", "snapshot", "diff"]
    name: str
    title: str
    has_step: bool
    verdict: str
    findings: list[Finding]
    markers: list[tuple[int, str]]
    position: int
    status: Literal["idle", "training", "detached", "report"]
    cost: float | None
    bytes: int
    memory: int
    thinned: int
    notices: list[str]
    optimizers: list[OptimizerInfo]
    segments: list[Segment]
    revisions: Revisions
    controls: Controls | None = None
    batches: float | None = None  # Under accumulation, how many have been seen.
    loss: float | None = None  # The latest of the latest segment, as is the validation loss.
    validation: float | None = None
    comparison: Comparison | UnsetType = UNSET
    replay: ReplayState | UnsetType = UNSET
    job: Job | UnsetType = UNSET
    partial: bool = False  # Whether a report was made before its run had ended.


class Variable(_Message):
    """An entry of the tree. In a diff, `status` says whether it is the same."""

    path: str
    layers: list[str]
    name: str
    frozen: bool
    shared_with: list[str]
    note: str
    status: str
    quantities: list[str]
    derived: list[str] = []


class Catalog(_Message):
    """The variables as they are now, and every quantity that the run has ever had."""

    variables: list[Variable]
    quantities: list[str]
    default_quantity: str
    note: str


class Layout(_Message):
    """A tensor's picture. `rows` and `columns` give each axis' size and stride, outermost first."""

    kind: Literal["scalar", "strip", "matrix", "filters", "facets"]
    shape: list[int]
    rows: list[tuple[int, int]]
    columns: list[tuple[int, int]]
    row_name: str
    column_name: str


class Tile(_Message):
    """The finite range of each cell of a heatmap. `high` is null where a cell is one element."""

    window: Box
    cell: tuple[int, int]
    low: Grid
    high: Grid | None
    flags: Grid | None


class Stats(_Message):
    """A tensor's statistics. The first four are over its finite elements."""

    rms: float
    max: float
    min: float
    mean: float
    zeros: float
    nonfinite: float


class Distribution(_Message):
    """A tensor's spread over time. `quantiles` has the rows 5, 25, 50, 75 and 95 per cent. Where
    frames are merged, the range covers them all and the rest is from the last."""

    variable: str
    quantity: str
    positions: Values
    min: Values
    max: Values
    mean: Values
    quantiles: Grid
    nonfinite: Values
    sampled: bool


class PanelSource(_Message):
    """In a comparison: whose a panel is, under which path, and from which step."""

    run: int
    variable: str
    step: int


class Panel(_Message):
    """One heatmap. `position` is set if it is from an earlier frame than the rest."""

    name: str
    dtype: str
    meaning: str
    formula: str
    signed: bool
    layout: Layout
    stats: Stats
    tile: Tile
    course: Distribution | None
    sampled: bool = False
    position: int | None = None
    source: PanelSource | UnsetType = UNSET


class Past(_Message):
    """How a variable and its optimizer were at an earlier frame. Early recordings lack the
    hyperparameters."""

    note: str
    optimizers: list[OptimizerInfo] | None


class Inspection(_Message):
    """A variable's heatmaps at one step. `past` is set where the present would misdescribe them,
    and `run` in a comparison's report, which holds each run's frames apart."""

    variable: str
    position: int
    live: bool
    panels: list[Panel]
    past: Past | UnsetType = UNSET
    run: int | UnsetType = UNSET


class Overview(_Message):
    """A row per variable and a column per frame, until there are too many. Then a cell shows the
    extreme of several, and `variables` and `positions` say where that extreme is."""

    quantity: str
    stat: Stat
    paths: list[str]
    row_starts: Values
    column_positions: Values
    values: Grid
    variables: Grid
    positions: Grid
    nonfinite: Grid
    pooled: bool
    sparks: Grid
    unhealthy: Values
    sampled: bool = False


class Wall(_Message):
    """One quantity of all the variables that have it, at one frame. `panels` are those of the paths
    from `first` on. `low` and `high` are the finite range of them all."""

    quantity: str
    position: int
    paths: list[str]
    first: int
    panels: list[Panel]
    signed: bool
    low: float
    high: float


class Measures(_Message):
    """A number for each variable, and the position that it is from: -1 where there is none."""

    values: Values
    positions: Values


class Table(_Message):
    """Every variable at one frame. `rms` and `nonfinite` have a row for each of `quantities`, and
    the latter is NaN where a variable lacks that quantity. Each of `findings` is a kind, its
    severity, and the index of every path that it names."""

    position: int
    paths: list[str]
    shapes: list[list[int]]
    quantities: list[str]
    rms: Grid
    nonfinite: Grid
    gradient_norms: Measures
    update_ratios: Measures
    findings: list[tuple[str, Severity, list[int]]]


class Smoothed(_Message):
    """A line's moving average over about `window` of its values."""

    positions: Values
    values: Values
    window: int


class Changes(_Message):
    """The largest changes of a learning rate that are in view, out of `total`."""

    positions: Values
    before: Values
    after: Values
    total: int
    authors: list[str] = []


class Line(_Message):
    """A series on the timeline. Lines of one `row` share a plot. The last four fields are for a
    comparison, where `second` is set if the run has another line in the same row."""

    row: str
    name: str
    variable: str | None
    sources: list[SeriesSource]
    pooled: bool
    positions: Values
    values: Values
    changes: Changes | None
    smoothed: Smoothed | None = None
    run: int | UnsetType = UNSET
    segment: int | UnsetType = UNSET
    label: str | UnsetType = UNSET
    second: bool | UnsetType = UNSET


class LostRate(_Message):
    """A rate that `by` set, and that was not applied."""

    line: str
    position: int
    value: float
    by: str
    why: str


class Plan(_Message):
    """The rates to come. Each of `epochs` is the position of an epoch's start, and its number."""

    line: str
    positions: Values
    values: Values
    epochs: Grid


class Timeline(_Message):
    """The series within a span, and what is marked along them."""

    start: int
    end: int
    lines: list[Line]
    omitted: int
    epochs_thinned: bool
    epoch_positions: Values
    epoch_numbers: Values
    frames: Values
    causes: list[RateCause] = []
    lost: list[LostRate] = []
    plan: Plan | None = None


class Sample(_Message):
    """A culprit's input, as one plane of grey or three of colour, or else only as text."""

    caption: str
    planes: list[Grid]
    text: str


class Cure(_Message):
    """A change that was tried. `call` is the Python that repeats it."""

    action: str
    worked: bool
    outcome: str
    call: str
    is_drawn: bool


class LayerSizes(_Message):
    """Root mean squares. NaN means that an element is not finite."""

    layer: str
    activation: float | None
    healthy_activation: float | None
    gradient: float | None
    healthy_gradient: float | None


class Explanation(_Message):
    """Why an update went wrong. It holds samples, so it is never saved."""

    step: int
    verdict: str
    layer: str | None
    samples: list[Sample]
    cures: list[Cure]
    layers: list[LayerSizes]
    healthy_step: int | None


class Branch(_Message):
    """The what-if that is drawn over the timeline, with its last loss and the run's there."""

    name: str
    step: int
    updates: int
    loss: float | None
    run_loss: float | None
    notices: list[str]


class Replayed(_Message):
    """What the latest replays have brought."""

    explanation: Explanation | None
    branch: Branch | None


class SavedCopy(_Message):
    """Enough of a run to show it with no kernel."""

    state: RunState
    catalog: Catalog
    timeline: Timeline
    inspections: list[Inspection]
    overviews: list[Overview]
    distributions: list[Distribution]


class Picture(_Message):
    """A whole tensor, laid out as its heatmap is."""

    variable: str
    quantity: str
    values: Grid


class Archive(SavedCopy):
    """All that a report holds. It has many frames' inspections, and some tensors whole."""

    pictures: list[Picture]


class Encoded(_Message):
    """A message as text. Its buffer is in base64."""

    body: Any
    buffer: str


class Output(_Message):
    """What a notebook stores. `copy` holds a saved copy."""

    version: int
    run: str
    created: float
    updated: float
    comm: str | None
    answers_while_busy: bool
    copy: Encoded


class _Request(_Message, tag_field="kind", tag=lambda name: name.removesuffix("Request").lower()):
    """The base of what a view asks."""


class CatalogRequest(_Request):
    """Asks for the catalog."""


class ReportRequest(_Request):
    """Asks for the whole view as the bytes of an HTML file."""


class OverviewRequest(_Request):
    """Asks for one statistic of the variables whose path holds `filter`."""

    quantity: str
    stat: Stat
    filter: str


class DistributionRequest(_Request):
    """Asks for a tensor's spread over time."""

    variable: str
    quantity: str


class TimelineRequest(_Request):
    """Asks for the series, with the variable's own first. With `whole`, none is pooled."""

    span: tuple[float, float] | None = None
    variable: str | None = None
    whole: bool = False


class InspectionRequest(_Request):
    """Asks for a variable at the frame nearest to `position` or, with `live`, as it is now."""

    variable: str
    position: float | None = None
    live: bool = False
    windows: list[tuple[str, Box]] = []
    derived: str | None = None


class WallRequest(_Request):
    """Asks for `count` heatmaps of up to `cells` cells, among the variables whose path holds
    `filter`, at the frame nearest to `position` or else the latest."""

    quantity: str
    filter: str
    position: float | None
    first: Annotated[int, Meta(ge=0)]
    count: Annotated[int, Meta(ge=0)]
    cells: Annotated[int, Meta(ge=1)]


class TableRequest(_Request):
    """Asks for the table at the frame nearest to `position`, or else at the latest."""

    position: float | None = None


class ControlRequest(_Request):
    """Gives an order, adds a breakpoint on `condition`, or removes the one with `number`."""

    action: Literal["pause", "step", "resume", "stop", "break", "unbreak"]
    condition: int | str = 0
    number: int = -1


class ReplayRequest(_Request):
    """Explains the update at `position`, or replays its every element. Or it tries a change from
    `step` of that position's segment on, or draws the explanation's `cure` with that index."""

    action: Literal["explain", "elements", "try", "draw", "cancel", "close"]
    position: int = 0
    cure: int = -1
    step: int = 0
    updates: int | None = None
    factor: float | None = None
    warmup: int | None = None
    clip: float | None = None
    skip: list[int] = []


class ReplayedRequest(_Request):
    """Asks what the latest replays have brought."""


Request = (
    CatalogRequest
    | ReportRequest
    | OverviewRequest
    | DistributionRequest
    | TimelineRequest
    | InspectionRequest
    | WallRequest
    | TableRequest
    | ControlRequest
    | ReplayRequest
    | ReplayedRequest
)


class Results(_Message):
    """The type of the answer to each kind of request."""

    catalog: Catalog
    report: Annotated[np.ndarray, Meta(extra_json_schema={"tsType": "Uint8Array<ArrayBuffer>"})]
    overview: Overview
    distribution: Distribution
    timeline: Timeline
    inspection: Inspection
    wall: Wall
    table: Table
    control: None
    replay: None
    replayed: Replayed


class StateMessage(_Message, tag_field="type", tag="state"):
    """Tells a view the latest state."""

    state: RunState


class CopyMessage(_Message, tag_field="type", tag="copy"):
    """Sends a saved copy, where the kernel cannot answer while it trains."""

    copy: SavedCopy


class Reply(_Message, tag_field="type", tag="reply"):
    """Answers a request. The view should wait `rest` seconds before it asks the same again."""

    id: str
    rest: float
    result: Any = UNSET
    error: str | UnsetType = UNSET


Message = StateMessage | CopyMessage | Reply
