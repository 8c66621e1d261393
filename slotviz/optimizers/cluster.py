"""Training that is spread over several processes."""

from collections.abc import Iterable
from typing import Any

from slotviz.optimizers.tensors import is_a, raw


def multi_worker_strategy(variables: Iterable[Any]) -> Any:
    """The strategy that keeps these variables in step across several workers, or None."""
    for variable in variables:
        strategy = getattr(raw(variable), "_distribute_strategy", None)
        if is_a(strategy, "CollectiveAllReduceStrategy") and strategy.extended._num_workers > 1:
            return strategy
    return None
