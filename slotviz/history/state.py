"""Everything that is known about a run at one moment. Rules, plots and views read nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from slotviz.core.catalog import Catalog, Key, OptimizerInfo, Quantity
from slotviz.core.errors import SlotvizError
from slotviz.core.findings import Finding
from slotviz.core.layout import Array
from slotviz.core.rates import LostChange, RateCause, RatePlan
from slotviz.core.series import LEARNING_RATE, LOSS, SeriesKey
from slotviz.core.setup import Setup
from slotviz.core.text import listing, unknown
from slotviz.history.frames import Frame, FrameStore
from slotviz.history.series import POINT, Series, SeriesBuffer, index_at

Status = Literal["idle", "training", "detached"]
REWOUND = "rewound to step"  # So begins the reason of a segment that a rewind has started.
_PRECEDENCE = {"tap": 0, "logged": 1, "epoch": 2, "own": 3}


@dataclass(frozen=True)
class Segment:
    """A stretch over which the step counts up from `first_step`.

    Steps can repeat across segments. A *position* cannot: it is the place on the timeline,
    and equals the step until the second segment starts.
    """

    start: int
    first_step: int
    reason: str


@dataclass(frozen=True, eq=False)
class HistoryState:
    """A run as it was at one moment. It never changes, so any thread may read it at leisure.

    A snapshot or a diff is shown as a run that has one frame.
    """

    name: str
    memory: int
    kind: Literal["run", "snapshot", "diff"] = "run"
    verdict: str = ""
    has_step: bool = True
    muted: tuple[str, ...] = ()
    status: Status = "idle"
    cost: float | None = None
    position: int = 0
    segments: tuple[Segment, ...] = (Segment(0, 0, ""),)
    catalog: Catalog = field(default_factory=Catalog)
    optimizers: tuple[OptimizerInfo, ...] = ()  # Wrappers before what they wrap.
    frames: FrameStore = field(default_factory=FrameStore)
    series: Mapping[SeriesKey, SeriesBuffer] = field(default_factory=dict)
    epochs: tuple[tuple[int, int], ...] = ()  # Position and number of each epoch's start.
    markers: tuple[tuple[int, str], ...] = ()
    findings: tuple[Finding, ...] = ()
    rate_causes: tuple[RateCause, ...] = ()
    lost_changes: tuple[LostChange, ...] = ()
    plan: RatePlan | None = None
    notices: Mapping[str, str] = field(default_factory=dict)
    setup: Setup = field(default_factory=Setup)  # Only a live run has it.
    remarks: Mapping[str, str] = field(default_factory=dict)  # The same in sentences, by topic.
    catalog_revision: int = 0
    series_revision: int = 0
    model_revision: int = 0

    def but(self, **fields: object) -> "HistoryState":
        """`dataclasses.replace`, which would take longer than most changes themselves."""
        state = object.__new__(HistoryState)
        state.__dict__.update(self.__dict__, **fields)
        return state

    @property
    def step(self) -> int:
        return self.position - self.segments[-1].start + self.segments[-1].first_step

    @property
    def nbytes(self) -> int:
        return self.frames.nbytes + self.series_bytes

    @property
    def series_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.series.values())

    @property
    def is_untrained(self) -> bool:
        """Whether the latest segment has had no update yet."""
        return self.position == self.segments[-1].start

    @property
    def has_current_frame(self) -> bool:
        return bool(self.frames.all) and self.frames.all[-1].position == self.position

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """The step and the segment of each position."""
        segments = self.segments
        starts = np.array([segment.start for segment in segments])
        offsets = np.array([segment.start - segment.first_step for segment in segments])
        indices = np.maximum(starts.searchsorted(positions, "right") - 1, 0)
        return positions - offsets[indices], indices

    def stretches(self) -> list[tuple[int, int, int]]:
        """For each segment: the step it starts at, the one it reached, and what must be added to
        its steps to get positions."""
        segments = self.segments
        ends = [*(segment.start - 1 for segment in segments[1:]), self.position]
        offsets = [segment.start - segment.first_step for segment in segments]
        return [
            (segment.first_step, end - offset, offset)
            for segment, end, offset in zip(segments, ends, offsets, strict=True)
        ]

    def step_at(self, position: int) -> int:
        return int(self.locate(np.array([position]))[0][0])

    def reaches(self, key: SeriesKey, position: int) -> bool:
        return key in self.series and self.series[key].points["position"][-1] >= position

    def points(self, key: SeriesKey, since: int = 0) -> Array:
        points = self.series[key].points if key in self.series else np.empty(0, POINT)
        return points[index_at(points, since) :]

    def losses(self, since: int) -> Array:
        """The points of the series that users know as the loss."""
        return self.points_called(LOSS, since)

    def points_called(self, name: str, since: int) -> Array:
        """The points of the series that has this name for users."""
        keys = (SeriesKey(name, None, origin) for origin in _PRECEDENCE)  # type: ignore[arg-type]
        found = min(filter(self.series.__contains__, keys), key=_rank, default=SeriesKey(name))
        return self.points(found, since)

    def value_at(self, key: SeriesKey, position: int) -> float | None:
        first = self.points(key, position)[:1]
        return float(first["value"][0]) if len(first) and first["position"] == position else None

    def named_series(self) -> dict[tuple[str, str | None], SeriesBuffer]:
        """Series by the name users know. A tap takes a name over; the loser gets a suffix."""
        named: dict[tuple[str, str | None], SeriesBuffer] = {}
        for key in sorted(self.series, key=_rank):
            name, buffer = key.name, self.series[key]
            if (name, key.variable) in named:
                name += f" ({'optimizer' if key.origin == 'own' else key.origin})"
            named[name, key.variable] = buffer
        return named

    def copy_series(self, name: str, buffer: SeriesBuffer) -> Series:
        points = buffer.points
        steps, segments = self.locate(points["position"])
        return Series(name, steps, points["value"].copy(), segments, buffer.source, buffer.pooled)

    def quantities_ever(self) -> dict[Key, Quantity]:
        """Every tensor that the run has now or has a frame of, in the order of the model."""
        ever = self.catalog.quantities
        for catalog in {id(f.catalog): f.catalog for f in reversed(self.frames.all)}.values():
            if not catalog.quantities.keys() <= ever.keys():
                ever = catalog.quantities | ever
        if ever is self.catalog.quantities:
            return ever
        order = {path: index for index, path in enumerate(self.catalog.by_path)}
        return dict(sorted(ever.items(), key=lambda item: order.get(item[0][0], len(order))))

    def names_ever(self) -> list[str]:
        """The names of those tensors' quantities, with the present ones first."""
        names = (*self.catalog.quantity_names, *(name for _, name in self.quantities_ever()))
        return list(dict.fromkeys(names))

    def frames_with(self, key: Key) -> list[Frame]:
        """The frames that hold this tensor. Raises if the run has never had it."""
        frames = [frame for frame in self.frames.all if key in frame.catalog.rows]
        if frames or key in self.catalog.rows:
            return frames
        path, quantity = key
        if path not in self.catalog.by_path:
            raise unknown("variable", path, self.catalog.by_path)
        variable = self.catalog.by_path[path]
        error = unknown(
            f"quantity of {path!r} called",
            quantity,
            (q.name for q in (*variable.quantities, *variable.derived)),
        )
        raise type(error)(f"{error} {variable.note}".strip())

    def frame_at(self, frames: Sequence[Frame], step: int | None) -> Frame:
        """The frame at `step` in the latest segment that has one, or the latest frame."""
        steps = self.locate(np.array([frame.position for frame in frames], np.int64))[0].tolist()
        for frame, frame_step in zip(reversed(frames), reversed(steps), strict=True):
            if step is None or step == frame_step:
                return frame
        if step is None:
            raise SlotvizError(
                "slotviz has not recorded this yet. Train for a step, then try again."
            )
        nearest = sorted(sorted(set(steps), key=lambda other: abs(other - step))[:4])
        raise SlotvizError(
            f"slotviz did not record this at step {step}. The nearest steps that have it: "
            f"{listing(nearest)}. Pass every= to watch() to choose the steps."
        )


def _rank(key: SeriesKey) -> int:
    """An epoch's loss or rate never takes the name from that of each update."""
    is_displacing = key.origin == "epoch" and key.name in (LOSS, LEARNING_RATE)
    return _PRECEDENCE[key.origin] + 2 * is_displacing
