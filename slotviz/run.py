"""A run that is attached to training."""

from functools import partial
from types import TracebackType
from typing import Any

from slotviz.errors import SlotvizError
from slotviz.history.history import History
from slotviz.history.series import SeriesKey
from slotviz.loads import loading
from slotviz.loops.collector import Collector
from slotviz.loops.fit import FitHooks
from slotviz.loops.journal import in_function, is_tracing
from slotviz.loops.patches import Patches, unconverted
from slotviz.loops.taps import require_scalar
from slotviz.notebook.shell import Outputs
from slotviz.optimizers.tensors import is_a, is_variable, label, to_array
from slotviz.plots.origin import Origin, Training
from slotviz.run_data import RunData
from slotviz.state.text import type_name


class Run(RunData):
    """What `slotviz.watch` returns. As a context manager, it detaches at the end.

    Example:
        >>> with slotviz.watch(model) as run:
        ...     model.fit(x, y)
        >>> run.learning_rate.values
    """

    _outputs: Outputs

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
