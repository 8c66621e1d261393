"""The IPython shell, if there is one: showing a run, and what happens when a cell ends."""

import sys
import weakref
from typing import TYPE_CHECKING, Any

from slotviz.loops.collector import Collector
from slotviz.loops.fit import FitHooks

if TYPE_CHECKING:
    from slotviz.notebook.link import Link

_open: list["Outputs"] = []


def current_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


class Outputs:
    """A run's presence in the notebook. It lasts while the run is attached or still referred to."""

    def __init__(self, collector: Collector, fit_hooks: FitHooks | None, owner: object) -> None:
        self._fit_hooks = fit_hooks
        self._collector = collector
        self._owner = weakref.ref(owner)
        self._link: Link | None = None
        self.expects_echo = False
        if shell := current_shell():
            if not _open:
                shell.events.register("post_run_cell", _cell_ended)
            _open.append(self)

    def show(self) -> bool:
        kernel = getattr(current_shell(), "kernel", None)
        if kernel is None:
            return False
        from slotviz.notebook.link import Link  # Importing ipywidgets takes a while.

        self._link = self._link or Link(self._collector, kernel)
        self._link.show()
        return True

    def claim_echo(self) -> bool:
        expected, self.expects_echo = self.expects_echo, False
        return expected

    def publish(self) -> None:
        if self._link:
            with self._collector.working():
                self._link.publish()

    def cell_ended(self) -> None:
        self.expects_echo = False
        collector = self._collector
        if self._fit_hooks:
            self._fit_hooks.end_abandoned_fit()
        if not collector.in_fit:  # A `fit` on another thread goes on.
            collector.rest()
            collector.refresh()
        self.publish()
        if self._owner() is None:
            _open.remove(self)
            if self._link:
                with collector.working():
                    self._link.close()


def _cell_ended(_result: object = None) -> None:
    for outputs in _open[:]:
        outputs.cell_ended()
    if not _open:
        current_shell().events.unregister("post_run_cell", _cell_ended)
