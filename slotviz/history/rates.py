"""What is known about a learning rate beyond its values: who changed it, and what is to come."""

from dataclasses import dataclass

from slotviz.state.layout import Array

SCHEDULE, USER_CODE = "schedule", "user code"


@dataclass(frozen=True)
class RateCause:
    """Changes of the series `line` from position `start` to `end` are due to `by`. With no end,
    up to the next cause."""

    line: str
    start: int
    end: int | None
    by: str


@dataclass(frozen=True)
class LostChange:
    """A rate that `by` set for the update at `position`, and that was not applied."""

    line: str
    position: int
    value: float
    by: str
    why: str


@dataclass(frozen=True, eq=False)
class Plan:
    """The rates that a `fit` is going to apply, at some of its positions. `epochs` has a row for
    each of some epochs: the position of its start, and its number from 0."""

    line: str
    positions: Array
    values: Array
    epochs: Array
