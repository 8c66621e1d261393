"""Starting runs, and reading slots without one."""

from collections.abc import Iterable
from typing import Any

from slotviz import options
from slotviz.errors import SlotvizError
from slotviz.history.history import History
from slotviz.loops.collector import Collector
from slotviz.loops.pacing import Pacer
from slotviz.optimizers.subject import Subject
from slotviz.optimizers.tensors import is_a, is_variable, label
from slotviz.run import Run
from slotviz.state.catalog import VALUE, WEIGHT
from slotviz.state.slots import Named, Slots

_attached: list[Run] = []
_latest: list[Run] = []


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    name: str | None = None,
    layers: str | Iterable[str] | None = None,
    every: int | None = None,
    budget: float = 0.01,
    memory: int | str = "256MB",
) -> Run:
    """Attaches to a model and its optimizer. Training itself stays as it is.

    Args:
        model: A Keras model or layer, a `tf.Module` or a list of variables.
        optimizer: By default the model's own, also after a later `compile`.
        name: The run's name. By default the model's.
        layers: Glob patterns on paths. Only the variables that match are watched.
        every: Take a frame each so many steps, whatever that costs.
        budget: Without `every`, the share of training time that watching may take.
        memory: The most that the history may hold. Old frames are thinned to fit.

    Example:
        >>> run = slotviz.watch(model, layers="dense*", every=100)
        >>> model.fit(x, y)
    """
    pacer = Pacer(options.frame_interval(every), options.time_share(budget))
    size = options.memory_bytes(memory)
    subject = Subject(model, optimizer, options.texts("layers", layers))
    if not is_a(model, "Model"):
        subject.require_optimizer()
    subject.require_matches()
    for earlier in attached_runs():
        if earlier._collector.subject.same_pair(subject):
            earlier.detach()
    collector = Collector(
        subject, History(str(name or getattr(model, "name", "variables")), size), pacer
    )
    collector.start()
    run = Run(collector)
    _attached.append(run)
    _latest[:] = [run]
    return run


def current() -> Run:
    """The run that was started last.

    Example:
        >>> slotviz.current().learning_rate
    """
    if not _latest:
        raise SlotvizError("There is no run yet. Start one with slotviz.watch(model) or %slotviz.")
    return _latest[0]


def attached_runs() -> list[Run]:
    """Also lets go of runs whose model is gone."""
    for run in _attached:
        if run._collector.subject.is_gone:
            run.detach()
    _attached[:] = [run for run in _attached if run._collector.history.status != "detached"]
    return _attached[:]


def slots(source: Any, optimizer: Any = None) -> Slots:
    """Copies of an optimizer's slots: a read-only mapping from path to slot name to array.

    It can also be indexed by a variable. A variable without slots maps to an empty mapping,
    and `.state` holds whatever belongs to no variable.

    Example:
        >>> slotviz.slots(model.layers[0], model.optimizer)["dense/kernel"]["velocity"]
    """
    subject = Subject(source, optimizer)
    subject.require_optimizer()
    inventory = subject.inventory()
    keys = [key for key in inventory.variables if key[1] != WEIGHT]
    arrays = dict(
        zip(keys, subject.copies([inventory.variables[key] for key in keys]), strict=True)
    )
    owned, state = {}, {}
    for variable in inventory.catalog.variables:
        path, names = variable.path, [quantity.name for quantity in variable.quantities]
        if names[0] == VALUE:
            state[variable.name] = arrays[path, VALUE]
        else:
            found = {name: arrays[path, name] for name in names[1:]}
            owned[path] = Named(f"slot of {path!r} called", found, variable.note)
    paths = inventory.paths
    return Slots(
        owned,
        Named("optimizer state", state),
        lambda v: paths.get(label(v)) if is_variable(v) else None,
    )
