"""Making events of the rows that the hooks have noted, in bulk."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, groupby
from typing import Any

import numpy as np

from slotviz.core.events import Batches, Column, Event, OptimizerFound, RateEvent, RateFound, Value
from slotviz.core.layout import Array
from slotviz.core.paths import join
from slotviz.core.series import BATCHES, CLIPPED, GRAD_NORM, LOSS, SeriesKey, SeriesSource
from slotviz.sources.torch import rules
from slotviz.sources.torch.optimizers import Member
from slotviz.sources.torch.rows import Found, Item, Noted, Reloaded, Row
from slotviz.sources.torch.tensors import fetched, is_tensor, numbers

# How many variables' norms an update keeps, on average. The whole norm is kept at each.
_NORMS_PER_UPDATE = 32
Series = list[tuple[SeriesKey, SeriesSource, Column]]


@dataclass
class Tally:
    """What one optimizer's earlier rows have left for the later ones."""

    number: int
    updates: int = 0
    passes: int = 0
    accumulates: bool = False
    measured: int = 0
    uncleared: int = 0
    author: str = ""
    trusts_clipping: bool = False


@dataclass
class Scribe:
    """Turns items into events. A drain that is taken again starts from the same scribe."""

    path_of: Callable[[int], str | None]
    keeps_every_norm: bool
    tallies: dict[Member, Tally] = field(default_factory=dict)

    def copy(self, members: Sequence[Member]) -> "Scribe":
        return replace(
            self, tallies={m: replace(t) for m, t in self.tallies.items() if m in members}
        )

    def events(self, items: Sequence[Item]) -> Iterator[Event]:
        for is_break, stretch in groupby(items, lambda each: isinstance(each, (Found, Reloaded))):
            if is_break:
                yield from filter(None, map(self._restart, stretch))
            else:
                yield from self._stretch(list(stretch))

    def _tally(self, member: Member) -> Tally:
        taken = (each.number for each in self.tallies.values())
        return self.tallies.setdefault(member, Tally(max(taken, default=-1) + 1))

    def _restart(self, item: Any) -> OptimizerFound | None:
        tally, name = self._tally(item.member), item.member.name
        if isinstance(item, Found):
            reason = item.reason
        elif item.counter in (None, tally.updates):
            return None
        else:
            how = "loaded" if item.was_loaded else "changed"
            reason = f"{name}'s state was {how}, and its counter went from {tally.updates:,} to "
            reason += f"{item.counter:,}"
        tally.updates, tally.uncleared = item.counter or 0, 0
        counter = max(each.updates for each in self.tallies.values())
        return OptimizerFound(counter if tally.updates else 0, reason) if reason else None

    def _stretch(self, items: list[Any]) -> Iterator[Event]:
        rows = [each for each in items if isinstance(each, Row)]
        noted = iter(numbers([each.value for each in items if isinstance(each, Noted)]))
        between: list[tuple[int, Value | RateEvent]] = []
        done = 0
        for item in items:
            if isinstance(item, Value):
                between.append((done, item))
                continue
            if isinstance(item, Noted):
                source: Any = item.key.origin
                between.append((done, Value(item.key, next(noted), source, item.is_for_next)))
                continue
            if item.author and item.author != (tally := self._tally(item.member)).author:
                tally.author = item.author
                lines = {item.member.rate_key(index).name for index in range(len(item.rates))}
                between += [(done, RateFound(line, item.author, False)) for line in lines]
            done += 1
        if not rows:
            yield from (event for _, event in between)
            return
        applied, scale = (
            _column([e.skipped for e in rows]).values == 0,
            _column([e.scale for e in rows]),
        )
        series: Series = []
        for member in dict.fromkeys(each.member for each in rows):
            own = np.array([each.member is member for each in rows])
            chosen = [each for each in rows if each.member is member]
            factors = np.where(scale.present, scale.values, 1.0)[own]
            with np.errstate(all="ignore"):
                found = self._series_of(member, chosen, applied[own], factors)
            series += [(key, source, _spread(column, own)) for key, source, column in found]
        numbered = np.array([self._tally(each.member).number for each in rows])
        yield Batches(
            applied,
            series=series,
            loss_scale=scale if scale.present.any() else None,
            between=between,
            member=numbered,
        )

    def _series_of(self, member: Member, rows: list[Row], applied: Array, scales: Array) -> Series:
        tally, every = self._tally(member), np.ones(len(rows), bool)
        tally.updates += int(applied.sum())
        for leftover in numbers([each.leftover for each in rows]):
            tally.uncleared = tally.uncleared + 1 if leftover else 0
        series = _rates(member, rows)
        sizes = np.array([len(each.losses) for each in rows])
        if sizes.any():
            losses = numbers([loss for each in rows for loss in each.losses])
            sums = np.bincount(np.repeat(np.arange(len(rows)), sizes), losses, len(rows))
            name = join(
                LOSS, member.line * (tally.number > min(t.number for t in self.tallies.values()))
            )
            series.append((SeriesKey(name), "applied", Column(sizes > 0, sums / scales)))
        passes = np.array([each.passes for each in rows])
        tally.accumulates |= bool((passes > 1).any()) and len(self.tallies) == 1
        if tally.accumulates:
            series.append(
                (SeriesKey(BATCHES), "applied", Column(every, tally.passes + passes.cumsum()))
            )
        tally.passes += int(passes.sum())
        clips = [(index, *each) for index, row in enumerate(rows) for each in row.clips]
        found = np.full(len(rows), np.nan)
        if clips:
            at, limits = np.array([c[0] for c in clips]), np.array([c[2] for c in clips])
            norms = np.array(numbers([each[1] for each in clips]))
            found[at[::-1]] = norms[::-1]  # A later call sees what an earlier one has left.
            is_real = np.isfinite(limits)  # With no limit, it is called only for the norm.
            is_cut = is_real & ~(norms + 1e-6 <= limits)  # As PyTorch decides it.
            calls, cuts = (np.bincount(at, each, len(rows)) for each in (is_real, is_cut))
            bites = Column(calls > 0, 1.0 * (cuts > 0))
            series.append((SeriesKey(join(CLIPPED, member.line)), "applied", bites))
        by_clipping = Column(np.array([bool(each.clips) for each in rows]), found)
        table, owners = _norm_table(rows, applied, scales)
        measured = Column(np.asarray(table.present.any(1)), np.sqrt((table.values**2).sum(1)))
        is_thinned = any(each.is_thinned for each in compress(rows, applied))
        source: SeriesSource = "sampled" if is_thinned else "applied"
        whole = _completed(measured, by_clipping, tally)
        is_whole = whole.present[applied].all() and tally.trusts_clipping
        series.append(
            (SeriesKey(join(GRAD_NORM, member.line)), "applied" if is_whole else source, whole)
        )
        return series + self._own_norms(tally, table, owners, measured, source)

    def _own_norms(
        self, tally: Tally, table: Column, owners: list[int], whole: Column, source: SeriesSource
    ) -> Series:
        kept = whole.present
        stride = 1 if self.keeps_every_norm else math.ceil(len(owners) / _NORMS_PER_UPDATE)
        if stride > 1:  # The largest, or the first that is not finite, is always among those kept.
            kept = kept & ((tally.measured + kept.cumsum() - 1) % stride == 0)
            kept[np.argmax(whole.values)], source = True, "sampled"
        tally.measured += int(whole.present.sum())
        present = table.present & kept[:, None]
        return [
            (SeriesKey(GRAD_NORM, path), source, Column(present[:, at], table.values[:, at]))
            for at, path in enumerate(map(self.path_of, owners))
            if path
        ]


def _norm_table(rows: list[Row], applied: Array, scales: Array) -> tuple[Column, list[int]]:
    """A column for each parameter that has been measured, and the identities of those."""
    parts = [
        (index, owners, vector, scales[index] if row.norms.is_scaled else 1.0)
        for index, row in enumerate(rows)
        if row.norms and applied[index]
        for owners, vector in row.norms.parts
    ]
    lists = {id(each[1]): each[1] for each in parts}  # Most rows share theirs.
    places = {owner: at for at, owner in enumerate(dict.fromkeys(chain(*lists.values())))}
    columns = {key: np.array([places[owner] for owner in some]) for key, some in lists.items()}
    table = Column(np.zeros((len(rows), len(places)), bool), np.zeros((len(rows), len(places))))
    for (index, some, _, scale), values in zip(parts, fetched([p[2] for p in parts]), strict=True):
        at = index, columns[id(some)]
        table.present[at], table.values[at] = True, values.astype(float) / scale
    return table, list(places)


def _completed(measured: Column, by_clipping: Column, tally: Tally) -> Column:
    """The user's clipping finds a norm at every update, for free. It may be another norm, or be of
    other parameters, so it fills the gaps only while it agrees with what is measured."""
    both = measured.present & by_clipping.present & np.isfinite(measured.values)
    if both.any():
        tally.trusts_clipping = np.allclose(
            by_clipping.values[both], measured.values[both], 0.01, 0
        )
    if not tally.trusts_clipping:
        return measured
    values = np.where(measured.present, measured.values, by_clipping.values)
    return Column(measured.present | by_clipping.present, values)


def _rates(member: Member, rows: list[Row]) -> Series:
    """A group has a series of its own from the first update at which its rate is another."""
    groups, series = member.optimizer.param_groups, Series()
    first = _column([each.rates[0] for each in rows])
    for index, group in enumerate(groups[: len(rows[-1].rates)]):
        own = _column([e.rates[index] if index < len(e.rates) else None for e in rows])
        if index and index not in member.own_rates:
            starts = [float(each.get("initial_lr", 0)) for each in (groups[0], group)]
            differs = own.present & ((own.values != first.values) | (starts[0] != starts[1]))
            if not differs.any():
                continue
            own = Column(own.present & (differs.cumsum() > 0), own.values)
            member.own_rates.add(index)
        source: SeriesSource = "applied" if rules.applies_rate(member.rule, group) else "reported"
        series.append((member.rate_key(index), source, own))
    return series


def _column(values: list[Any]) -> Column:
    """None stands for no value."""
    present = np.array([each is not None for each in values])
    filled = [0.0 if each is None else each for each in values]
    is_plain = not any(map(is_tensor, {type(each): each for each in filled}.values()))
    return Column(present, np.array(filled if is_plain else numbers(filled), float))


def _spread(column: Column, own: Array) -> Column:
    """From one optimizer's rows to those of all."""
    if own.all():
        return column
    present, values = np.zeros(len(own), bool), np.zeros(len(own))
    present[own], values[own] = column
    return Column(present, values)
