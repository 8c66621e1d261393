"""Measuring the norm of every gradient in one call, as often as training can afford."""

import math
import statistics
import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_not
from time import perf_counter
from typing import Any

from slotviz.sources.torch.tensors import is_on_host, without_autograd

# The share of a step that measuring may take. A quicker step counts as one of so many seconds.
_SHARE, _SHORTEST_STEP = 0.002, 0.01
_FIRST_UPDATES = 8  # Most faults show early, so these are all measured.
_DEVICE_BYTES_PER_SECOND = 5e11  # No clock on the host sees an accelerator's time.
_gradient, _kind = attrgetter("grad"), attrgetter("device", "dtype", "is_sparse")


@dataclass(eq=False)
class Norms:
    """For each of `parts`, the identities of some parameters and a vector of their norms."""

    parts: list[tuple[tuple[int, ...], Any]]
    is_thinned: bool  # Whether the next update goes unmeasured.
    is_scaled: bool = False  # Whether they still hold the loss scale.


class NormMeter:
    """Measures at every update or, where that would cost too much, at every so many."""

    def __init__(self, at_every_update: bool) -> None:
        self._at_every_update = at_every_update
        self._costs: deque[float] = deque(maxlen=5)
        self._gaps: deque[float] = deque(maxlen=5)
        self._updates = self._due = 0
        self.is_due = True
        self._stepped_at: float | None = None
        self._plan: list[tuple[tuple[int, ...], list[bool], Any, bool]] = []
        self._planned_for: object = None
        self._device_seconds = 0.0

    def stepped(self) -> None:
        now, self._updates = perf_counter(), self._updates + 1
        if self._stepped_at is not None:
            self._gaps.append(now - self._stepped_at)
        self._stepped_at = now
        self.is_due = self._at_every_update or self._updates >= self._due

    def measure(self, parameters: Sequence[Any]) -> Norms:
        started = perf_counter()
        gradients = list(map(_gradient, parameters))
        present = list(map(is_not, gradients, repeat(None)))
        gradients = list(compress(gradients, present))
        form = list(map(id, compress(parameters, present))), list(map(_kind, gradients))
        if form != self._planned_for:
            self._sort(*form, gradients)
        parts = without_autograd(lambda: self._parts_of(gradients))
        self._costs.append(perf_counter() - started + self._device_seconds)
        if self._updates >= _FIRST_UPDATES:
            allowed = _SHARE * max(_SHORTEST_STEP, min(self._gaps))
            self._due = self._updates + math.ceil(statistics.median_low(self._costs) / allowed)
        return Norms(parts, not self._at_every_update and self._due > self._updates + 1)

    def _parts_of(self, gradients: list[Any]) -> list[tuple[tuple[int, ...], Any]]:
        torch, parts = sys.modules["torch"], []
        for owners, chosen, dtype, is_sparse in self._plan:
            tensors = list(compress(gradients, chosen))
            tensors = [each.coalesce().values() for each in tensors] if is_sparse else tensors
            parts.append((owners, torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))))
        return parts

    def _sort(self, owners: list[int], kinds: list[Any], gradients: list[Any]) -> None:
        """One call takes the gradients of one device and type."""
        torch, by_kind = sys.modules["torch"], defaultdict(list)
        for owner, kind in zip(owners, kinds, strict=True):
            by_kind[kind].append(owner)
        self._plan = [
            (tuple(own), [each == kind for each in kinds], wider, kind[2])
            for kind, own in by_kind.items()
            for wider in [torch.float32 if kind[1].itemsize < 4 else None]
        ]
        far = (each for each in gradients if not (is_on_host(each) or each.is_sparse))
        self._device_seconds = sum(each.nbytes for each in far) / _DEVICE_BYTES_PER_SECOND
        self._planned_for = owners, kinds
