"""Doing a table of jobs: in one call of the kernel, and in NumPy for what that cannot read."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from slotviz.core.layout import Array, Layout, Reducing, Tensor, layout_of
from slotviz.numerics import kernel
from slotviz.numerics.jobs import FINITE, PEAKS, ROW_PEAKS, SAMPLE, SUMMARY, Job, Jobs
from slotviz.numerics.sampling import sample
from slotviz.numerics.summary import summarize
from slotviz.numerics.tables import SummaryTable
from slotviz.numerics.tiles import column_peaks, exact_dtype, row_bands
from slotviz.numerics.workers import thread_count

# In elements. NumPy goes through a larger tensor in bands, where the kernel would need a copy.
_MOST_COPIED = 1 << 22
_THREADED_FROM = 1 << 20
_NO_TABLE = (None,) * 7


class Results(NamedTuple):
    """Where a scan puts what it finds. Columns that were too dear to reduce are NaN."""

    table: SummaryTable | None = None
    samples: Array | None = None
    columns: Array | None = None


def scan(jobs: Jobs, tensors: tuple[Tensor, ...], results: Results) -> None:
    left_out: Container[int] = range(len(tensors))
    if kernel.compiled is not None:
        unread = _scan_compiled(jobs, tensors, results)
        if not unread:
            return
        # Integers and strided arrays are read from a plain copy.
        copies = {
            index: np.array(each, exact_dtype(each.dtype), order="C")
            for index in unread
            if isinstance(each := tensors[index], np.ndarray) and each.size <= _MOST_COPIED
        }
        if copies:
            _scan_compiled(jobs, tuple(map(copies.get, range(len(tensors)))), results)
        left_out = set(unread) - copies.keys()
    with np.errstate(all="ignore"):  # The user's NumPy may be set to raise.
        for job, layout in jobs.listed:
            if job.source in left_out:
                _do(job, layout, tensors[job.source], results)


def is_finite(array: Array) -> bool:
    """In one pass. Without the kernel, a sum that overflows gives False too."""
    jobs, verdict = Jobs(), np.zeros(1)
    job = Job(FINITE, size=array.size, is_wide=array.itemsize > 4, count=1)
    jobs.add(job, layout_of(array.shape))
    scan(jobs, (array,), Results(columns=verdict))
    return bool(verdict[0])


def reduce_units(tensor: Tensor, peaks: bool, are_first: bool) -> Array | None:
    """The largest size, or the sum, over all axes but that of the units: the first or the last."""
    if isinstance(tensor, Reducing):
        return tensor.columns(peaks)
    if not isinstance(tensor, np.ndarray):
        return None  # Too large for every reading.
    matrix = (
        tensor.reshape(len(tensor), -1).T if are_first else tensor.reshape(-1, tensor.shape[-1])
    )
    return column_peaks(matrix).astype(np.float64) if peaks else matrix.sum(0, dtype=np.float64)


def _scan_compiled(jobs: Jobs, tensors: Sequence[object], results: Results) -> list[int]:
    table, samples, columns = results
    threads = thread_count() if jobs.elements >= _THREADED_FROM else 1
    outputs = (samples, columns, *(_NO_TABLE if table is None else table.outputs()))
    return kernel.compiled.scan(kernel.level, threads, tensors, jobs.table, jobs.indices, *outputs)


def _do(job: Job, layout: Layout, tensor: Tensor, results: Results) -> None:
    table, samples, columns = results
    if tuple(tensor.shape) != layout.shape:  # It is one of many in a flat array.
        tensor = tensor[job.start : job.start + job.size].reshape(layout.shape)
        tensor = np.asarray(tensor, np.float64 if job.is_wide else np.float32)
    if job.kind == SUMMARY:
        assert table is not None
        table.put(job.row, summarize(tensor, layout, table.plan.cells))
    elif job.kind == SAMPLE:
        assert samples is not None
        samples[job.at : job.at + job.count] = sample(tensor, layout).ravel()
    elif job.kind == FINITE:
        assert columns is not None
        columns[job.at] = _has_finite_sum(tensor)
    else:
        assert columns is not None
        found = reduce_units(tensor, job.kind in (PEAKS, ROW_PEAKS), job.kind >= ROW_PEAKS)
        columns[job.at : job.at + job.count] = np.nan if found is None else found


def _has_finite_sum(tensor: Tensor) -> bool:
    """A sum that overflows gives a false alarm, which costs one frame."""
    if isinstance(tensor, np.ndarray):
        return math.isfinite(tensor.sum(dtype=np.float32 if tensor.itemsize < 4 else None))
    if isinstance(tensor, Reducing):
        return bool(np.isfinite(tensor.columns(peaks=False)).all())
    return all(_has_finite_sum(band) for _, band in row_bands(tensor))
