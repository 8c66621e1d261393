"""The seam between a training framework and the engine. docs/architecture.md draws it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from slotviz.core.catalog import Catalog, Key, OptimizerInfo
from slotviz.core.events import Event, Value
from slotviz.core.formula import Formula
from slotviz.core.layout import Array, Tensor
from slotviz.core.rates import Outlook, RatePlan
from slotviz.core.series import SeriesKey

T = TypeVar("T")
Savepoint = Sequence[Array]


@dataclass(frozen=True)
class Treatment:
    """How training treats one variable now."""

    trainable: bool
    is_trained: bool  # Whether the optimizer updates it, as far as can be told.
    in_optimizer: bool | None = None  # None if the optimizer keeps no list of its variables.
    rate: SeriesKey | None = None
    formula: Formula | None = None
    follows_rule_alone: bool = True  # Whether no wrapper, average or constraint moves it too.


@dataclass(frozen=True)
class Settings:
    """The optimizers' hyperparameters now, and a notice if a compiled step holds older ones."""

    optimizers: tuple[OptimizerInfo, ...] = ()
    notice: str | None = None


class Source(Protocol):
    """A model and its optimizer, as names and NumPy arrays. No framework object leaves it."""

    @property
    def is_gone(self) -> bool:
        """Whether the model no longer exists."""

    def is_reachable(self) -> bool:
        """Whether this thread may read variables now, given that no training call is under way."""

    def catalog(self, afresh: bool = False) -> Catalog:
        """What there is to read. It is the same object until the model is looked at again."""

    def read(self, keys: Sequence[Key]) -> Iterator[Tensor]:
        """Each tensor in turn. Drop them before training goes on, since they may be views."""

    def write(self, values: Mapping[Key, Array]) -> None: ...

    def capture(self) -> Savepoint:
        """A copy of every variable that training changes, watched or not."""

    def restore(self, savepoint: Savepoint) -> None: ...

    def treatments(self, only: str | None = None) -> Mapping[str, Treatment]:
        """By path, for the weights that hold floats."""

    def settings(self) -> Settings: ...

    def decay_exclusions(self) -> tuple[tuple[str, bool], ...]:
        """The patterns that are spared weight decay, and whether each matches a variable."""

    def halt_refusal(self) -> str:
        """Why training cannot be paused or stopped. It is empty if it can."""

    def close(self) -> None:
        """Lets go of the user's objects."""


class TrainingCall(AbstractContextManager["TrainingCall"], Protocol):
    """One call that may update the optimizer. Nothing is read while it is open."""

    trains: bool  # It may be set until the call ends.

    def is_open(self) -> bool: ...

    def go_on(self) -> bool:
        """Keeps this call open for one more, unless something has to be done between the two.
        That costs far less than a new one. If the user's code runs in between, the call must count
        as closed meanwhile, and must not be taken up again once anyone has asked whether it is."""


class Host(Protocol):
    """What a tracker may ask of the engine. Only `halt_if_due` and `refuse_if_stopped` raise."""

    def training_call(
        self, is_running: Callable[[], bool] | None = None, trains: bool = True
    ) -> TrainingCall:
        """See `Gate.training_call`."""

    def work(self, job: Callable[[], T]) -> T | None:
        """Runs slotviz's own work, which the hooks must ignore. It gives None after a failure."""

    def is_working(self) -> bool: ...

    def halt_if_due(self) -> None:
        """Waits out a pause, or raises `StopTraining`."""

    def refuse_if_stopped(self) -> None:
        """Raises `StopTraining` if Stop was pressed for the loop that wants to train again."""

    def begin_training(self) -> None: ...

    def begin_epoch(self, number: int) -> None: ...

    def plan(self, outlook: Callable[[int, int], Outlook | None]) -> None:
        """Shows the rates to come. The function is given the present step and position."""

    def show_plan(self, plan: Callable[[int], RatePlan | None]) -> None:
        """Like `plan`, for a loop of unknown length. The function is given the position."""

    def end_training(self) -> None: ...

    def catch_up(self) -> bool:
        """Drains the tracker, if no call is under way."""

    def refresh(self, frame: bool = False) -> None:
        """Looks at the model afresh, since anything may have been built, frozen or loaded."""

    def hurry(self) -> None:
        """Asks for a drain as soon as the call under way has ended."""

    def sample_next(self) -> None:
        """Asks for a reading around the next call."""

    def serve(self) -> None:
        """Gives waiting jobs and views a turn."""

    def notify(self, key: str, text: str | None) -> None:
        """Says what cannot be seen, under a key. None takes that notice back."""

    def report(self, error: Exception) -> None:
        """Shows a failure inside slotviz."""


class Tracker(Protocol):
    """The hooks on a training loop. It reports events, and never touches the history."""

    def attach(self, host: Host) -> None: ...

    def drain(self) -> Sequence[Event]:
        """All that has happened since the last `acknowledge`, in order."""

    def acknowledge(self) -> None:
        """Forgets what the latest drain gave. Calling it twice does no harm."""

    def must_drain(self) -> bool:
        """Asked after each call: whether values could be lost by waiting."""

    def has_news(self) -> bool:
        """Whether a drain would give anything new."""

    def log(self, value: Value) -> None:
        """Takes a user's value, and decides which update it belongs to."""

    def reported_rates(self, line: str, steps: Array) -> Array | None:
        """What the optimizer says that its rate is at these steps. None if it may apply another
        on purpose."""

    def call_cost(self) -> float:
        """An estimate of the seconds that the hooks add to each call."""

    def close(self) -> None: ...
