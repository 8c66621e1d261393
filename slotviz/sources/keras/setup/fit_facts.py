"""What the arguments of `fit` say about its data. Only arrays are read: iterating anything else
could use it up, or change its order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.setup import BadValues, FitFacts, Spread
from slotviz.numerics import batches
from slotviz.numerics.scans import is_finite
from slotviz.sources.tensorflow.tensors import is_a

_ROWS, _ELEMENTS, _MOST_SCANNED = 256, 128, 50_000_000


def fit_facts(arguments: Mapping[str, Any], callbacks: Sequence[Any]) -> FitFacts:
    facts = FitFacts(
        restores_best=any(
            is_a(each, "EarlyStopping") and each.restore_best_weights for each in callbacks
        ),
        saves_best=any(is_a(each, "ModelCheckpoint") and each.save_best_only for each in callbacks),
    )
    x, y = (_as_array(arguments.get(name)) for name in "xy")
    if x is None or len(x) < 2:
        return facts
    given, share = arguments.get("validation_data"), arguments.get("validation_split") or 0
    held_out = [_as_array(each) for each in given[:2]] if isinstance(given, (list, tuple)) else []
    if is_split := bool(share) and given is None:
        end = int(len(x) * (1 - share))
        held_out = [x[end:], None if y is None else y[end:]]
        x, y = x[:end], None if y is None else y[:end]
    other_x, other_y = (*held_out, None, None)[:2]
    with np.errstate(all="ignore"):
        labels = [_sample(each) for each in (y, other_y) if each is not None and each.ndim < 3]
        is_alike = len(labels) == 2 and labels[0].shape[1] == labels[1].shape[1]
        return replace(
            facts,
            rows=len(x),
            has_short_batch=bool(len(x) % (arguments.get("batch_size") or 32)),
            bad_values=_bad_values("x", x) or _bad_values("y", y),
            splits_off_validation=is_split,
            inputs=None if other_x is None else _spread(x),
            validation_inputs=None if other_x is None else _spread(other_x),
            label_shift=batches.label_shift(*labels) if is_alike else 0.0,
        )


def _as_array(value: Any) -> Array | None:
    if type(value).__module__.startswith("pandas"):
        # Converting a large table would copy it.
        value = value.to_numpy() if value.size <= _MOST_SCANNED // 10 else None
    # A memory-mapped array is of a subclass, and reading it could take minutes.
    is_plain = type(value) is np.ndarray and value.dtype.kind in "biuf"
    return value if is_plain and value.ndim and value.size else None


def _sample(array: Array) -> Array:
    rows = array[np.linspace(0, len(array) - 1, min(len(array), _ROWS)).astype(int)]
    return rows.reshape(len(rows), -1)


def _spread(array: Array) -> Spread:
    rows = _sample(array[:: max(1, array[0].size // 4096)])
    return batches.spread_of([rows[:, :: max(1, rows.shape[1] // _ELEMENTS)]], array.shape[1:])


def _bad_values(name: str, array: Array | None) -> BadValues | None:
    if array is None or array.dtype.kind != "f" or array.size > _MOST_SCANNED:
        return None
    if is_finite(array) or not (bad := ~np.isfinite(array)).any():
        return None
    first = np.unravel_index(int(bad.argmax()), bad.shape)
    return BadValues(name, int(bad.sum()), tuple(map(int, first)))
