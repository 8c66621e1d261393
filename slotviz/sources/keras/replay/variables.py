"""The variables that a model's training uses, and what happens to them between two steps."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from slotviz.core.replay import State
from slotviz.sources.keras.replay import handles
from slotviz.sources.keras.replay.handles import key_of
from slotviz.sources.keras.subject import Subject
from slotviz.sources.tensorflow.attributes import held
from slotviz.sources.tensorflow.tensors import is_tf_variable, is_variable, raw

_EACH = 200  # Bytes that Python needs beside an array's own.
# Larger assignments between two steps are kept as a savepoint, which is paced.
_LARGEST_EDIT = 250_000
_SCALES = ("dynamic_scale", "current_loss_scale")


class StepVariables:
    """The `Variables` of a subject: its own, and any other that its training step captures.

    It holds their handles, and nothing that would keep the model alive.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.handles: dict[int, Any] = {}
        self._copy = handles.Copier(self.handles)
        self.nbytes, self.is_disturbed = 0, False
        self.paths: dict[int, str] = {}  # Of the model's weights.
        self.loss_scales: list[int] = []
        self._trained: set[int] = set()
        self._learned: set[int] = set()  # With the optimizer's state.
        self._sizes: dict[int, int] = {}
        self._edited: set[int] = set()
        self._accumulators: list[tuple[Any, int]] = []
        self._counter: int | None = None

    def include(self, subject: Subject, captured: Iterable[Any]) -> None:
        """Looks at the model afresh, since a step has been traced."""
        own = [raw(each) for each in subject.all_variables()]
        self._add([*(each.handle for each in own if is_tf_variable(each)), *captured])
        entries = subject.model_variables()
        self.paths = {key_of(entry.variable): entry.path for entry in entries}
        self._trained |= {key_of(entry.variable) for entry in entries if entry.variable.trainable}
        self._learned |= self._trained
        root, self._accumulators, self.loss_scales = subject.tree(), [], []
        adapters = [node.adapter for node in (root.walk() if root else ())]
        is_simple = len(adapters) == 1 and adapters[0].batches_per_update == 1
        counter = adapters[0].counter if is_simple else None
        self._counter = None if counter is None else key_of(counter)
        for adapter in adapters:
            state = [v for _, v in held(adapter.optimizer, is_variable, skip=adapter.ignored)]
            settings = {key_of(each) for each in adapter.settings() if is_variable(each)}
            self._learned |= set(map(key_of, state)) - settings
            self.loss_scales += [key_of(v) for v in state if _name(v) in _SCALES]
            if adapter.batches_per_update > 1:
                self._accumulators.append((raw(adapter.counter).handle, adapter.batches_per_update))

    def touch(self, keys: Iterable[int]) -> None:
        """These have been assigned, by something that is not kept."""
        for key in keys:
            if key in self._learned or self._sizes.get(key, 0) > _LARGEST_EDIT:
                self.is_disturbed = True
            elif key in self.handles:
                self._edited.add(key)

    def capture(self) -> State:
        if self._copy.handles is not self.handles:
            self._copy = handles.Copier(self.handles)
        return self._copy()

    def updates_between(self, earlier: State, later: State) -> int | None:
        if (key := self._counter) is None or key not in earlier or key not in later:
            return None
        return int(later[key] - earlier[key])

    def take_edits(self) -> State:
        if not self._edited:
            return _NO_EDITS
        edited, self._edited = self._edited, set()
        return {key: handles.read(self.handles[key]) for key in edited}

    def put_back(self, state: State) -> None:
        for key, values in state.items():
            handles.write(self.handles[key], values)
        self.is_disturbed = True

    def is_accumulating(self) -> bool:
        return any(int(handles.read(counter)) % size for counter, size in self._accumulators)

    def is_finite(self, state: State) -> bool:
        """A mask, or a best value so far, holds infinity on purpose. A metric may hold NaN."""
        for key, values in state.items():
            if values.dtype.kind in "fV" and (key in self._learned or key in self.paths):
                is_bounded = key in self._trained or (key in self._learned and values.ndim)
                is_bad: Callable[[Any], Any] = _is_not_finite if is_bounded else np.isnan
                if is_bad(values).any():
                    return False
        return True

    def weights(self, state: State) -> State:
        return {key: values for key, values in state.items() if key in self._trained}

    def _add(self, found: Iterable[Any]) -> None:
        tf = sys.modules["tensorflow"]
        for handle in found:
            dtype = handles.dtype_of(handle)
            if id(handle) not in self.handles and dtype != tf.variant:
                count = int(np.prod(tf.raw_ops.VariableShape(input=handle), dtype=np.int64))
                self._sizes[id(handle)] = count * (_EACH if dtype == tf.string else dtype.size)
                self.handles = {**self.handles, id(handle): handle}
                self.nbytes += self._sizes[id(handle)] + _EACH
                self.is_disturbed = True  # The latest savepoint lacks it.


_NO_EDITS: State = {}


def _is_not_finite(values: Any) -> Any:
    return ~np.isfinite(values)


def _name(variable: Any) -> str:
    return str(variable.name).partition(":")[0].rpartition("/")[2]
