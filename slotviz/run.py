"""A run: one watched optimizer's frames and series."""

from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from slotviz.analysis.findings import findings_of
from slotviz.errors import SlotvizError
from slotviz.history.history import History
from slotviz.history.series import LEARNING_RATE, Series, SeriesKey
from slotviz.loads import loading
from slotviz.loops.collector import Collector
from slotviz.loops.fit import FitHooks
from slotviz.loops.journal import in_function, is_tracing
from slotviz.loops.patches import Patches, unconverted
from slotviz.loops.taps import require_scalar
from slotviz.notebook.shell import Outputs
from slotviz.optimizers.tensors import is_a, is_variable, label, to_array
from slotviz.plots import tables
from slotviz.plots.origin import Origin, Training
from slotviz.series_view import SeriesView
from slotviz.state.findings import Finding
from slotviz.state.layout import Array
from slotviz.state.text import counted, listing, type_name
from slotviz.viewable import Viewable


class Run(Viewable):
    """What `slotviz.watch` returns. As a context manager, it detaches at the end.

    Example:
        >>> with slotviz.watch(model) as run:
        ...     model.fit(x, y)
        >>> run.learning_rate.values
    """

    _outputs: Outputs
    _default_kind = "timeline"

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        model = collector.subject.model
        self._fit_hooks = FitHooks(collector) if is_a(model, "Model") else None
        self._outputs = Outputs(
            Training(collector), self, partial(_settle, collector, self._fit_hooks)
        )
        self._patches = Patches(collector.report)
        if self._fit_hooks:
            self._patches.around(model, "load_weights", partial(loading, collector))

    @property
    def name(self) -> str:
        """The name in the view's header and in exported plots."""
        return self._collector.history.name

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

    @unconverted
    def log(self, /, **values: Any) -> None:
        """Adds numbers from a custom loop to the timeline, at the update that they belong to.

        Example:
            >>> run.log(loss=train_step(batch))
        """
        if in_function():
            raise SlotvizError(
                "run.log inside a tf.function would run only while that is traced. "
                "Use slotviz.tap there, or log the function's result outside it."
            )
        for name, value in values.items():
            require_scalar(name, value)
            if is_tracing() and hasattr(value, "op"):
                raise SlotvizError(
                    f"{name!r} is a graph tensor. Log the value that session.run gave."
                )
        if self._collector.history.status != "detached":
            for name, value in values.items():
                self._collector.log(SeriesKey(name, None, "logged"), float(to_array(value).item()))

    def stats(self, variable: Any, quantity: str) -> dict[str, Array]:
        """Statistics at each frame in which the quantity exists.

        The keys are `step`, `segment`, `min`, `max`, `mean` and `rms` (over finite elements),
        and the counts `zeros` and `nonfinite`.

        Example:
            >>> run.stats("dense/kernel", "velocity")["rms"]
        """
        return tables.stats(self._current(), self._path_of(variable), quantity)

    def detach(self) -> None:
        """Stops watching and removes every hook. The run's data stays readable.

        Example:
            >>> run.detach()
        """
        collector = self._collector
        if self._current().status != "detached":
            collector.rest()
            if self._fit_hooks:
                self._fit_hooks.close()
            self._patches.undo()
            collector.close()
            self._outputs.publish()

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.detach()

    def __repr__(self) -> str:
        history = self._current()
        frames = counted(len(history.frames.all), "frame")
        facts = [history.catalog.title, f"step {history.step:,}", frames, history.status]
        notes = [history.catalog.note, *history.notices.values()]
        heading = f"<slotviz run {history.name!r}: {', '.join(filter(None, facts))}>"
        return "\n".join([heading, *filter(None, notes)])

    def _origin(self) -> Origin:
        self._current()
        return Training(self._collector)

    def _current(self) -> History:
        if self._fit_hooks:
            self._fit_hooks.end_abandoned_fit()
        self._collector.catch_up()
        return self._collector.history

    def _path_of(self, variable: Any) -> str:
        if isinstance(variable, str):
            return variable
        if not is_variable(variable):
            raise SlotvizError(f"Expected a variable or its path, not a {type_name(variable)}.")
        return self._collector.path_of(label(variable)) or f"<{variable.name}>"


def _settle(collector: Collector, fit_hooks: FitHooks | None) -> None:
    """A cell has ended, and with it any training but a `fit` on another thread."""
    if fit_hooks:
        fit_hooks.end_abandoned_fit()
    if not collector.in_fit:
        collector.rest()
        collector.refresh()
