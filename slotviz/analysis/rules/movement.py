"""Variables that move though frozen, or stand still though trainable."""

from typing import NamedTuple

import numpy as np

from slotviz.analysis.rules.rule import Rule, named, paths
from slotviz.core.catalog import WEIGHT
from slotviz.core.contents import is_adapter
from slotviz.core.layout import Array
from slotviz.core.text import plain
from slotviz.numerics.derived import UPDATE
from slotviz.numerics.reading import Reading, Vitals
from slotviz.numerics.roster import Roster
from slotviz.numerics.summary import STATS, ZEROS

_UPDATES = 5


class FrozenMoving(Rule):
    """The rule for frozen variables that still change.

    Only what an optimizer has trained counts: a frozen average is moved on purpose.
    """

    def prepare(self) -> None:
        self._roster: Roster | None = None
        self._was_trainable = np.zeros(0, bool)
        self._moved: dict[str, float] = {}
        self._position = 0

    def judge(self, reading: Reading) -> None:
        if self.board.get("frozen-moving"):
            return
        roster, updates = reading.roster, reading.measured.update
        was_trainable = roster.carried(self._roster, self._was_trainable, False)
        is_held, may_be_held = roster.kept(_frozen)
        is_frozen = is_held | (may_be_held & was_trainable)
        if reading.updates:
            self._position, moving = reading.position - reading.updates, updates != 0
            self._moved = {roster.paths[i]: updates[i] for i in (moving & is_frozen).nonzero()[0]}
            was_trainable = was_trainable | (moving & roster.is_trained)
        self._roster, self._was_trainable = roster, was_trainable
        if reading.stats is None:  # Only a frame looks afresh at which layers are frozen.
            self.board.needs_frame |= bool(self._moved)
            return
        indices = (roster.index_of.get(path) for path in self._moved)
        moved = [reading.at(index) for index in indices if index is not None and is_frozen[index]]
        if moved:
            message = (
                f"{named(paths(moved))} changed at update {self.step(self._position)} though "
                f"trainable is False: by {plain(self._moved[moved[0].path], 2)} rms in "
                f"{moved[0].path}."
            )
            advice = (
                "The training step still uses the list of variables from before the freeze. "
                "Compile the model again, or define the tf.function again, after freezing."
            )
            where = (self._position, paths(moved), message, advice)
            quantity = UPDATE if moved[0].variable.derived else WEIGHT
            self.board.post("frozen-moving", "warning", *where, quantity=quantity)
        self._moved = {}


class NotTraining(Rule):
    """The rule for trainable variables that never change.

    A sample could miss the few rows that an embedding trains, so frames decide.
    """

    def prepare(self) -> None:
        # For each trainable weight: since when it is followed (or -1), the bits of its statistics
        # then, and whether they have stayed the same.
        self._roster: Roster | None = None
        self._since, self._marks = np.zeros(0, np.int64), np.zeros((0, len(STATS)), np.int64)
        self._is_still = np.zeros(0, bool)
        self._asked_at: int | None = None

    def judge(self, reading: Reading) -> None:
        roster = reading.roster
        if reading.stats is None:
            is_due = (
                reading.position - self.resumed_at >= _UPDATES and self._asked_at != self.resumed_at
            )
            if is_due and np.count_nonzero(_seem_idle(reading) & roster.is_trainable):
                self.board.needs_frame, self._asked_at = True, self.resumed_at
            return
        self._follow(roster, reading.position, reading.stats)
        are_due = roster.is_trainable & (self._since <= reading.position - _UPDATES)
        # Weight decay moves a weight that gets no gradient, but leaves its slots empty.
        slots = roster.kept(_slot_rows)
        is_empty = (reading.stats[:, ZEROS][slots.rows] == roster.sizes).all(0) & slots.are_telling
        suspects = (are_due & (self._is_still | is_empty)).nonzero()[0].tolist()
        moved = (roster.is_trainable > self._is_still).nonzero()[0].tolist() if suspects else []
        moving = {roster.variables[index].layers for index in moved}
        overridden = self.history.setup.loop.overridden  # Another finding says why.

        def is_unreached(index: int, vitals: Vitals) -> bool:
            is_still, formula, layer = self._is_still[index], vitals.formula, vitals.variable.layers
            # A loss on differences, such as a critic's, rightly leaves a bias alone.
            if vitals.rate == 0 or (vitals.variable.name == "bias" and layer in moving):
                return False
            if formula and slots.are_telling[index]:
                return bool((is_still or formula.decay) and is_empty[index])
            # With no slots to ask, one still variable may only have steps below its rounding.
            return bool(is_still and moving) and (layer not in moving or not layer)

        lacking, unreached = [], []
        for index, vitals in zip(suspects, map(reading.at, suspects), strict=True):
            if vitals.in_optimizer is not False:
                unreached += [index] * is_unreached(index, vitals)
            elif self._is_still[index] and vitals.path not in overridden:
                lacking.append(index)
        self._post("lacking", lacking, "the optimizer was built without", self._advice(lacking))
        cure = (
            "Look for stop_gradient, a cast to integers, an unused branch or a layer of dead units "
            "on the way to the loss. Freeze what is not meant to train."
        )
        is_zero = reading.stats[roster.weight_rows, ZEROS] == roster.sizes
        if all(is_zero[i] and is_adapter(roster.variables[i].name) for i in unreached):
            cure = (
                "Both matrices of these LoRA adapters are zero, as a load from a Keras file leaves "
                "them. Give the first of each pair random values."
            )
        self._post("unreached", unreached, "no gradient reaches", cure)

    def _follow(self, roster: Roster, position: int, stats: Array) -> None:
        """A weight that was frozen counts from when it is next seen trainable."""
        marks = stats.take(roster.weight_rows, 0).view(np.int64)
        since = roster.carried(self._roster, self._since, -1)
        is_same = (roster.carried(self._roster, self._marks, 0) == marks).all(1)
        is_still = (roster.carried(self._roster, self._is_still, False) & is_same) | (since < 0)
        since = np.where(roster.is_trainable, np.where(since < 0, position, since), -1)
        self._roster, self._since, self._marks, self._is_still = roster, since, marks, is_still

    def _advice(self, lacking: list[int]) -> str:
        if any(self._since[index] > self.history.segments[-1].start for index in lacking):
            return "It was unfrozen after the step was built. Compile again after unfreezing."
        if not self.history.epochs:
            return (
                "Pass all of model.trainable_variables to apply_gradients. In a Keras 3 layer, "
                "create weights with add_weight: a raw tf.Variable is not tracked."
            )
        return (
            "Compile again after unfreezing. In a Keras 3 layer, create weights with add_weight: "
            "a raw tf.Variable is not tracked."
        )

    def _post(self, key: str, indices: list[int], why: str, advice: str) -> None:
        if not indices or self._roster is None:
            self.board.withdraw("not-training", key)
            return
        since, names = int(self._since[indices].min()), self._roster.paths_at(np.array(indices))
        is_one = len(names) == 1
        message = (
            f"{named(names)} {'is' if is_one else 'are'} trainable but not being trained"
            f"{self.since(since)}: {why} {'it' if is_one else 'them'}."
        )
        self.board.post("not-training", "warning", since, names, message, advice, key=key)


def _frozen(roster: Roster) -> tuple[Array, Array]:
    """The frozen weights that an optimizer holds, and those of which that is not known."""
    is_held = roster.where(lambda _, each: not each.trainable and each.in_optimizer)
    return is_held, roster.where(lambda _, each: not each.trainable and each.in_optimizer is None)


def _seem_idle(reading: Reading) -> Array:
    measured, known = reading.measured, reading.known
    return (
        (known.update & (measured.update == 0))
        | (known.square & (measured.square == 0))
        | (known.gradient & (measured.gradient == 0))
    )


class _Slots(NamedTuple):
    """For each weight, the rows of its two moments in a frame, and whether they start at zero. A
    lone moment stands twice."""

    rows: Array
    are_telling: Array


def _slot_rows(roster: Roster) -> _Slots:
    rows, formulas = roster.stored_catalog.rows, [each.formula for each in roster.treatments]
    pairs = [
        (rows[path, f.mean or f.square], rows[path, f.square or f.mean])
        if f and f.slots
        else (0, 0)
        for path, f in zip(roster.paths, formulas, strict=True)
    ]
    are_telling = roster.where(lambda _, t: t.formula and t.formula.slots and not t.formula.initial)
    return _Slots(np.array(pairs, np.intp).reshape(-1, 2).T, are_telling)
