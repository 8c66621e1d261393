"""Savepoints, and the batches since each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slotviz.core.replay import Batch, State
from slotviz.history.state import HistoryState

ONE_BATCH = (
    "No update can be replayed, since none ran in a step that slotviz can run again. That is "
    "Keras' fit or train_on_batch, or a tf.function that takes one batch as its arguments."
)


@dataclass(eq=False)
class Stretch:
    """A savepoint, and the batches that were trained on from there.

    It `follows` the stretch before if no batch is missing between the two. Then `is_edited` says
    that weights were set in between, and `is_midway` that an update had begun.
    """

    position: int
    savepoint: State
    is_finite: Callable[[], bool]
    nbytes: int
    follows: bool = False
    is_edited: bool = False
    is_midway: bool = False
    batches: list[Batch] = field(default_factory=list)
    closed_at: int | None = None

    @property
    def reach(self) -> int:
        """Where it ends if each of its batches makes one update."""
        return self.position + len(self.batches)

    def end(self, history: HistoryState) -> int:
        """The last position that its batches reach."""
        jumps = (each.start - 1 for each in history.segments if each.start > self.position)
        reached = history.position if self.closed_at is None else self.closed_at
        return min(reached, self.reach, *jumps)


Chain = Sequence[Stretch]  # Each follows the one before.


def chains(stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    found: list[list[Stretch]] = []
    for stretch in stretches:
        if not (found and stretch.follows):
            found.append([])
        found[-1].append(stretch)
    return found


def spans(stretches: Sequence[Stretch], history: HistoryState) -> list[tuple[int, int]]:
    """The first and last position of each chain."""
    return [(chain[0].position, chain[-1].end(history)) for chain in chains(stretches)]
