"""The arguments of one call of a training step, as arrays on the host."""

import sys
from collections.abc import Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.replay import Part, Role, State
from slotviz.sources.keras.replay.programs import Program
from slotviz.sources.keras.replay.samples import FitArrays
from slotviz.sources.tensorflow.tensors import is_a

_EACH_BATCH, _EACH_ARRAY = 300, 200  # Bytes that Python needs beside the values.
_shape_of = attrgetter("shape")
_ROLES: tuple[Role, ...] = ("input", "label", "weight")
# Kinds of dataset that hand on whole batches, or make new ones from them.
_PASSING_ON = (
    *("Cache", "Options", "Prefetch", "Repeat", "Shuffle", "Skip", "Take"),
    *("Map", "ParallelMap"),
)


class KeptBatch:
    """A `Batch` of TensorFlow's. `arguments` holds the positional ones, and those by name.

    With `shares`, it holds the tensors' own memory instead of a copy. See `makes_own_batches`.
    """

    __slots__ = (
        "_arrays",
        "_shares",
        "arguments",
        "edits",
        "nbytes",
        "program",
        "result",
        "shapes",
    )
    edits: State

    def __init__(
        self, program: Program, arguments: Any, arrays: FitArrays | None, shares: bool = False
    ) -> None:
        self.program, self._arrays, self.nbytes = program, arrays, _EACH_BATCH
        self._shares = shares
        self.shapes: tuple[tuple[int, ...], ...] = ()
        self.arguments, self.edits = self._copied(arguments), {}
        self.result: Any = None  # A scalar tensor, which is not waited for.

    @property
    def values(self) -> Any:
        positional, named = self.arguments
        given = (*positional, *named.values())
        return given[0] if len(given) == 1 else given

    def reported(self) -> float | None:
        return None if self.result is None else float(self.result)

    def take_loss(self, logs: Any) -> Any:
        """Passes on the logs of a step that is known to report a scalar loss."""
        self.result = logs.get("loss")
        return logs

    def parts(self) -> list[Part]:
        return [Part(role, leaf) for role, leaf in self._rowed()]

    def with_parts(self, arrays: Sequence[Array]) -> "KeptBatch":
        others = {id(leaf): new for (_, leaf), new in zip(self._rowed(), arrays, strict=True)}
        nest = sys.modules["tensorflow"].nest
        changed = nest.map_structure(lambda leaf: others.get(id(leaf), leaf), self.arguments)
        return KeptBatch(self.program, changed, None)

    def samples(self, rows: Sequence[int]) -> list[int] | None:
        return self._arrays.find(self.parts(), rows) if self._arrays else None

    def _rowed(self) -> list[tuple[Role, Array]]:
        """Keras' order is taken for a custom step's too: inputs, labels, weights."""
        nest, values = sys.modules["tensorflow"].nest, self.values
        groups = [nest.flatten(g) for g in (values if isinstance(values, tuple) else [values])]
        if any(is_composite(leaf) for group in groups for leaf in group):
            return []
        groups = [[a for a in group if isinstance(a, np.ndarray) and a.ndim] for group in groups]
        groups = list(filter(None, groups))
        roles = [_ROLES[min(index, 2)] for index in range(len(groups))]
        return [
            (role, leaf)
            for role, group in zip(roles, groups, strict=True)
            for leaf in group
            if len(leaf) == len(groups[0][0])
        ]

    def _copied(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple or kind is list:
            return kind(map(self._copied, value))
        if kind is dict:
            return {name: self._copied(each) for name, each in value.items()}
        if kind.__name__ == "EagerTensor":
            value = value._numpy() if self._shares else value.numpy()
            return self._counted(np.asarray(value, object if type(value) is bytes else None))
        if isinstance(value, (np.ndarray, np.generic)):
            return self._counted(np.array(value))
        nest = sys.modules["tensorflow"].nest
        if is_composite(value):  # It cannot be changed, so it is only counted.
            self._copied(nest.flatten(value, expand_composites=True))
        return nest.map_structure(self._copied, value) if nest.is_nested(value) else value

    def _counted(self, array: Array) -> Array:
        self.nbytes += _EACH_ARRAY + array.nbytes
        self.shapes += (array.shape,)
        if array.dtype.kind == "O":
            self.nbytes += sum(map(sys.getsizeof, array.flat))
        return array


class BatchForm:
    """What the batches of one traced step have in common. One of this form needs no new trace."""

    def __init__(self, args: tuple[Any, ...], like: KeptBatch) -> None:
        self._known = like.program, like._arrays, like._shares
        self._shapes, self._nbytes = like.shapes, like.nbytes
        self._kinds: tuple[type, ...] | None = None  # Of a step that takes one tuple of tensors.
        if len(args) == 1 and type(args[0]) is tuple and all(map(_holds_numbers, args[0])):
            self._kinds = tuple(map(type, args[0]))
        self._read = methodcaller("_numpy" if like._shares else "numpy")

    def keep(self, args: tuple[Any, ...]) -> KeptBatch | None:
        """None if they have another form. It runs at every step, so the usual form is spared the
        walk through its arguments."""
        if not self._kinds:
            batch = KeptBatch(self._known[0], (args, {}), *self._known[1:])
            return batch if batch.shapes == self._shapes else None
        if len(args) != 1 or type(args[0]) is not tuple or tuple(map(type, args[0])) != self._kinds:
            return None
        arrays = tuple(map(self._read, args[0]))
        if tuple(map(_shape_of, arrays)) != self._shapes:
            return None
        batch = object.__new__(KeptBatch)
        batch.program, batch._arrays, batch._shares = self._known
        batch.arguments, batch.result = ((arrays,), {}), None
        batch.shapes, batch.nbytes, batch.edits = self._shapes, self._nbytes, {}
        return batch


def _holds_numbers(value: Any) -> bool:
    is_tensor = type(value).__name__ == "EagerTensor"
    return bool(is_tensor and value.shape.rank and value.dtype.name != "string")


def makes_own_batches(data: Any) -> bool:
    """Whether each batch of this input to `fit` has memory of its own. Another may be a slice that
    keeps far more alive, or a buffer that a generator fills again."""
    while is_a(data, "DatasetV2"):
        if type(data).__name__.endswith("BatchDataset"):
            return True
        passes_on = type(data).__name__.lstrip("_").removesuffix("Dataset") in _PASSING_ON
        data = data._inputs()[0] if passes_on else None
    return False


def is_composite(value: Any) -> bool:
    return type(value).__name__ in ("RaggedTensor", "SparseTensor")


def reported_in(result: Any) -> Any:
    """The scalar in a step's result that is most likely its loss, or None."""
    if isinstance(result, (dict, Mapping)):
        result = result["loss"] if "loss" in result else list(result.values())
    if isinstance(result, (tuple, list)):
        return next((found for found in map(reported_in, result) if found is not None), None)
    is_tensor = isinstance(result, sys.modules["tensorflow"].Tensor)
    return result if is_tensor and result.dtype.is_floating and result.shape.rank == 0 else None
