"""The plot of a comparison: an SVG that needs no script, and a line of text for a terminal."""

import html
import math
from collections.abc import Sequence

import numpy as np

from slotviz.core.text import plain
from slotviz.porting.gaps import TOLERANCE, Curves, percent
from slotviz.view.figures.style import round_ticks
from slotviz.view.theme import THEME

_WIDTH, _HEIGHT, _TOP, _BOTTOM = 680, 256, 56, 214
_FLOOR, _CEILING = -7, 0.5  # Decades of the gap's axis. Less than the floor is drawn on it.
_BARS = "▁▂▃▄▅▆▇█"


def _decades(shares: Sequence[float]) -> list[float]:
    return [min(_CEILING, math.log10(max(share, 10.0**_FLOOR))) for share in shares]


def as_text(curves: Curves) -> list[str]:
    lines = [f"Gap by step, from 1e{_FLOOR} of the weights' movement ({_BARS[0]}) to all of it:"]
    for label, shares in curves.shares.items():
        bars = "".join(_BARS[round(min(0, each) - _FLOOR)] for each in _decades(shares))
        lines.append(f"{label:<20} {bars} up to {percent(max(shares))}")
    return lines


def as_svg(curves: Curves) -> str:
    steps = len(curves.paths[0][1])
    gap = _Panel(66, 320, steps, (_FLOOR, _CEILING), "Gap, as a share of the weights' movement")
    gap.grid({each: percent(10.0**each) for each in range(-6, 1, 2)})
    gap.threshold(math.log10(TOLERANCE), "tolerance")
    for index, (label, shares) in enumerate(curves.shares.items()):
        gap.line(index, label, _decades(shares), f"var(--line{2 + index})")

    finite = [0.0, *(each for _, path in curves.paths for each in path if math.isfinite(each))]
    low, high = min(finite), max(finite)
    high += high == low
    moves = _Panel(410, 668, steps, (low, high), curves.paths_title)
    moves.grid({each: f"{plain(each, 2)}" for each in np.linspace(low, high, 4)})
    for index, (name, path) in enumerate(curves.paths):
        moves.line(index, name, path, f"var(--line{index})")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="{THEME["font"]}" font-size="11" fill="var(--text)">'
        f"<style>{_colours('light')} @media (prefers-color-scheme: dark) {{ {_colours('dark')} }}"
        '</style><rect width="100%" height="100%" fill="var(--paper)"/>'
        f"{''.join(gap.parts + moves.parts)}</svg>"
    )


def _colours(theme: str) -> str:
    """A picture's preferred scheme is that of the page around it, which JupyterLab's theme sets."""
    named = {name: THEME[theme][name] for name in ("paper", "text", "muted", "grid")}
    named |= {f"line{index}": colour for index, colour in enumerate(THEME[theme]["lines"])}
    return f"svg {{ {' '.join(f'--{name}: {colour};' for name, colour in named.items())} }}"


class _Panel:
    """One plot of the report's chart, drawn as SVG."""

    def __init__(
        self, left: int, right: int, steps: int, span: tuple[float, float], title: str
    ) -> None:
        self._left, self._right, self._steps, self._span = left, right, steps, span
        self.parts: list[str] = []
        self._text(left - 50, 18, title, 'font-size="12" font-weight="600"')
        for step in round_ticks(0, steps - 1, 6):
            self._text(self._x(step), _BOTTOM + 16, str(step), 'text-anchor="middle"')
        self._text((left + right) / 2, _BOTTOM + 32, "step", 'text-anchor="middle"')

    def grid(self, labels: dict[float, str]) -> None:
        for value, label in labels.items():
            self._across(value, 'stroke="var(--grid)"')
            self._text(self._left - 6, self._y(value) + 4, label, 'text-anchor="end"')

    def threshold(self, value: float, label: str) -> None:
        self._across(value, 'stroke="var(--muted)" stroke-dasharray="2 3"')
        style = 'text-anchor="end" fill="var(--muted)"'
        self._text(self._right, self._y(value) - 4, label, style)

    def line(self, index: int, label: str, values: Sequence[float], colour: str) -> None:
        """The second is dashed, so that both show where they coincide."""
        stroke = f'stroke="{colour}" stroke-width="2"' + ' stroke-dasharray="5 3"' * index
        drawn = ((step, value) for step, value in enumerate(values) if math.isfinite(value))
        self._path([(self._x(step), self._y(value)) for step, value in drawn], stroke)
        x = self._left + index * (self._right - self._left) / 2
        self._path([(x, 36), (x + 18, 36)], stroke)
        self._text(x + 23, 40, label if len(label) < 20 else f"{label[:17]}…")

    def _across(self, value: float, stroke: str) -> None:
        self._path([(self._left, self._y(value)), (self._right, self._y(value))], stroke)

    def _path(self, points: list[tuple[float, float]], stroke: str) -> None:
        corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self.parts.append(f'<polyline points="{corners}" fill="none" {stroke}/>')

    def _text(self, x: float, y: float, text: str, style: str = "") -> None:
        self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(text)}</text>')

    def _x(self, step: int) -> float:
        return float(np.interp(step, (0, self._steps - 1), (self._left, self._right)))

    def _y(self, value: float) -> float:
        return float(np.interp(value, self._span, (_BOTTOM, _TOP)))
