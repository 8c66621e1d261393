"""A run in a few lines."""

import html
import textwrap
from collections.abc import Iterator

import numpy as np

from slotviz.analysis import remarks
from slotviz.analysis.findings import findings_of
from slotviz.analysis.level import window
from slotviz.analysis.outcome import FAIR
from slotviz.core.findings import Finding
from slotviz.core.series import (
    CLIPPED,
    GRAD_NORM,
    LEARNING_RATE,
    LOSS,
    VALIDATION_LOSS,
)
from slotviz.core.text import counted, plain
from slotviz.history.series import SeriesBuffer
from slotviz.history.state import HistoryState

_MOST_FINDINGS, _MOST_METRICS = 6, 6


class Summary:
    """What `run.summary()` gives. It prints as text, and displays as a table in a notebook."""

    def __init__(self, history: HistoryState, status: str, replay: str) -> None:
        facts = history.catalog.title, f"step {history.step:,}", status
        self._title = f"{history.name}: {', '.join(filter(None, facts))}"
        sections = {
            "Outcome": list(_outcome(history)),
            "Findings": list(_findings(findings_of(history))),
            "Rate": list(_rates(history)),
            "Gradients": list(_gradients(history)),
            "Data": [history.remarks.get(each, "") for each in (remarks.DATA, remarks.OUTPUTS)],
            "Not checked": list(_unchecked(history)),
            "Notices": list(history.notices.values()),
            "Replay": [replay],
        }
        kept = ((name, list(filter(None, lines))) for name, lines in sections.items())
        self._sections = {name: lines for name, lines in kept if lines}

    def __repr__(self) -> str:
        lines = [self._title]
        for name, texts in self._sections.items():
            lines += [name, *(textwrap.indent(each, "  ") for each in texts)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {cell}>{name}</th><td {cell}>{'<br>'.join(map(html.escape, texts))}</td></tr>"
            for name, texts in self._sections.items()
        )
        # Or else JupyterLab would typeset a name with dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self._title)}</b></p>'
            f'<table style="table-layout: auto">{"".join(rows)}</table></div>'
        )


def _outcome(history: HistoryState) -> Iterator[str]:
    named = history.named_series()
    if len(losses := history.losses(0)["value"]):
        count = window(losses)
        how = f", the mean of its last {count} values" * (count > 1)
        yield (
            f"The loss went from {plain(losses[0], 4)} to {plain(losses[-count:].mean(), 4)}{how}."
        )
    elif history.is_untrained and len(history.segments) == 1:
        yield "There has been no update yet."
    if len(points := history.points_called(VALIDATION_LOSS, 0)):
        best = points[np.argmin(np.nan_to_num(points["value"], nan=np.inf))]
        yield (
            f"The validation loss is {plain(points['value'][-1], 4)}. Its best was "
            f"{plain(best['value'], 4)}, at step {history.step_at(best['position']):,}."
        )
    metrics = [
        f"{name} {plain(buffer.points['value'][-1], 4)}"
        for (name, _), buffer in named.items()
        if buffer.source == "epoch" and name != VALIDATION_LOSS
    ]
    if metrics:
        yield f"At the last epoch's end: {', '.join(metrics[:_MOST_METRICS])}."


def _findings(findings: list[Finding]) -> Iterator[str]:
    roots = [each for each in findings if not each.cause and each.kind != "no-slots"]
    if not any(each.severity != "info" for each in findings):
        yield "No warning from the checks that could run."
    for root in roots[:_MOST_FINDINGS]:
        kinds = dict.fromkeys(each.kind for each in findings if each.cause == root)
        yield f"{root!r}{' Following from it: ' + ', '.join(kinds) + '.' if kinds else ''}"
    if len(roots) > _MOST_FINDINGS:
        yield f"run.findings has {len(roots) - _MOST_FINDINGS:,} more."


def _lines(history: HistoryState, row: str) -> Iterator[tuple[str, SeriesBuffer]]:
    """Each optimizer's series, with words that tell it from the others."""
    for (name, path), buffer in history.named_series().items():
        if path is None and name.split("/")[0] == row:
            line = name.partition("/")[2]
            yield f" of {'group ' * line.isdigit()}{line}" * bool(line), buffer


def _rates(history: HistoryState) -> Iterator[str]:
    for whose, rates in _lines(history, LEARNING_RATE):
        values, name = rates.points["value"], f"The learning rate{whose} ({rates.source})"
        if np.ptp(values) == 0:
            yield f"{name} was {plain(values[0])} throughout."
        else:
            peak = f", and peaked at {plain(values.max())}" * bool(
                values.max() > max(values[[0, -1]])
            )
            yield f"{name} went from {plain(values[0])} to {plain(values[-1])}{peak}."


def _gradients(history: HistoryState) -> Iterator[str]:
    for whose, norms in _lines(history, GRAD_NORM):
        is_finite, is_sampled = np.isfinite(norms.points["value"]), norms.source == "sampled"
        if len(finite := norms.points[is_finite]):
            top = finite[finite["value"].argmax()]
            typical = f"typically {plain(np.median(finite['value']))}, and " * (not norms.pooled)
            opening = "Of the updates at which it was measured, the" if is_sampled else "The"
            yield (
                f"{opening} gradient norm{whose} was {typical}at most {plain(top['value'])}, at "
                f"update {history.step_at(top['position']):,}."
            )
        for first in norms.points["position"][~is_finite][:1]:
            yield (
                f"The gradient norm{whose} was first {'seen ' * is_sampled}not finite at update "
                f"{history.step_at(first):,}."
            )
    if any(_lines(history, GRAD_NORM)):
        yield history.remarks.get(remarks.GRADIENTS, "")
    for whose, bites in _lines(history, CLIPPED):
        if not bites.pooled:  # Pooling keeps each 0 and each 1, but not their numbers.
            share = 100 * bites.points["value"].mean()
            yield f"Clipping changed {share:.0f} % of the updates{whose}."


def _unchecked(history: HistoryState) -> Iterator[str]:
    updates = history.position - history.segments[-1].start
    names = {name.split("/")[0] for name, _ in history.named_series()}
    if not names:
        return
    if LOSS not in names:
        yield (
            "Spikes and divergence of the loss, since slotviz does not see the loss. Log it with "
            "run.log(loss=...)."
        )
    if updates < FAIR:
        yield f"Slow learning, since {counted(updates, 'update')} may be too few to tell."
    if on_a_branch := history.remarks.get(remarks.BRANCH):
        yield on_a_branch
    if len(history.points_called(VALIDATION_LOSS, 0)) < 3 and not on_a_branch:
        yield "Overfitting, which needs a validation loss from three epochs."
    if GRAD_NORM not in names and not on_a_branch:
        yield (
            "Gradient norms and clipping. They need gradients=True, and a step on TensorFlow or "
            "PyTorch that was first run after slotviz attached."
        )
    if not history.remarks:
        yield (
            "The scale of the inputs, and whether outputs, labels and loss fit each other. That "
            "needs Keras layers on TensorFlow or PyTorch, outside a session, in a step that was "
            "first run after slotviz attached."
        )
    yield history.remarks.get(remarks.SKIPPED, "")
    if history.muted:
        yield f"These kinds are muted: {', '.join(history.muted)}."
