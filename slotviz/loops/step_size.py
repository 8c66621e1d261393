"""The measured size of one update, from a fixed sample of the weights before and after."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slotviz.optimizers.subject import Subject
from slotviz.state.layout import Array, Tensor
from slotviz.state.summary import SAMPLE_SIZE, sample_indices


def sample(tensor: Tensor) -> Array:
    size = math.prod(tensor.shape)
    if size <= SAMPLE_SIZE:
        return np.array(tensor, np.float64).ravel()
    picked = tensor[np.unravel_index(sample_indices(size, SAMPLE_SIZE), tensor.shape)]
    return np.asarray(picked, np.float64)


class StepMeasure:
    def __init__(self, subject: Subject, variables: Sequence[Any], position: int) -> None:
        self.position = position
        self._subject, self._variables = subject, variables
        self._before = [(math.prod(t.shape), sample(t)) for t in subject.read(variables)]

    def rms_change(self, trained: Sequence[Any]) -> float | None:
        """Over the variables in `trained`, each weighted by its full size."""
        wanted, squares, total = set(map(id, trained)), 0.0, 0
        tensors = self._subject.read(self._variables)
        for variable, (size, before), tensor in zip(
            self._variables, self._before, tensors, strict=True
        ):
            if size and id(variable) in wanted:
                with np.errstate(all="ignore"):
                    squares += size * float(np.mean(np.square(sample(tensor) - before)))
                total += size
        return math.sqrt(squares / total) if total else None
