"""Plotly figures of a run."""

import math
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from slotviz.analysis.findings import findings_of
from slotviz.core.catalog import DERIVED
from slotviz.core.layout import Array, Layout
from slotviz.core.series import LEARNING_RATE, STEP_SIZE
from slotviz.history.state import HistoryState
from slotviz.numerics.sampling import is_sampled
from slotviz.numerics.summary import NONFINITE, ZEROS
from slotviz.view.data import Inspection, Panel
from slotviz.view.figures.style import Scale, evenly, plain, round_ticks, step_ticks
from slotviz.view.messages import Line, Overview, Timeline
from slotviz.view.numbers import readable
from slotviz.view.theme import LIGHT, ROW_TITLES, THEME


def heatmap(history: HistoryState, inspection: Inspection) -> go.Figure:
    panels = inspection.panels
    titles = [plain(panel.quantity.name) + _pooling_note(panel) for panel in panels]
    figure = make_subplots(
        1, len(panels), subplot_titles=titles, horizontal_spacing=0.3 / len(panels)
    )
    extras = []
    for column, panel in enumerate(panels, 1):
        layout, tile = panel.quantity.layout, panel.tile
        rows, columns = (edges - 0.5 for edges in tile.edges())
        values = tile.extremes()
        scale = _scale(history, panels, panel)
        figure.add_trace(
            _cells(values, columns, rows, scale, plain(panel.quantity.name)), 1, column
        )
        figure.update_xaxes(_element_axis(layout, 1, layout.column_name), row=1, col=column)
        figure.update_yaxes(_element_axis(layout, 0, layout.row_name), row=1, col=column)
        left, right = figure.get_subplot(1, column).xaxis.domain
        bar = {"orientation": "h", "x": (left + right) / 2, "len": right - left, "y": -0.36}
        extras += [
            (trace, column)
            for trace in (_colour_bar(scale, bar), *_marks(tile.flags, columns, rows))
        ]
    for trace, column in extras:
        figure.add_trace(trace, 1, column)
    figure.update_yaxes(autorange="reversed")
    figure.update_annotations(font_size=13)
    title = _title(history, inspection.variable, inspection.position)
    return _styled(figure, title, width=max(560, 360 * len(panels)), height=500, margin_b=140)


def _scale(history: HistoryState, panels: list[Panel], panel: Panel) -> Scale:
    """A diff's a and b share one, so that equal colours mean equal values."""
    sides = [p for p in panels if history.kind == "diff" and p.quantity.name in ("a", "b")]
    sharing = sides if any(panel is side for side in sides) else [panel]
    values = np.concatenate([each.tile.extremes().ravel() for each in sharing])
    return Scale.of(values, any(each.signed for each in sharing))


def histogram(history: HistoryState, inspection: Inspection) -> go.Figure:
    panels = inspection.panels
    figure = make_subplots(1, len(panels), horizontal_spacing=0.25 / len(panels))
    for column, panel in enumerate(panels, 1):
        summary, name = panel.summary, plain(panel.quantity.name)
        edges, counts = summary.edges, summary.counts
        trace = go.Scatter(
            x=edges, y=np.append(counts, counts[-1]), name=name, mode="lines", showlegend=False
        )
        trace.update(fill="tozeroy", line={"shape": "hv", "color": LIGHT["lines"][0]})
        figure.add_trace(trace, 1, column)
        left_out = {
            "not finite": summary.stats[NONFINITE],
            "zero": summary.stats[ZEROS] * bool(summary.log_floor),
        }
        notes = [f"{count:,.0f} {what}" for what, count in left_out.items() if count]
        title = f"{name} (besides {', '.join(notes)})" if notes else name
        sampled = is_sampled(panel.quantity.layout)
        kind = "log" if summary.log_floor else "linear"
        figure.update_xaxes(title_text=title, type=kind, row=1, col=column)
        figure.update_yaxes(
            title_text="elements (sampled)" if sampled else "elements", row=1, col=column
        )
    title = _title(history, inspection.variable, inspection.position)
    return _styled(figure, title, width=max(560, 380 * len(panels)), height=380)


def overview(history: HistoryState, data: Overview) -> go.Figure:
    scale = Scale.of(data.values, data.stat in ("min", "mean") or bool((data.values < 0).any()))
    rows, columns = (np.arange(size + 1) - 0.5 for size in data.values.shape)
    figure = go.Figure(
        [_cells(data.values, columns, rows, scale, data.stat), _colour_bar(scale, {})]
    )
    figure.add_traces(_marks(data.nonfinite.astype(np.uint8), columns, rows, "not finite"))
    steps = history.locate(data.column_positions)[0]
    at = round_ticks(0, len(steps) - 1, 8)
    figure.update_xaxes(title_text="step", tickvals=at, ticktext=[f"{steps[i]:,}" for i in at])
    names = [plain(data.paths[start]) for start in data.row_starts]
    figure.update_yaxes(
        title_text="variable",
        tickvals=list(range(len(names))),
        ticktext=names,
        autorange="reversed",
    )
    what = f"{data.stat} of {data.quantity}" + (", pooled by extremes" if data.pooled else "")
    what += ", sampled" if data.sampled else ""
    return _styled(
        figure, _title(history, what, history.position), width=860, height=220 + 16 * len(names)
    )


def timeline(history: HistoryState, data: Timeline) -> go.Figure:
    rows = list(dict.fromkeys(line.row for line in data.lines)) or [LEARNING_RATE]
    figure = make_subplots(len(rows), 1, shared_xaxes=True, vertical_spacing=0.15 / len(rows))
    extras = []
    for number, row in enumerate(rows, 1):
        lines = [line for line in data.lines if line.row == row]
        for index, line in enumerate(lines):
            colour = LIGHT["lines"][index % len(LIGHT["lines"])]
            figure.add_trace(_line(history, line, colour, legend=len(lines) > 1), number, 1)
            extras += [(trace, number) for trace in _line_marks(history, line, colour)]
        sources = ", ".join(dict.fromkeys(source for line in lines for source in line.sources))
        pooled = ", pooled" if any(line.pooled for line in lines) else ""
        how = "rms, sampled, " if row == STEP_SIZE else ""
        title = f"{plain(ROW_TITLES.get(row, row))}<br><sub>{how}{sources}{pooled}</sub>"
        figure.update_yaxes(title_text=title, title_font_size=12, row=number, col=1)
    if rows[0] == LEARNING_RATE:
        extras += [(trace, 1) for trace in _story(data)]
    for trace, number in extras:
        figure.add_trace(trace, number, 1)
    for finding in findings_of(history):
        evidence = finding._evidence
        if (
            evidence
            and finding.severity != "info"
            and not finding.cause
            and evidence.position <= data.end
        ):
            colour = THEME["severities"][finding.severity]
            figure.add_vline(evidence.position, line={"color": colour, "width": 1})
            figure.add_annotation(
                x=evidence.position,
                y=0,
                yref="paper",
                xanchor="left",
                yanchor="bottom",
                text=finding.kind,
                font_color=colour,
                showarrow=False,
            )
    for segment in history.segments[1:]:
        figure.add_vline(
            segment.start - 0.5, line={"color": LIGHT["muted"], "dash": "dash", "width": 1}
        )
    for position, text in history.markers:
        figure.add_vline(position, line={"color": LIGHT["muted"], "dash": "dot", "width": 1})
        figure.add_annotation(
            x=position, y=1, yref="paper", yanchor="bottom", text=plain(text), showarrow=False
        )
    positions, labels = step_ticks(history)
    figure.update_xaxes(tickvals=positions, ticktext=labels)
    epochs = {"tickvals": data.epoch_positions, "ticks": "inside", "ticklen": 4}
    figure.update_xaxes(title_text="step", minor=epochs, row=len(rows), col=1)
    title = _title(history, "timeline", history.position)
    return _styled(figure, title, width=860, height=160 + 170 * len(rows))


def _line(history: HistoryState, line: Line, colour: str, legend: bool) -> go.Scatter:
    steps, segments = history.locate(line.positions)
    breaks = np.flatnonzero(np.diff(segments)) + 1  # Joined, they would draw a path never taken.
    return go.Scatter(
        x=np.insert(line.positions, breaks, line.positions[breaks]),
        y=np.insert(line.values, breaks, np.nan),
        customdata=np.insert(steps, breaks, steps[breaks]),
        name=plain(line.name if line.variable is None else f"{line.name}: {line.variable}"),
        mode="lines" if len(line.values) > 1 else "markers",
        line={"color": colour, "width": 1.5, "shape": "hv" if line.changes else "linear"},
        showlegend=legend,
        hovertemplate="step %{customdata:,}: %{y:.6g}",
    )


def _story(data: Timeline) -> list[go.Scatter]:
    """Changes that had no effect, and the plan. One that would dwarf the run starts hidden."""
    traces = []
    if data.lost:
        text = [plain(f"{c.by} set {c.value:.6g}, with no effect: {c.why}") for c in data.lost]
        marker = {"symbol": "circle-open", "color": THEME["severities"]["warning"], "size": 10}
        x, y = [c.position for c in data.lost], [c.value for c in data.lost]
        traces.append(
            go.Scatter(
                x=x,
                y=y,
                text=text,
                marker=marker,
                name="no effect",
                mode="markers",
                hoverinfo="text",
            )
        )
    if data.plan and (ahead := data.plan.positions >= data.end).any():
        style = {"color": LIGHT["muted"], "dash": "dash", "width": 1}
        x, y = data.plan.positions[ahead].tolist(), data.plan.values[ahead].tolist()
        traces.append(
            go.Scatter(
                x=x,
                y=y,
                line=style,
                name="planned",
                mode="lines",
                visible="legendonly" if x[-1] > 10 * max(1, data.end) and data.lines else True,
            )
        )
    return traces


def _line_marks(history: HistoryState, line: Line, colour: str) -> list[go.Scatter]:
    traces = []
    if (changes := line.changes) and len(changes.positions):
        moves = zip(
            history.locate(changes.positions)[0],
            changes.before,
            changes.after,
            changes.authors,
            strict=True,
        )
        text = [
            f"step {step:,}: {before:.6g} → {after:.6g}" + (f" ({plain(by)})" if by else "")
            for step, before, after, by in moves
        ]
        marker = {"symbol": "diamond", "color": colour, "size": 8}
        traces.append(
            go.Scatter(
                x=changes.positions, y=changes.after, text=text, marker=marker, name="changes"
            )
        )
    finite = np.isfinite(line.values)
    if not finite.all():
        top = np.full((~finite).sum(), np.max(line.values[finite], initial=0))
        marker = {"symbol": "x", "color": THEME["marks"][0]["color"], "size": 8}
        text = [str(value) for value in line.values[~finite]]
        traces.append(
            go.Scatter(
                x=line.positions[~finite], y=top, text=text, marker=marker, name="not finite"
            )
        )
    return [trace.update(mode="markers", hoverinfo="text", showlegend=False) for trace in traces]


def _cells(values: Array, x: Array, y: Array, scale: Scale, name: str) -> go.Heatmap:
    low, high = scale.range
    return go.Heatmap(
        z=values,
        x=x,
        y=y,
        zmin=low,
        zmax=high,
        colorscale=scale.stops(),
        showscale=False,
        name=name,
    )


def _colour_bar(scale: Scale, placement: dict[str, Any]) -> go.Scatter:
    """An empty trace that carries the bar: a heatmap's own bar cannot be logarithmic."""
    bar = {"thickness": 10, "outlinewidth": 0, "tickformat": ".2~g", "nticks": 5, **placement}
    (low, high), stops = scale.range, scale.stops()
    if not scale.signed:
        low, high = math.log10(scale.floor), math.log10(scale.peak)
        ticks = np.linspace(low, high, 3).tolist()
        labels = [readable(10**tick, 2) for tick in ticks]
        zero = low - (high - low) / 4
        ramp = [(0.2 + 0.8 * share, colour) for share, colour in evenly(THEME["sequential"])]
        stops = [(0, LIGHT["zero"]), (0.2, LIGHT["zero"]), *ramp]
        bar |= {"tickvals": [zero, *ticks], "ticktext": ["0", f"≤{labels[0]}", *labels[1:]]}
        low = zero
    marker = {"color": [low], "cmin": low, "cmax": high, "colorscale": stops, "colorbar": bar}
    return go.Scatter(
        x=[None], y=[None], mode="markers", marker=marker, showlegend=False, hoverinfo="skip"
    )


def _marks(flags: Array | None, x: Array, y: Array, label: str = "") -> list[go.Scatter]:
    traces = []
    for mark in THEME["marks"] if flags is not None else ():
        rows, columns = np.nonzero(flags & mark["flag"])
        if len(rows):
            marker = {"symbol": mark["symbol"], "color": mark["color"], "size": 8}
            centres = {"x": (x[columns] + x[columns + 1]) / 2, "y": (y[rows] + y[rows + 1]) / 2}
            traces.append(
                go.Scatter(**centres, mode="markers", marker=marker, name=label or mark["label"])
            )
    return traces


def _element_axis(layout: Layout, side: int, name: str) -> dict[str, Any]:
    block = max(1, layout.block[side])
    blocks = (layout.whole.bottom, layout.whole.right)[side] // block
    ticks = round_ticks(0, blocks - 1, 6) if name else []
    centres = [tick * block + (block - 1) / 2 for tick in ticks]
    return {
        "title_text": name,
        "title_standoff": 6,
        "tickvals": centres,
        "ticktext": ticks,
        "showgrid": False,
    }


def _pooling_note(panel: Panel) -> str:
    height, width = panel.tile.cell
    how = "sampled from" if panel.quantity.sampled else "extremes of"
    notes = [f"{how} {height} × {width} elements"] * panel.tile.pooled
    if panel.quantity.name.startswith(DERIVED):
        notes.insert(0, plain(panel.quantity.meaning.formula))
    return f"<br><sub>{' · '.join(notes)}</sub>" if notes else ""


def _title(history: HistoryState, what: str, position: int) -> str:
    step = f" · step {history.step_at(position):,}" if history.has_step else ""
    return plain(f"{history.name} · {what}{step}")


def _styled(figure: go.Figure, title: str, **layout: Any) -> go.Figure:
    axis = {
        "gridcolor": LIGHT["grid"],
        "zeroline": False,
        "automargin": True,
        "exponentformat": "e",
    }
    figure.update_xaxes(axis).update_yaxes(axis)
    font = {"family": THEME["font"], "color": LIGHT["text"]}
    return figure.update_layout(title_text=title, template="none", font=font, **layout)
