"""The `dead-units` finding: units or filters that have stopped getting any gradient."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slotviz.analysis import advice
from slotviz.analysis.first_weights import FirstWeights
from slotviz.analysis.rules.rule import Rule
from slotviz.core.catalog import WEIGHT, Key
from slotviz.core.layout import Array, Tensor
from slotviz.core.text import counted, listing, plain
from slotviz.numerics.reading import Need, Reading, Vitals
from slotviz.numerics.roster import Roster, has_units_first, witness
from slotviz.numerics.scans import reduce_units
from slotviz.numerics.summary import MIN

KIND = "dead-units"
# Healthy ReLU layers lose some units.
_NOTED, _WARNED, _UPDATES = 0.25, 0.5, 16
_UNDERFLOW, _DECADES_TO_UNDERFLOW = 1e-36, 24
_LEAKY = ("leaky_relu", "gelu", "silu", "swish", "elu", "selu", "mish")


class _Trace(NamedTuple):
    """The record of all units of a roster: what each column read, and between which readings its
    last gradient came. A value is NaN where there is no record."""

    roster: Roster
    position: int
    values: Array
    active_at: Array
    quiet_since: Array

    def carried_to(self, roster: Roster) -> "_Trace":
        if roster is self.roster:
            return self
        old, new = self.roster.units, roster.units
        starts = dict(zip(zip(old.witnesses, old.widths, strict=True), old.starts, strict=True))
        sources = np.full(len(new.layers), -1)
        for key, start, width in zip(new.witnesses, new.starts, new.widths, strict=True):
            if (key, width) in starts:
                sources[start : start + width] = starts[key, width] + np.arange(width)
        columns = zip(self[2:], (np.nan, 0, 0), strict=True)
        return _Trace(roster, self.position, *(np.append(*each)[sources] for each in columns))


class _Layer(NamedTuple):
    """A layer with many dead units, and its part of the trace."""

    path: str
    quantity: str
    share: float
    dead: Array
    active_at: Array
    quiet_since: Array

    def onset(self) -> tuple[int, int, int]:
        """Since when most of them are dead, which a few that die later do not move. Also when
        those were last live, and how many were dead by then."""
        quiet_since = self.quiet_since[self.dead]
        since = int(np.sort(quiet_since)[len(quiet_since) // 2])
        active_at = int(self.active_at[self.dead][quiet_since == since].min())
        return since, active_at, int((quiet_since <= since).sum())


class DeadUnits(Rule):
    """Finds units that get no gradient: their running mean then decays by exactly its beta, and a
    bare weight stays as it is."""

    def prepare(self) -> None:
        self._trace: _Trace | None = None
        self._layers: dict[str, _Layer] = {}

    def state_was_set(self) -> None:
        self._trace = None

    def needs(self, reading: Reading) -> Iterator[Need]:
        """A live reading brings its own columns."""
        if not self.is_live:
            keys = (
                (each.path, name)
                for each in reading.each_at(reading.roster.units.indices)
                for name in ((each.formula.square, each.formula.mean) if each.formula else ())
            )
            rows = np.array([reading.catalog.rows[key] for key in keys if key[1]], np.intp)

            def peaks(key: Key, tensor: Tensor) -> Array | None:
                layout = reading.catalog.quantities[key].layout
                return reduce_units(tensor, True, has_units_first(layout))

            yield Need(KIND, lambda _: rows, peaks)

    def judge(self, reading: Reading) -> None:
        if self.is_live:
            found = self._follow(reading)
        else:
            wide = reading.each_at(reading.roster.units.indices)
            found = [layer for each in wide if (layer := _in_one_state(reading, each))]
        self._layers = {each.path: each for each in found}
        layers = sorted((each for each in found if each.share >= _NOTED), key=lambda e: -e.share)
        # At a loss of exactly zero, as a hinge can reach, nothing is owed a gradient.
        losses = self.history.losses(reading.position - _UPDATES)["value"] if layers else np.ones(0)
        if not layers or (len(losses) and not losses.any()):
            self.board.withdraw(KIND)
            return
        worst, earlier = layers[0], self.board.get(KIND)
        since, active_at, early = worst.onset()
        units, is_exact = np.flatnonzero(worst.dead), active_at >= since - 1
        when = self.since(since)
        if when and early < len(units):
            when = f" lately, and {early:,} of them none{when}"
        if not is_exact:
            when += f". The gradient stopped at some point after step {self.step(active_at)}"
        others = counted(len(layers) - 1, "more layer") if len(layers) > 1 else ""
        message = (
            f"{len(units):,} of {len(worst.dead):,} units of {worst.path} "
            f"({listing(units.tolist(), 5)}) have had no gradient{when}"
            f"{others and f'. Units in {others} have had none either'}."
        )
        is_grave = worst.share >= _WARNED or (earlier and earlier.severity != "info")
        self.board.post(
            KIND,
            "warning" if is_grave else "info",
            since,
            [each.path for each in layers],
            message,
            self._advice(reading, worst),
            quantity=worst.quantity,
            units=units,
            is_exact=is_exact,
        )

    def _advice(self, reading: Reading, worst: _Layer) -> str:
        history, variable = self.history, reading.catalog.by_path[worst.path]
        layer = advice.layer_of(history, variable)
        activation = advice.activation_after(history, layer) if layer else ""
        first = FirstWeights.of(history).stats if self.is_live else ()
        biases = (row for v, row in first if (v.layers, v.name) == (variable.layers, "bias"))
        if (bias := next(biases, None)) is not None and bias[MIN] <= -1:
            return f'Their biases began as low as {plain(bias[MIN])}. Use bias_initializer="zeros".'
        lower = advice.other_rate(history, advice.peak_rate(history), is_too_high=True)
        if activation in _LEAKY or activation in ("sigmoid", "tanh"):
            return f"Their inputs are so far from zero that {activation} is flat there. {lower}"
        return f"{lower} Or use an activation that leaks, such as leaky_relu."

    def _follow(self, reading: Reading) -> list[_Layer]:
        """The layers with many dead units. One that cannot be judged now keeps its last verdict."""
        units, measured = reading.roster.units, reading.measured
        if not len(units.indices):
            return []
        trace = self._trace = self._advance(reading)
        dead = trace.quiet_since <= reading.position - _UPDATES
        counts = np.add.reduceat(dead, units.starts, dtype=np.intp)
        is_noted = counts >= _NOTED * units.widths
        if not (self._layers or np.count_nonzero(is_noted)):
            return []
        # Steps this small are lost to rounding in live units too.
        is_moving = (measured.update > 1e-6 * measured.size)[units.indices]
        is_judged = is_moving | reading.roster.kept(_have_slots)
        # A layer that has never been reached is another finding.
        was_reached = np.logical_or.reduceat(trace.active_at < trace.quiet_since, units.starts)
        is_judged &= (counts < units.widths) | was_reached
        found = []
        for layer in (is_noted >= is_judged).nonzero()[0].tolist():
            (path, quantity), start = units.witnesses[layer], units.starts[layer]
            own, share = (
                slice(start, start + units.widths[layer]),
                counts[layer] / units.widths[layer],
            )
            if is_judged[layer]:
                parts = dead[own], trace.active_at[own], trace.quiet_since[own]
                found.append(_Layer(path, quantity, share, *parts))
            elif path in self._layers:
                found.append(self._layers[path])
        return found

    def _advance(self, reading: Reading) -> _Trace:
        roster, values, now = reading.roster, reading.columns, reading.position
        units, start = roster.units, now - reading.updates
        assert values is not None
        if self._trace is None:
            nothing = np.zeros(len(values), np.int64)
            trace = _Trace(roster, now, np.full(len(values), np.nan), nothing, nothing)
        else:
            trace = self._trace.carried_to(roster)
        is_new, gap = np.isnan(trace.values), now - trace.position
        if gap:
            betas = [witness(kind.formula)[1] for kind in reading.kinds]
            kinds = roster.kept(_kinds_of_columns)
            expected = trace.values * np.array([beta**gap for beta in betas])[kinds]
            slack = (2e-5 * expected + _UNDERFLOW) * roster.kept(_columns_have_slots)
            quiet = np.abs(values - expected) <= slack
            since = np.where(quiet, trace.quiet_since, now)
            # A gradient from longer ago would have left no trace either.
            spans = [
                round(_DECADES_TO_UNDERFLOW / -math.log10(b)) if 0 < b < 1 else gap for b in betas
            ]
            if gap > min(spans):
                earliest = np.array([now - span if gap > span else 0 for span in spans])
                since = np.maximum(since, earliest[kinds])
            trace = _Trace(
                roster, now, values, np.where(quiet, trace.active_at, trace.position), since
            )
        if not np.count_nonzero(is_new):
            return trace
        untouched = (values == 0) & (reading.measured.was_fresh[units.indices] > 0)[units.layers]
        fresh = values, np.array(start), np.where(untouched, start, now)
        columns = zip(fresh, trace[2:], strict=True)
        return _Trace(roster, now, *(np.where(is_new, *each) for each in columns))


def _have_slots(roster: Roster) -> Array:
    """For each layer, whether a slot shows its gradient, and not the bare weight."""
    return np.array([name != WEIGHT for _, name in roster.units.witnesses], bool)


def _columns_have_slots(roster: Roster) -> Array:
    return roster.kept(_have_slots)[roster.units.layers].astype(np.float64)


def _kinds_of_columns(roster: Roster) -> Array:
    return roster.kinds[roster.units.indices][roster.units.layers]


def _columns(reading: Reading, vitals: Vitals, quantity: str) -> Array | None:
    return reading.answers[(vitals.path, quantity), KIND]


def _in_one_state(reading: Reading, vitals: Vitals) -> _Layer | None:
    """A first moment fades far sooner than a second."""
    formula = vitals.formula
    if not (formula and formula.square and not formula.initial and reading.step >= _UPDATES):
        return None
    square = _columns(reading, vitals, formula.square)
    if square is None or not square.any():
        return None
    dead = square == 0
    if formula.family in ("adam", "nadam", "lamb"):
        mean = _columns(reading, vitals, formula.mean)
        dead |= mean is not None and mean < 1e-4 * np.sqrt(square)
    if dead.all():  # So it is, too, in a model that has converged.
        return None
    now = np.full(len(dead), reading.position)
    return _Layer(vitals.path, formula.square, float(dead.mean()), dead, now, now)
