"""The base of whatever a view or a figure draws from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Literal

import msgspec
import numpy as np

from slotviz.core.catalog import Quantity
from slotviz.core.errors import SlotvizError
from slotviz.core.layout import Tensor, Window
from slotviz.history.state import HistoryState
from slotviz.numerics.summaries import Summaries
from slotviz.numerics.tiles import MAX_SIDE, pool
from slotviz.view import data, messages, replies, survey
from slotviz.view.data import Inspection, Panel
from slotviz.view.theme import TIMELINE_POINTS


class ViewProvider:
    """Answers a view's requests about a live run, a recording, a snapshot or a comparison.

    The defaults suit one that has only frames, and no training to wait for.
    """

    def __init__(self, budget: float) -> None:
        self.budget = budget  # The share of time that a view's refreshes may take.
        self.on_progress: list[Callable[[], bool | None]] = []

    @property
    def history(self) -> HistoryState:
        raise NotImplementedError

    @property
    def parts(self) -> Sequence["ViewProvider"]:
        """Those whose progress changes what this one shows."""
        return [self]

    def state(self) -> messages.RunState:
        return msgspec.structs.replace(replies.state(self.history), controls=self.controls())

    def saved_copy(self, variables: int | None = None) -> messages.SavedCopy:
        return replies.saved_copy(self.history, self.state(), variables)

    def preview(self) -> bytes:
        from slotviz.view.figures.preview import preview  # Only a notebook needs it.

        return preview(self.history)

    def answer(self, request: messages.Request) -> object:
        history = self.history
        match request:
            case messages.CatalogRequest():
                return replies.catalog(history)
            case messages.OverviewRequest(quantity, stat, text):
                return data.overview(history, quantity, stat, text)
            case messages.DistributionRequest(variable, quantity):
                return data.distribution(history, (variable, quantity))
            case messages.TimelineRequest(span, variable, whole):
                return data.timeline(history, span, variable, None if whole else TIMELINE_POINTS)
            case messages.InspectionRequest():
                found = self._inspection_for(request)
                return replies.inspection(self.history, found)
            case messages.WallRequest():
                return survey.wall(history, request)
            case messages.TableRequest(position):
                return survey.table(history, position)
            case messages.ControlRequest():
                self.control(request)
            case messages.ReplayRequest() | messages.ReplayedRequest():
                raise SlotvizError("Only a run in this kernel can be replayed.")
        return None

    def controls(self) -> messages.Controls | None:
        return None

    def urgent(self) -> object:
        """A change in this is pushed to a view at once."""
        return self.controls()

    def control(self, request: messages.ControlRequest) -> None:
        raise SlotvizError("Only a run in this kernel can be paused or stopped.")

    def note_view(self, progress: Literal["deaf", "sent", "answers"]) -> None:
        """Hears how far a view has come, since a pause must know whether anyone can end it."""

    def schedule(self, job: Callable[[], None], reads_values: bool) -> "Future[None]":
        """Runs a view's request as soon as that is safe."""
        future: Future[None] = Future()
        try:
            job()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)
        return future

    def guard(self, work: Callable[[], None]) -> None:
        """Runs work that no user is waiting for."""
        work()

    def _inspection_for(self, request: messages.InspectionRequest) -> Inspection:
        path, derived = request.variable, request.derived
        windows = {name: Window(*box) for name, box in request.windows}
        if request.live and (found := self.inspect(path, windows, derived)):
            return found
        history = self.history
        if frame := data.nearest_frame(history, request.position, derived):
            return data.inspect_frame(frame, path, derived)
        return Inspection(path, history.position, False, [])

    def inspect(
        self, path: str, windows: Mapping[str, Window], derived: str | None = None
    ) -> Inspection | None:
        """A variable as it is now, at any zoom. None if a frame has to do."""
        return None


def panels_of(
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
