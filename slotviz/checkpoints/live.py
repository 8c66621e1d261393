"""A live model or session, described as a checkpoint would be."""

import re
from typing import Any

import numpy as np

from slotviz.checkpoints import saver
from slotviz.optimizers import meanings
from slotviz.optimizers.models import containers
from slotviz.optimizers.schedules import rate_reader
from slotviz.optimizers.session_subject import SessionSubject
from slotviz.optimizers.subject import Subject
from slotviz.optimizers.tensors import dtype_name, identity, is_a, is_real, is_variable, shape_of
from slotviz.optimizers.tree import Node, read_counter
from slotviz.state.catalog import VALUE, WEIGHT
from slotviz.state.contents import Contents, Entry, Stored


def contents_of(subject: Subject) -> Contents:
    """Values are read when asked for, so this follows training."""

    def stored(variable: Any) -> Stored:
        return Stored(
            shape_of(variable), dtype_name(variable), lambda: subject.copies([variable])[0]
        )

    model, root = subject.model, subject.tree()
    contents = Contents(getattr(model, "name", "variables" if model else "session"), is_file=False)
    if isinstance(subject, SessionSubject) and model is None and root is None:
        variables = list(filter(is_real, subject.session.graph.get_collection("variables")))
        ready = subject.readable(variables)
        tensors = {v.op.name: stored(v) for v in variables if identity(v) in ready}
        return saver.by_name(contents, tensors, subject.session.graph.as_graph_def())

    inventory = subject.inventory()
    walked = {entry.path: entry for entry in subject.model_variables()}
    for variable in inventory.catalog.variables:
        pieces = {
            q.name: stored(inventory.variables[variable.path, q.name]) for q in variable.quantities
        }
        if VALUE in pieces:
            unproved = variable.quantities[0].meaning is meanings.UNOWNED
            (contents.unowned if unproved else contents.state)[variable.name] = pieces[VALUE]
            continue
        found = walked[variable.path]
        weight, trainable = pieces.pop(WEIGHT), bool(found.variable.trainable)
        contents.entries.append(
            Entry(
                variable.layers,
                variable.name,
                weight,
                pieces,
                found.classes,
                found.axes,
                trainable,
                variable.note,
            )
        )
        contents.meanings |= {
            quantity.name: quantity.meaning for quantity in variable.quantities[1:]
        }
    # A model can be compiled, so its lack of slots is a fact about it.
    contents.holds_optimizer = root is not None or is_a(model, "Model")
    parts = [] if model is None or isinstance(model, list) else list(containers(model))
    waiting = [
        name for part in parts if not getattr(part, "built", False) for name in _deferred(part)
    ]
    contents.pending_weights = any("optimizer" not in name for name in waiting)
    if root is None:
        contents.pending_slots = any("optimizer" in _deferred(part) for part in parts[:1])
    else:
        _add_optimizer(contents, subject, root, inventory.optimizers[-1].hyperparameters)
    return contents


def _deferred(value: Any) -> list[str]:
    """What a `tf.train.Checkpoint` has kept back until this object creates it."""
    kept = ("_self_unconditional_deferred_dependencies", "_deferred_slot_restorations")
    return [
        name for each in kept for name, waiting in (vars(value).get(each) or {}).items() if waiting
    ]


def _add_optimizer(contents: Contents, subject: Subject, root: Node, settings: Any) -> None:
    leaves = [leaf.adapter for leaf in root.leaves()]
    contents.pending_slots = any(
        (not a.built or a.counter is None) and _deferred(a.optimizer) for a in leaves
    )
    contents.step = current_step(subject, root)
    contents.batches = contents.step
    if len(leaves) == 1 and leaves[0].batches_per_update > 1:
        contents.batches = int(subject.scalar(leaves[0].counter))
    contents.learning_rate = current_rate(subject, root)
    if len(leaves) == 1:
        contents.optimizer = leaves[0].class_name
        contents.config = {name: _parsed(text) for name, text in settings}


def _parsed(text: str) -> Any:
    if re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", text):
        return float(text)
    return {"True": True, "False": False}.get(text, text)


def current_step(subject: Subject, root: Node) -> int | None:
    counters = [node.adapter.counter for node in root.walk() if node.adapter.counter is not None]
    if not counters and isinstance(subject, SessionSubject) and subject.session:
        steps = subject.session.graph.get_collection("global_step")[:1]
        return (
            int(subject.scalar(steps[0]))
            if steps and identity(steps[0]) in subject.readable(steps)
            else None
        )
    if not set(map(identity, counters)) <= subject.readable(counters):
        return None
    if not counters and is_a(root.leaves()[0].adapter.optimizer, "OptimizerV2"):
        return 0  # It creates its counter at the first step.
    return read_counter(root, subject.scalar)


def current_rate(subject: Subject, root: Node) -> float | None:
    """The rate that the optimizer reports for its next update. None if there are several."""
    adapter, *others = (leaf.adapter for leaf in root.leaves())
    setting, counter = adapter.rate_setting, adapter.counter
    in_session = isinstance(subject, SessionSubject)
    has_value = is_variable(setting) and identity(setting) in subject.readable([setting])
    evaluable = is_a(setting, "LearningRateSchedule") and not in_session
    if others or not (isinstance(setting, (int, float)) or has_value or evaluable):
        return None
    count = (
        subject.scalar(counter)
        if counter is not None and identity(counter) in subject.readable([counter])
        else 0
    )
    reader, _ = rate_reader(adapter, subject.scalar)
    return float(reader.read(np.array([int(count)]))[0]) if reader else None
