"""`slotviz.compare`: several runs in one view."""

import os
import re
from pathlib import Path
from typing import Any

from slotviz.api.dataframes import side_by_side
from slotviz.api.load import load
from slotviz.api.run_data import RunData
from slotviz.api.viewable import REPORT, Shown
from slotviz.core.errors import SlotvizError
from slotviz.core.paths import Namer
from slotviz.core.text import table, type_name
from slotviz.view.comparison_replies import compared_run
from slotviz.view.figures import files
from slotviz.view.numbers import readable
from slotviz.view.providers.comparison import ComparisonProvider
from slotviz.view.providers.provider import ViewProvider

_NAMED_BY_KERAS = re.compile(r"(sequential|functional|model)(_\d+)?")


class Comparison(Shown):
    """What `slotviz.compare` returns. In a notebook it displays as the view."""

    def __init__(self, runs: list[RunData], labels: list[str]) -> None:
        self._runs, self._labels = runs, labels
        self._compared = ComparisonProvider([run._provider() for run in runs], labels)

    def export(self, path: str | os.PathLike[str], *, max_size: int | str = "15MB") -> Path:
        """Writes the view as one `.html` file that opens offline.

        Example:
            >>> slotviz.compare(adam, sgd).export("adam-vs-sgd.html")
        """
        return self._write_report(files.destination(path, (REPORT,)), max_size)

    def to_dataframe(self, kind: str = "series") -> Any:
        """What each run's `to_dataframe` gives, as one pandas table with the column `run`.

        Example:
            >>> slotviz.compare(adam, sgd).to_dataframe("findings")
        """
        histories = [run._judged() for run in self._runs]
        return side_by_side(dict(zip(self._labels, histories, strict=True)), kind)

    def _provider(self) -> ViewProvider:
        for run in self._runs:
            run._current()
        return self._compared

    def _complete(self) -> None:
        for run in self._runs:
            run._complete()

    def _shown(self) -> None:
        for run in self._runs:
            run._shown()

    def __repr__(self) -> str:
        self._provider()
        compared = self._compared.current()
        differences = compared.differences()
        runs = list(map(compared_run, compared.labels, compared.histories))
        courses = {
            "final loss": [run.loss for run in runs],
            "final validation": [run.validation for run in runs],
        }
        rows = [
            ["", *compared.labels],
            ["step", *(f"{each.step:,}" for each in compared.histories)],
            *(
                [name, *(readable(course.last, 4) if course else "–" for course in each)]
                for name, each in courses.items()
                if any(each)
            ),
            *([name, *values] for name, values in differences),
        ]
        same = [] if differences else ["No hyperparameter differs."]
        return "\n".join([table(rows), *same, *compared.history.notices.values()])


def compare(*runs: RunData | str | os.PathLike[str]) -> Comparison:
    """One view over two or more runs, by step: their timelines overlaid, a variable's heatmaps
    side by side on one scale, and the hyperparameters that differ.

    Args:
        runs: What `watch` or `load` returned, or the paths of recordings. The view keeps up with
            any that are still training. One that is given as a path is named after its file.

    Example:
        >>> slotviz.compare(run, "baseline.slotviz")
    """
    for run in runs:
        if not isinstance(run, (RunData, str, os.PathLike)):
            raise SlotvizError(
                f"compare takes runs or recordings' paths, each as an argument of its own, not a "
                f"{type_name(run)}. For models, snapshots and checkpoints, use slotviz.diff."
            )
    if len(runs) < 2:
        raise SlotvizError("compare needs at least two runs, as in slotviz.compare(a, b).")
    loaded = [run if isinstance(run, RunData) else load(run, follow=True) for run in runs]
    return Comparison(loaded, _labels(loaded, [not isinstance(run, RunData) for run in runs]))


def _labels(runs: list[RunData], is_path: list[bool]) -> list[str]:
    """A run's file names it, unless it was given as a run and has a name of its own. Files of one
    name are told apart by their folders, and what is still alike by a number."""
    names, namer = [run.name for run in runs], Namer()
    paths = {run._recording for run in runs if run._recording}

    def label(run: RunData, was_path: bool) -> str:
        has_own = names.count(run.name) == 1 and not _NAMED_BY_KERAS.fullmatch(run.name)
        if not (path := run._recording) or (has_own and not was_path):
            return run.name
        is_shared = any(other.stem == path.stem for other in paths - {path})
        return f"{path.parent.name}/{path.stem}" if is_shared else path.stem

    return [namer.unique(name) for name in map(label, runs, is_path)]
