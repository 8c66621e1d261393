"""Looking into some training batches: the first ones, and then ever fewer."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.setup import BOUNDS, Head, Spread, StepFacts
from slotviz.numerics import batches
from slotviz.sources.keras.setup.forward import ForwardHooks
from slotviz.sources.keras.setup.scene import HeadParts, Part, Scene, scene_of
from slotviz.sources.patches import Reporter
from slotviz.sources.tensorflow.journal import Journal, is_tracing
from slotviz.sources.tensorflow.mailbox import Mailbox
from slotviz.sources.tensorflow.tensors import to_array

Peek = Sequence[Array]  # The pieces of one batch.
# Labels are counted over more rows than outputs, which soon grow stale.
_ROWS, _LATEST_ROWS, _MOST_PEEKS, _LONGEST_GAP = 640, 256, 64, 256
_MOST_ELEMENTS = 100_000  # Of the pieces behind one statistic, which bounds its cost.


@dataclass
class _Traces:
    """A model's mailbox, and the scene of each trace that writes to it. They outlive a run."""

    all: ClassVar["weakref.WeakKeyDictionary[Any, _Traces]"] = weakref.WeakKeyDictionary()
    mailbox: Mailbox = field(default_factory=Mailbox)
    scenes: dict[int, Scene] = field(default_factory=dict)


class Peeks:
    """Takes pieces of some batches from the step that trains on them, and gives their statistics.

    The pieces stay in this object, and go when it is closed.
    """

    def __init__(self, reporter: Reporter, model: Any) -> None:
        self._forward = ForwardHooks(reporter, model)
        self._traces = _Traces.all.setdefault(model, _Traces())
        self._peeks: deque[Peek] = deque(maxlen=_MOST_PEEKS)
        self._scene: Scene | None = None
        self._facts, self._are_current = StepFacts(), True
        self.start_afresh()

    def close(self) -> None:
        self._forward.close()
        self._peeks.clear()

    def start_afresh(self) -> None:
        """Training goes on with what may be other data."""
        self._peeks.clear()
        list(self._traces.mailbox.collect())
        self._calls = self._due = self._facts_due = 0
        self._ask()

    def batch_begins(self, journal: Journal) -> None:
        if (forward := self._forward.take()) is None:
            return
        if not is_tracing() and forward.graph is None:
            scene, pieces = scene_of(forward)
            self._keep(scene, [to_array(each.tensor[each.slices]).astype("f4") for each in pieces])
            self._forward.is_wanted = False
        elif is_tracing() and forward.graph is not None and journal.can_write(0):
            scene, pieces = scene_of(forward)
            self._traces.scenes[self._traces.mailbox.post(pieces, journal)] = scene

    def spare_calls(self) -> int:
        return self._due - self._calls

    def calls_ended(self, count: int) -> None:
        """A peek waits in the mailbox until the next is asked for, which saves a turn."""
        self._calls, self._may_have_mail = self._calls + count, self._is_asked
        self._forward.is_wanted = False
        if self._calls > self._due:
            self._collect()
            rows = len(self._peeks[-1][0]) if self._peeks and self._peeks[-1] else 32
            rows = max(rows, 8 if self._calls < _MOST_PEEKS else 128)
            self._due = self._calls + min(_LONGEST_GAP, self._calls * rows // 512)
            self._ask()

    def facts(self, may_lag: bool) -> StepFacts:
        if self._may_have_mail and not may_lag:
            self._collect()
        if not (self._are_current or (may_lag and self._calls < self._facts_due)):
            with np.errstate(all="ignore"):
                peeks = list(self._peeks)
                self._facts = _facts(self._scene, peeks) if self._scene and peeks else StepFacts()
            self._are_current, self._facts_due = True, min(2 * self._calls, self._calls + 1024)
        return self._facts

    def _ask(self) -> None:
        self._forward.is_wanted = self._is_asked = True
        self._may_have_mail = False
        self._traces.mailbox.ask()

    def _collect(self) -> None:
        for sender, pieces in self._traces.mailbox.collect() if self._may_have_mail else ():
            self._keep(self._traces.scenes[sender], pieces)
        self._is_asked = self._may_have_mail = False

    def _keep(self, scene: Scene, pieces: Peek) -> None:
        if all(each.size for each in pieces):
            if self._scene is not scene and _widths(self._peeks[-1] if self._peeks else ()) != (
                _widths(pieces)
            ):
                self._peeks.clear()
            self._scene, self._are_current = scene, False
            self._peeks.append(pieces)


def _widths(pieces: Peek) -> list[tuple[int, ...]]:
    return [each.shape[1:][-1:] for each in pieces]


def _latest(peeks: Sequence[Peek], rows: int) -> Sequence[Peek]:
    counts = np.cumsum([len(peek[0]) if peek else rows for peek in reversed(peeks)])
    largest = max((each.size for each in peeks[-1]), default=1)
    most = max(2, _MOST_ELEMENTS * rows // _ROWS // largest)
    return peeks[-min(most, 1 + int(np.searchsorted(counts, rows))) :]


def _spread(part: Part, peeks: Sequence[Peek]) -> Spread:
    return batches.spread_of([peek[part.place] for peek in peeks], part.shape)


def _facts(scene: Scene, peeks: Sequence[Peek]) -> StepFacts:
    recent = _latest(peeks, _LATEST_ROWS)
    spreads = {part: _spread(part, recent) for _, part in (*scene.inputs, *scene.entries)}
    return StepFacts(
        tuple((name, spreads[part]) for name, part in scene.inputs),
        tuple((name, spreads[part]) for name, part in scene.entries),
        tuple(_head(each, _latest(peeks, _ROWS), recent) for each in scene.heads),
        scene.layers,
        scene.risky,
        scene.broadcast,
        max((len(each) for peek in recent for each in peek), default=0),
        len(peeks) > 8 and any(_is_repeated(part, peeks) for _, part in scene.inputs[:1]),
        scene.lone_softmax,
        tuple(scene.skipped),
    )


def _is_repeated(part: Part, peeks: Sequence[Peek]) -> bool:
    return all(np.array_equal(peek[part.place], peeks[0][part.place]) for peek in peeks)


def _head(parts: HeadParts, peeks: Sequence[Peek], recent: Sequence[Peek]) -> Head:
    known = parts.layers, parts.activation, parts.loss, _spread(parts.outputs, recent)
    if parts.labels is None or parts.loss is None:
        return Head(*known)
    samples = [peek[parts.labels.place] for peek in peeks]
    outputs = [peek[parts.outputs.place] for peek in recent]
    if samples[-1].ndim < outputs[-1].ndim:  # As Keras does, and as class ids need.
        samples = [each[..., None] for each in samples]
    labels = batches.as_matrix(samples)
    low, high = BOUNDS.get(parts.activation, (-np.inf, np.inf))
    margin, classes = 0.05 * labels.std(), batches.classes_in(labels)
    is_aligned = samples[-1].shape[:-1] == outputs[-1].shape[:-1]
    scores = batches.scores(parts.loss, labels, batches.as_matrix(outputs)) if is_aligned else None
    return Head(
        *known,
        batches.spread_of(samples, parts.labels.shape),
        float(np.mean((labels < low - margin) | (labels > high + margin))),
        0 if classes is None else len(np.unique(classes)),
        batches.are_sorted(samples),
        *(scores or (None, None)),
    )
