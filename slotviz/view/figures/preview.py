"""A small PNG of a run, for viewers that run no JavaScript. Drawing it needs no browser."""

import io

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from slotviz.history.state import HistoryState
from slotviz.numerics.summary import MAX, MIN
from slotviz.view import data, messages
from slotviz.view.figures.style import Scale
from slotviz.view.numbers import readable
from slotviz.view.theme import LIGHT, ROW_TITLES, THEME

_WIDTH, _MARGIN, _PANEL, _PLOT, _GAP = 720, 16, 140, 64, 16

_PLAIN = str.maketrans({"→": "to", "−": "-"})  # The built-in font lacks these.


def preview(history: HistoryState) -> bytes:
    frame = history.frames.all[-1] if history.frames.all else None
    variables = frame.catalog.variables if frame else ()
    variable = next(
        (v for v in variables if len(v.quantities) > 1), variables[0] if variables else None
    )
    panels = data.inspect_frame(frame, variable.path).panels[:4] if frame and variable else []
    timeline = data.timeline(history, points=2 * _WIDTH)
    lines = [line for line in timeline.lines if line.row in ("learning_rate", "loss")][:3]

    top = 64 + (_PANEL + 48 if panels else 0)
    image = Image.new("RGB", (_WIDTH, top + len(lines) * (_PLOT + 40) + 4), LIGHT["paper"])
    canvas = _Canvas(image)
    heading = [history.name, history.catalog.title, f"step {history.step:,}" * history.has_step]
    canvas.text(_MARGIN, 10, " · ".join(filter(None, heading)), size=16)
    if history.verdict:
        canvas.text(_MARGIN, 36, history.verdict)
    elif frame and variable:
        at = f"{variable.path} at step {history.step_at(frame.position):,}"
        canvas.text(_MARGIN, 36, f"{at}. {variable.note}" if variable.note else at)
    else:
        canvas.text(_MARGIN, 36, history.catalog.note)
    width = (_WIDTH - 2 * _MARGIN + _GAP) // max(3, len(panels)) - _GAP
    for index, panel in enumerate(panels):
        canvas.panel(panel, _MARGIN + index * (width + _GAP), 58, width)
    for index, line in enumerate(lines):
        canvas.line(line, timeline, top + index * (_PLOT + 40))
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()


class _Canvas:
    """A picture that text, heatmaps and lines are drawn on."""

    def __init__(self, image: Image.Image) -> None:
        self._image, self._draw = image, ImageDraw.Draw(image)

    def text(self, x: int, y: int, text: str, size: int = 12, colour: str = "text") -> None:
        self._draw.text(
            (x, y),
            " ".join(text.translate(_PLAIN).split()),
            LIGHT[colour],
            ImageFont.load_default(size),
        )

    def panel(self, panel: data.Panel, x: int, y: int, width: int) -> None:
        self.text(x, y, panel.quantity.name + (" (extremes)" if panel.tile.pooled else ""))
        values, stats = panel.tile.extremes(), panel.summary.stats
        if values.size:
            colours = Scale.of(values, panel.signed).rgb(values.astype(float))
            if panel.tile.flags is not None:
                colours[panel.tile.flags != 0] = ImageColor.getrgb(THEME["marks"][0]["color"])
            cells = Image.fromarray(colours).resize((width, _PANEL), Image.Resampling.NEAREST)
            self._image.paste(cells, (x, y + 18))
        scale = "" if panel.signed else ", log scale"
        self.text(
            x,
            y + _PANEL + 22,
            f"{readable(stats[MIN], 2)} to {readable(stats[MAX], 2)}{scale}",
            11,
            "muted",
        )

    def line(self, line: messages.Line, timeline: messages.Timeline, y: int) -> None:
        finite = np.isfinite(line.values)
        low, high = (
            (line.values[finite].min(), line.values[finite].max()) if finite.any() else (0, 0)
        )
        name = ROW_TITLES.get(line.name, line.name)
        self.text(
            _MARGIN, y, f"{name} ({', '.join(line.sources)}): {readable(low)} to {readable(high)}"
        )
        top, bottom, right = y + 20, y + 20 + _PLOT, _WIDTH - _MARGIN
        self._draw.rectangle((_MARGIN, top - 2, right, bottom + 2), outline=LIGHT["grid"])
        xs = np.interp(line.positions, (timeline.start, timeline.end), (_MARGIN, right))
        ys = np.interp(line.values, (low, high), (bottom, top))
        corners = zip(np.repeat(xs[finite], 2)[1:], np.repeat(ys[finite], 2), strict=False)
        self._draw.line(list(corners), LIGHT["lines"][0], 2 if line.changes else 1)
        for x in xs[~finite]:
            self._draw.line((x, top, x, bottom), THEME["marks"][0]["color"])
