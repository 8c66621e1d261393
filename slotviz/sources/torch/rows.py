"""What the hooks note at each step. Nothing in it has waited for a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slotviz.core.events import Value
from slotviz.core.series import SeriesKey
from slotviz.sources.torch.norms import Norms
from slotviz.sources.torch.optimizers import Member


@dataclass(eq=False, slots=True)
class Row:
    """One call of an optimizer's step. Any of its numbers may still be a tensor on a device.

    `author` has changed the rates. `clips` has the norm that each clipping found, and its limit.
    `Passes` explains the three that follow `author`.
    """

    member: Member
    rates: list[Any]
    author: str
    passes: int
    losses: Sequence[Any]
    leftover: Any
    norms: Norms | None
    clips: list[tuple[Any, float]]
    scale: Any
    skipped: Any
    is_alarming: bool

    @property
    def is_thinned(self) -> bool:
        return self.norms is not None and self.norms.is_thinned


class Noted(NamedTuple):
    """A logged or tapped number, which may still be a tensor on a device."""

    key: SeriesKey
    value: Any
    is_for_next: bool


class Found(NamedTuple):
    """An optimizer that is followed from now on. With a `reason`, it starts a segment."""

    member: Member
    counter: int | None
    reason: str


class Reloaded(NamedTuple):
    """An optimizer whose state is another than after its latest step."""

    member: Member
    counter: int | None
    was_loaded: bool


Item = Row | Value | Noted | Found | Reloaded
