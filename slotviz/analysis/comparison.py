"""Comparing two sets of contents by value, one pair of tensors at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from slotviz.analysis.matching import match, match_slots
from slotviz.errors import SlotvizError
from slotviz.optimizers.models import OPTIMIZER_LAYER
from slotviz.state.catalog import WEIGHT
from slotviz.state.contents import Contents, Entry, Stored, with_progress
from slotviz.state.layout import Array
from slotviz.state.paths import matches
from slotviz.state.text import listing

Status = Literal["same", "different", "missing", "extra", "shape", "pending", "not-stored"]
FINE = ("same", "pending", "not-stored")
STEP, RATE = "step", "learning_rate"
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Row:
    """`variable` is a's path and `matched` is b's. `max_abs` is None unless both were compared."""

    variable: str
    quantity: str
    status: Status
    max_abs: float | None
    matched: str | None


@dataclass(eq=False)
class Pair:
    """A row in the making, with what the findings and the view need."""

    role: Literal["weight", "slot", "state"]
    variable: str
    quantity: str
    a: Stored | None
    b: Stored | None
    matched: str | None = None
    entry: Entry | None = None
    status: Status = "same"
    max_abs: float | None = None
    # A digest of each side's values, or None if they are all alike, as a fresh slot's are.
    digests: list[bytes | None] = field(default_factory=lambda: [None, None])

    def row(self) -> Row:
        return Row(self.variable, self.quantity, self.status, self.max_abs, self.matched)


def compare(
    a: Contents,
    b: Contents,
    layers: Sequence[str],
    mapping: Mapping[str, str],
    rtol: float,
    atol: float,
) -> list[Pair]:
    paths = [entry.path for entry in (*a.entries, *b.entries)]
    for pattern in layers:
        if not any(matches(path, [pattern]) for path in paths):
            raise SlotvizError(
                f"layers={pattern!r} matches no variable. The paths are "
                f"{listing(dict.fromkeys(paths))}."
            )

    def wanted(*entries: Entry | None) -> bool:
        return not layers or any(entry and matches(entry.path, layers) for entry in entries)

    with a.reading(), b.reading():
        matched = match(a, b, mapping)
        matched |= _match_by_value(a, b, matched)
        taken = set(matched.values())
        couples: list[tuple[Entry | None, Entry | None]] = [(e, matched.get(e)) for e in a.entries]
        couples += [(None, entry) for entry in b.entries if entry not in taken]
        pairs = [pair for couple in couples for pair in _pairs_of(*couple)]
        pairs += _adopt_unowned(pairs, a, b)
        kept = {id(entry) for couple in couples if wanted(*couple) for entry in couple}
        pairs = [pair for pair in pairs if (id(pair.entry) in kept if pair.entry else not layers)]
        for pair in with_progress(pairs, lambda p: (p.a or p.b).size, "Comparing"):  # type: ignore[union-attr]
            _judge(pair, a, b, rtol, atol)
        # A part of a model says nothing about the counter, unless its slots came along.
        if not layers or any(
            p.role == "slot" and p.status == "same" and p.digests[0] for p in pairs
        ):
            for pair in _state_pairs(a, b):
                _judge(pair, a, b, rtol, atol)
                pairs.append(pair)
    return pairs


def _digest(values: Array) -> bytes | None:
    flat = np.ascontiguousarray(values).reshape(-1)
    raw = flat.view(np.uint8).reshape(flat.size, flat.itemsize)
    alike = all(
        (raw[start : start + _BLOCK] == raw[0]).all() for start in range(0, flat.size, _BLOCK)
    )
    if alike and (flat.size != 1 or not raw.any()):
        return None
    return hashlib.sha1(raw.data, usedforsecurity=False).digest()


def _match_by_value(a: Contents, b: Contents, matched: Mapping[Entry, Entry]) -> dict[Entry, Entry]:
    """Keras loads by position, so a renamed layer may well have arrived."""
    taken = set(matched.values())
    sides: list[dict[tuple[str, ...], list[Entry]]] = [defaultdict(list), defaultdict(list)]
    for side, entries in zip(
        sides,
        ([e for e in a.entries if e not in matched], [e for e in b.entries if e not in taken]),
        strict=True,
    ):
        for entry in entries:
            side[entry.layers].append(entry)
    shapes = [{tuple(e.weight.shape for e in layer) for layer in side.values()} for side in sides]

    def by_values(side: Mapping[tuple[str, ...], list[Entry]]) -> dict[object, list[Entry]]:
        found = (
            layer
            for layer in side.values()
            if tuple(e.weight.shape for e in layer) in shapes[0] & shapes[1]
        )
        keyed = {tuple(_digest(entry.weight.load()) for entry in layer): layer for layer in found}
        return {key: layer for key, layer in keyed.items() if any(key)}

    ours, theirs = map(by_values, sides)
    return {
        e: f
        for key in ours.keys() & theirs.keys()
        for e, f in zip(ours[key], theirs[key], strict=True)
    }


def _pairs_of(a: Entry | None, b: Entry | None) -> list[Pair]:
    entry = a or b
    assert entry is not None
    ours, theirs, other = a.slots if a else {}, b.slots if b else {}, b.path if b else None
    names = match_slots(ours, theirs)
    pairs = [
        Pair(
            "weight",
            entry.path,
            WEIGHT,
            a.weight if a else None,
            b.weight if b else None,
            other,
            entry,
        )
    ]
    for name, slot in ours.items():
        pairs.append(
            Pair("slot", entry.path, name, slot, theirs.get(names.get(name, "")), other, entry)
        )
    extra = (item for item in theirs.items() if item[0] not in names.values())
    return pairs + [
        Pair("slot", entry.path, name, None, slot, other, entry) for name, slot in extra
    ]


def _adopt_unowned(pairs: list[Pair], a: Contents, b: Contents) -> list[Pair]:
    """A slot with no known owner is paired by its values or else, as in a load, by place."""
    loose = [Pair("slot", OPTIMIZER_LAYER, name, slot, None) for name, slot in a.unowned.items()]
    loose += [Pair("slot", OPTIMIZER_LAYER, name, None, slot) for name, slot in b.unowned.items()]
    if not loose:
        return []
    single = [pair for pair in (*pairs, *loose) if pair.role == "slot" and not (pair.a and pair.b)]
    tensors = {pair: tensor for pair in single if (tensor := pair.a or pair.b)}
    digests = {pair: _digest(tensor.load()) for pair, tensor in tensors.items()}
    gone = set()
    for by_value in (True, False):
        waiting: dict[object, list[Pair]] = defaultdict(list)
        for pair in (pair for pair in single if not (pair.a and pair.b) and pair not in gone):
            key = (tensors[pair].shape, digests[pair] if by_value else None)
            partners = waiting[key, pair.a is None]
            if pair.entry is None and partners:
                partner = partners.pop(0)
                partner.a, partner.b = partner.a or pair.a, partner.b or pair.b
                gone.add(pair)
            else:
                waiting[key, pair.a is not None].append(pair)
    return [pair for pair in loose if pair not in gone]


def _state_pairs(a: Contents, b: Contents) -> list[Pair]:
    def numbers(side: Contents) -> dict[str, Stored]:
        # A configuration holds a rate as written, and a variable holds it as float32.
        values = {
            STEP: (side.batches if None in (a.step, b.step) else side.step, "int64"),
            RATE: (side.learning_rate, "float32"),
        }
        arrays = {
            name: np.array(value, dtype)
            for name, (value, dtype) in values.items()
            if value is not None
        }
        return {
            name: Stored((), array.dtype.name, array.copy) for name, array in arrays.items()
        } | side.state

    ours, theirs = numbers(a), numbers(b)
    return [
        Pair("state", OPTIMIZER_LAYER, name, ours.get(name), theirs.get(name))
        for name in {**ours, **theirs}
    ]


def _judge(pair: Pair, a: Contents, b: Contents, rtol: float, atol: float) -> None:
    if pair.a and pair.b and pair.a.shape == pair.b.shape:
        ours, theirs = pair.a.load(), pair.b.load()
        pair.max_abs, close = _distance(ours, theirs, rtol, atol)
        pair.status = "same" if close else "different"
        if pair.role == "slot":
            first = _digest(ours)
            pair.digests = [first, first if close else _digest(theirs)]
    elif pair.a and pair.b:
        pair.status = "shape"
    else:
        lacking = b if pair.a else a
        pair.status = _absence(pair, lacking)
        if (
            pair.role == "slot"
            and pair.status in ("missing", "extra")
            and (tensor := pair.a or pair.b)
        ):
            pair.digests[pair.a is None] = _digest(tensor.load())
    if pair.role == "state" and pair.status == "different" and b.pending_slots and not b.step:
        pair.status = "pending"  # OptimizerV2 creates even its counter and rate late.


def _absence(pair: Pair, lacking: Contents) -> Status:
    if lacking.pending_weights if pair.role == "weight" else lacking.pending_slots:
        return "pending"
    if pair.role != "weight" and not lacking.holds_optimizer:
        return "not-stored"
    # Formats and generations differ in which scalars they keep.
    if pair.role == "state" and (
        lacking.is_file or lacking.optimizer or pair.quantity not in (STEP, RATE)
    ):
        return "not-stored"
    return "missing" if pair.a else "extra"


def _distance(ours: Array, theirs: Array, rtol: float, atol: float) -> tuple[float, bool]:
    """The largest difference, and whether all are within the tolerance. NaN equals NaN."""
    largest, close = 0.0, True
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    for start in range(0, ours.size, _BLOCK):
        x, y = ours[start : start + _BLOCK], theirs[start : start + _BLOCK]
        if x.dtype == y.dtype and np.array_equal(x, y):
            continue
        unequal = x != y if x.dtype == y.dtype else x.astype(float) != y.astype(float)
        x, y = x[unequal].astype(float), y[unequal].astype(float)
        with np.errstate(all="ignore"):
            gaps = np.where(
                np.isnan(x) & np.isnan(y),
                0,
                np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf),
            )
            # Large integers can be unequal yet have no gap as floats.
            within = (
                np.isclose(y, x, rtol, atol, equal_nan=True)
                if rtol or atol
                else np.isnan(x) & np.isnan(y)
            )
        largest, close = max(largest, float(gaps.max(initial=0))), close and bool(within.all())
    return largest, close
