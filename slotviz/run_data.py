"""What can be read from any run, attached or not."""

from typing import Any

import numpy as np

from slotviz.analysis.findings import findings_of
from slotviz.errors import SlotvizError
from slotviz.history.history import History
from slotviz.history.series import LEARNING_RATE, Series
from slotviz.plots import tables
from slotviz.series_view import SeriesView
from slotviz.state.findings import Finding
from slotviz.state.layout import Array
from slotviz.state.text import counted, listing
from slotviz.viewable import Viewable


class RunData(Viewable):
    _default_kind = "timeline"

    @property
    def name(self) -> str:
        """The name in the view's header and in exported plots."""
        return self._current().name

    @property
    def series(self) -> SeriesView:
        """Every series by name, each with `.steps`, `.values`, `.segments` and `.source`.

        Example:
            >>> run.series["loss"].values
        """
        return SeriesView(self._current, self._path_of)

    @property
    def learning_rate(self) -> Series:
        """The learning rate of every update. Its `.source` says whether it is the applied one.

        Example:
            >>> run.learning_rate.values[run.learning_rate.steps == 3]
        """
        names = [name for name in self.series if isinstance(name, str)]
        if LEARNING_RATE in names:
            return self.series[LEARNING_RATE]
        if lines := [name for name in names if name.startswith(f"{LEARNING_RATE}/")]:
            raise SlotvizError(
                f"This run has several optimizers, each with its own rate: {listing(lines)}. "
                f"Pick one, as in run.series[{lines[0]!r}]."
            )
        none = np.zeros(0, np.int64)
        return Series(LEARNING_RATE, none, np.zeros(0), none, "applied")

    @property
    def frames(self) -> list[int]:
        """The steps that have a frame, in time order.

        Example:
            >>> run.figure("heatmap", "dense/kernel", step=run.frames[-1])
        """
        history = self._current()
        positions = np.array([frame.position for frame in history.frames.all], np.int64)
        return history.locate(positions)[0].tolist()

    @property
    def findings(self) -> list[Finding]:
        """What slotviz has to say about the run, worst first.

        Example:
            >>> [finding.kind for finding in run.findings]
        """
        return findings_of(self._current())

    def stats(self, variable: Any, quantity: str) -> dict[str, Array]:
        """Statistics at each frame in which the quantity exists.

        The keys are `step`, `segment`, `min`, `max`, `mean` and `rms` (over finite elements),
        and the counts `zeros` and `nonfinite`.

        Example:
            >>> run.stats("dense/kernel", "velocity")["rms"]
        """
        return tables.stats(self._current(), self._path_of(variable), quantity)

    def __repr__(self) -> str:
        history = self._current()
        frames = counted(len(history.frames.all), "frame")
        facts = [history.catalog.title, f"step {history.step:,}", frames, history.status]
        notes = [history.catalog.note, *history.notices.values()]
        heading = f"<slotviz run {history.name!r}: {', '.join(filter(None, facts))}>"
        return "\n".join([heading, *filter(None, notes)])

    def _current(self) -> History:
        """The history, brought up to date."""
        raise NotImplementedError
