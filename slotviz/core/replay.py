"""Going back in time: what is kept of training, and the seam between replay and a framework."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from slotviz.core.errors import SlotvizError
from slotviz.core.interfaces import Source
from slotviz.core.layout import Array

State = Mapping[int, Array]  # Values of variables, each under a key that its source chose.
Role = Literal["input", "label", "weight"]
# Hears what is being done, and how many updates of how many are over. It raises to cancel.
Progress = Callable[[str, int, int], None]


class Cancelled(SlotvizError):
    """The user has called off a replay."""


class Part(NamedTuple):
    """One array of a batch, with a row for each sample."""

    role: Role
    values: Array


class Batch(Protocol):
    """The arguments of one training step."""

    nbytes: int
    edits: State  # What was assigned since the batch before, such as a new learning rate.

    @property
    def values(self) -> Any:
        """As the step received them, in NumPy."""

    def reported(self) -> float | None:
        """The number that the step returned, if it returned one."""

    def parts(self) -> list[Part]:
        """It is empty if the batch cannot be taken apart by rows."""

    def with_parts(self, arrays: Sequence[Array]) -> "Batch": ...

    def samples(self, rows: Sequence[int]) -> list[int] | None:
        """Where these rows stand in the arrays given to `fit`, if that can be told."""


class Variables(Protocol):
    """Every variable that the training step uses."""

    nbytes: int
    is_disturbed: bool  # Whether anything but a kept step has changed a weight or a slot.

    def capture(self) -> State: ...

    def updates_between(self, earlier: State, later: State) -> int | None:
        """By the optimizer's counter. None if no single counter tells."""

    def take_edits(self) -> State:
        """The other variables that were assigned since this was last asked."""

    def is_accumulating(self) -> bool:
        """Whether some of the next update's batches have been fed already."""

    def is_finite(self, state: State) -> bool: ...

    def weights(self, state: State) -> State:
        """Those of them that are trained."""


class Keeper(Protocol):
    """What the hooks on a training step hand its batches to."""

    def begin_call(self, leads: bool = True) -> bool:
        """Comes just before a step runs, and says whether its batches are wanted. One that does
        not lead only completes an update, with another of several optimizers."""

    def add(self, batch: Batch) -> None: ...

    def reserve(self, size: int) -> bool:
        """Asks for so many bytes of the limit, in place of what it asked for before."""

    def forget(self, why: str) -> None:
        """Nothing that has been kept can be replayed any more."""

    def refuse(self, why: str) -> None:
        """This way of training cannot be replayed."""


@dataclass(frozen=True)
class Change:
    """How a branch trains otherwise than its run. `skip` holds steps."""

    learning_rate: float | None = None
    rate_factor: float | None = None
    warmup: int | None = None
    global_clipnorm: float | None = None
    skip: tuple[int, ...] = ()

    @property
    def sets_rate(self) -> bool:
        return (self.learning_rate, self.rate_factor, self.warmup) != (None, None, None)

    def factor(self, updates_done: int) -> float:
        ramp = min(1.0, (updates_done + 1) / self.warmup) if self.warmup else 1.0
        return ramp * (1.0 if self.rate_factor is None else self.rate_factor)

    def arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value not in (None, ())}
        return given | ({"skip": list(self.skip)} if self.skip else {})


class Ran(NamedTuple):
    """What one replayed batch did. `is_fed` says that it counts towards an update."""

    updates: int
    is_fed: bool
    loss: float | None
    reported: float | None
    rates: Mapping[str, float | None]  # Of each optimizer that updated, by the name of its line.


@dataclass(frozen=True)
class Size:
    """How large some tensors are, over their finite elements."""

    rms: float
    peak: float
    is_finite: bool


@dataclass(eq=False)
class LayerCall:
    """One call of a layer within a step. The path of the model itself is empty.

    `entered` and `left` order all the calls' beginnings and ends. `faults` names the operations
    of its own code that made a NaN or infinity, and `kinks` those that have no gradient there.
    """

    path: str
    parent: "LayerCall | None"
    entered: int
    left: int = -1
    dtype: str = ""
    inputs: Size | None = None
    outputs: Size | None = None
    output_gradient: Size | None = None
    input_gradient: Size | None = None
    faults: list[str] = field(default_factory=list)
    kinks: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Look:
    """The inside of one step, up to where the optimizer takes over. `outside` stands for the
    step's own code, which is where the loss is computed."""

    loss: float
    gradients: Mapping[str, float]  # Each weight's L2 norm.
    calls: Sequence[LayerCall]
    outside: LayerCall

    @property
    def gradient_norm(self) -> float:
        return math.hypot(*self.gradients.values())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and all(map(math.isfinite, self.gradients.values()))


class Rig(Protocol):
    """The training step, run on copies of its variables. The user's own are never written."""

    def load(self, state: State) -> None: ...

    def read(self) -> State: ...

    def run(self, batch: Batch, change: Change | None = None, updates_done: int = 0) -> Ran: ...

    def joins(self, batch: Batch, lines: Collection[str]) -> bool:
        """Whether it is for other optimizers than these, and so completes their update."""

    def allows(self, change: Change) -> bool:
        """Whether the optimizer can be changed so."""

    def look(self, batch: Batch) -> Look:
        """It leaves the copies as they were."""

    def source(self, change: Change) -> Source:
        """The copies, to be read as a model's variables are."""

    def doubts(self) -> list[str]:
        """What is known to keep a replay of this step from being exact."""


@dataclass(frozen=True, eq=False)
class Update:
    """A replayed update, with each of its batches and their losses."""

    position: int
    batches: Sequence[Batch]
    losses: Sequence[float | None]
    loss: float | None
    rate: float | None
    is_applied: bool = True  # False if loss scaling has dropped all of its batches so far.


class Past(Protocol):
    """An unbroken stretch of a run that can be replayed. It has the updates from the position
    `first` up to, but not including, `end`."""

    first: int
    end: int

    def step_at(self, position: int) -> int: ...

    def losses(self, start: int, stop: int) -> Array:
        """Of those updates: as recorded, or else as replayed."""

    def update(self, position: int) -> Update: ...

    def look(self, batch: Batch, position: int, nth: int = 0) -> Look:
        """The step on any batch, from the state in which an update took its nth batch."""

    def is_finite(self, position: int) -> bool:
        """Whether weights and slots were finite before that update."""

    def first_failure(self, position: int) -> int | None:
        """The update that left them otherwise, given that they are not finite at that position.
        None if it is no longer kept."""

    def movement(self, position: int) -> float:
        """The length of an update, as a share of the length of the weights before it."""
