"""The plot of a range test."""

import base64
import io
from typing import TYPE_CHECKING

import numpy as np

from slotviz.core.layout import Array
from slotviz.view.numbers import readable

if TYPE_CHECKING:
    import plotly.graph_objects as go

_FAINT, _LINE, _MARK, _TEXT = "#a9c4e0", "#0072b2", "#d55e00", "#5f6670"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 300, 64, 624, 28, 256


def loss_range(losses: Array) -> tuple[float, float]:
    """The blow-up at the end would flatten all that matters."""
    finite = losses[np.isfinite(losses)]
    if not len(finite):
        return 0.0, 1.0
    low, start = float(finite.min()), float(finite[:10].max())
    spread = start - low or abs(low) or 1.0
    return low - spread / 20, start + spread / 2


def figure(rates: Array, losses: Array, smooth: Array, suggested: float | None) -> "go.Figure":
    import plotly.graph_objects as go

    lines = {"each update": (losses, _FAINT), "smoothed": (smooth, _LINE)}
    drawn = go.Figure(
        [go.Scatter(x=rates, y=y, name=name, line={"color": c}) for name, (y, c) in lines.items()],
        {
            "template": "plotly_white",
            "xaxis": {"type": "log", "title": "learning rate", "exponentformat": "e"},
            "yaxis": {"title": "loss", "range": loss_range(losses)},
        },
    )
    if suggested:
        drawn.add_vline(suggested, line={"color": _MARK, "dash": "dash"})
        drawn.update_layout(title=f"suggested: {suggested:g}")
    return drawn


def picture(rates: Array, losses: Array, smooth: Array, suggested: float | None) -> str:
    """The same as a PNG in base64, which needs no plotly in the page. It is drawn twice as large,
    for a sharp screen."""
    from PIL import Image, ImageDraw, ImageFont

    (low, high), decades = loss_range(losses), np.log10(rates)
    first, last = float(decades[0]), max(float(decades[-1]), float(decades[0]) + 1)
    image = Image.new("RGB", (2 * _WIDTH, 2 * _HEIGHT), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(24)

    def across(decade: float) -> float:
        return 2 * (_LEFT + (_RIGHT - _LEFT) * (decade - first) / (last - first))

    def down(loss: float) -> float:
        share = np.clip(np.nan_to_num((loss - low) / (high - low), nan=1), 0, 1)
        return 2 * (_BOTTOM - (_BOTTOM - _TOP) * float(share))

    for decade in range(int(np.ceil(first - 1e-6)), int(last) + 1):
        if decade <= last:
            pen.line([(across(decade), 2 * _TOP), (across(decade), 2 * _BOTTOM)], "#e6e6e6", 2)
            pen.text((across(decade), 2 * _BOTTOM + 8), f"1e{decade}", _TEXT, font, "ma")
    for loss in np.linspace(low, high, 5):
        pen.line([(2 * _LEFT, down(loss)), (2 * _RIGHT, down(loss))], "#e6e6e6", 2)
        pen.text((2 * _LEFT - 10, down(loss)), readable(loss), _TEXT, font, "rm")
    for values, colour, width in ((losses, _FAINT, 2), (smooth, _LINE, 4)):
        pen.line(
            [(across(x), down(y)) for x, y in zip(decades, values, strict=True)], colour, width
        )
    if suggested:
        x = across(float(np.log10(suggested)))
        pen.line([(x, 2 * _TOP), (x, 2 * _BOTTOM)], _MARK, 3)
        pen.text((x, 2 * _TOP - 8), f"suggested: {suggested:g}", _MARK, font, "md")
    pen.text((_LEFT + _RIGHT, 2 * _HEIGHT - 8), "learning rate", _TEXT, font, "md")
    pen.text((2 * _LEFT - 10, 2 * _TOP - 20), "loss", _TEXT, font, "rd")
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return base64.b64encode(encoded.getvalue()).decode("ascii")


SIZE = {"width": _WIDTH, "height": _HEIGHT}
