"""Hooks that hand each batch of a training step to a keeper. They add no op to any graph."""

import sys
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from slotviz.core.interfaces import Host
from slotviz.core.replay import Keeper
from slotviz.sources.keras.optimizers.probe import is_probing
from slotviz.sources.keras.optimizers.tree import Node
from slotviz.sources.keras.replay import handles
from slotviz.sources.keras.replay.batches import (
    BatchForm,
    KeptBatch,
    makes_own_batches,
    reported_in,
)
from slotviz.sources.keras.replay.handles import key_of
from slotviz.sources.keras.replay.programs import Program, keras_owner
from slotviz.sources.keras.replay.python_state import PythonState, holders
from slotviz.sources.keras.replay.samples import FitArrays
from slotviz.sources.keras.replay.tee import Tee
from slotviz.sources.keras.replay.variables import StepVariables
from slotviz.sources.keras.subject import Subject
from slotviz.sources.keras.tracking.compiled import function_classes, trace_count, traces_of
from slotviz.sources.patches import Call, Finish, Patches, Steps
from slotviz.sources.tensorflow.dataflow import flatten_function
from slotviz.sources.tensorflow.journal import is_tracing
from slotviz.sources.tensorflow.private import from_tensorflow
from slotviz.sources.tensorflow.tensors import is_a, is_framework_class, raw

_SHOWS = "steps to replay"
_WORKS = "Replay needs TensorFlow's eager mode, and one device."
_SESSION = f"Training in a session cannot be replayed. {_WORKS}"
_STRATEGY = f"Training under a distribution strategy cannot be replayed. {_WORKS}"
_BACKEND = "Training on {} cannot be replayed. Set KERAS_BACKEND to tensorflow."
_ITERATOR = (
    "This training step cannot be replayed, since it fetches its batches itself. Have a "
    "tf.function take one batch as its arguments, or give fit a dataset that stays on the host."
)


def refusal_for(subject: Subject) -> str:
    """Why the subject's training can never be replayed. It is empty if it may be."""
    if subject.in_session:
        return _SESSION
    is_keras3 = is_a(subject.model, "Operation") or is_a(subject.optimizer, "BaseOptimizer")
    backend = sys.modules["keras"].config.backend() if is_keras3 else "tensorflow"
    if backend != "tensorflow":
        return _BACKEND.format(backend)
    weights = (raw(entry.variable) for entry in subject.model_variables())
    return _STRATEGY if any(is_a(each, "DistributedVariable") for each in weights) else ""


@dataclass(eq=False)
class _Role:
    """What a `tf.function` does to the subject: it trains it, or it writes these variables."""

    traces: int = -1
    known: int = -1  # How many variables were known then.
    program: Program | None = None
    is_kept: bool = False
    writes: set[int] = field(default_factory=set)
    counters: frozenset[int] = frozenset()  # Of the optimizers that it updates.


class _Steady(NamedTuple):
    """The step of a running `fit`, and the form of its latest batch."""

    function: Any
    form: BatchForm


class _Turn:
    """One call of a function, as far as it is known to be a training step."""

    is_step = is_wanted = False
    batch: KeptBatch | None = None


class KeepingHooks:
    """Follows every `tf.function`, to keep the calls that train, and notice what else assigns."""

    def __init__(
        self, host: Host, subject: Subject, variables: StepVariables, keeper: Keeper
    ) -> None:
        self._host, self._subject, self._variables, self._keeper = host, subject, variables, keeper
        self._patches, self._eager = Patches(host), Patches(host)
        self._roles: weakref.WeakKeyDictionary[Any, _Role] = weakref.WeakKeyDictionary()
        self._arrays: FitArrays | None = None
        self._held_arrays: FitArrays | None = None
        self._tee: Tee | None = None
        self._steady: _Steady | None = None
        self._is_fitting = False
        self._is_taking = False  # Whether the tee may hold batches that have not been kept.
        self._eager_program: Program | None = None
        self._sees_assignments = self._shares_batches = False
        self._had_turn: frozenset[int] = frozenset()

    def hook(self) -> None:
        if refusal := refusal_for(self._subject):
            return self._keeper.refuse(refusal)
        around, model = self._patches.around, self._subject.model
        around(
            function_classes()[0], "__call__", self._calling, _SHOWS, shortcut=self._keep_at_once
        )
        if is_a(model, "Model"):
            kinds = [k for k in type(model).__mro__ if is_framework_class(k) and "fit" in vars(k)]
            around(kinds[0], "fit", self._fitting, "the indices of samples")
            around(model, "compile", self._compiling, _SHOWS)
            self._hook_eager_step()
            if given := _running_fit(model):  # A callback attaches within it.
                self._see_fit(given)

    def close(self) -> None:
        """What has been kept stays, but holds on to nothing of the user's."""
        self._patches.undo()
        self._eager.undo()
        self._forget_functions()

    def _forget_functions(self) -> None:
        for role in list(self._roles.values()):
            if role.program:
                role.program.held = None
        self._roles.clear()
        self._tee = self._eager_program = self._steady = None

    def _hook_eager_step(self) -> None:
        self._eager.undo()
        if (
            getattr(model := self._subject.model, "optimizer", None) is not None
            and model.run_eagerly
        ):
            self._eager.around(model, "train_step", self._stepping_eagerly, _SHOWS)

    def _compiling(self, call: Call) -> Steps:
        yield
        if call.target is self._subject.model:
            self._keeper.forget("the model has been compiled again")
            self._forget_functions()
            self._variables.clear()
            self._hook_eager_step()

    def _fitting(self, call: Call) -> Steps:
        if call.target is not self._subject.model:
            return
        self._see_fit(dict(zip("xy", call.args, strict=False)) | call.kwargs)
        self._is_fitting = True
        call.ensure(partial(self._end_fit, call))
        yield

    def _see_fit(self, given: Mapping[str, Any]) -> None:
        self._steady = None  # A callback may start one `fit` within another.
        if self._held_arrays:
            self._held_arrays.hold(False)
        arrays = self._arrays = self._held_arrays = FitArrays.of(given.get("x"), given.get("y"))
        if self._keeper.reserve(arrays.nbytes if arrays else 0) and arrays:
            arrays.hold(True)
        # Keras gathers each batch of an array anew.
        self._shares_batches = arrays is not None or makes_own_batches(given.get("x"))

    def _end_fit(self, call: Call) -> None:
        if self._steady and not call.has_result:  # Nobody knows how far its last step has come.
            self._variables.is_disturbed = True
        self._steady, self._is_fitting = None, False
        self._arrays, self._shares_batches = None, False
        self._drop_unkept()
        if self._tee:
            self._tee.release()

    def _drop_unkept(self) -> None:
        """An interrupt may have come between a step and the keeping of its batches."""
        if self._is_taking and self._tee:
            self._variables.is_disturbed = True
            self._tee.taken()
        self._is_taking = False

    def _stepping_eagerly(self, call: Call) -> Steps:
        if is_tracing() or is_probing() or (root := self._subject.tree()) is None:
            return
        if self._eager_program is None and all(leaf.adapter.built for leaf in root.leaves()):
            self._eager_program = self._program(call.target, root)
            self._variables.include(self._subject, ())
        if self._eager_program and self._keeper.begin_call():
            batch = self._keep(self._eager_program, (call.args, call.kwargs))
            yield
            self._variables.take_edits()  # The step has made these assignments itself.
            self._variables.is_disturbed = False
            self._end(call, batch)

    def _keep_at_once(self, function: Any, args: tuple[Any, ...]) -> Finish | None:
        if (steady := self._steady) is None or function is not steady.function:
            return None
        if (batch := steady.form.keep(args)) is None:
            return None
        if self._keeper.begin_call():
            self._keeper.add(batch)
        return batch.take_loss

    def _calling(self, call: Call) -> Steps:
        function = call.target
        if is_tracing() or self._host.is_working() or is_probing():
            return
        role = self._roles.get(function) or self._roles.setdefault(function, _Role())
        tee, turn = self._tee_for(call, role), _Turn()
        if tee:
            self._drop_unkept()
            self._is_taking = True

        def begin() -> None:
            self._classify(function, role)
            if role.program and role.is_kept:
                turn.is_step, turn.is_wanted = True, self._keeper.begin_call(self._leads(role))
                if turn.is_wanted and not tee:
                    turn.batch = self._keep(role.program, (call.args, call.kwargs))

        if trace_count(function):
            begin()
        else:
            self._before_first_run(call, begin)
        yield
        self._classify(function, role)
        for data in tee.taken() if tee else ():
            if turn.is_wanted and role.program:
                turn.batch = self._keep(role.program, ((data,), {}))
        self._is_taking &= not tee
        if turn.is_step:
            self._end(call, turn.batch)
            if not tee and role.program and turn.batch:
                self._note_steady(call, role.program, turn.batch)
        else:
            self._variables.touch(role.writes)
            self._variables.is_disturbed |= role.program is not None

    def _note_steady(self, call: Call, program: Program, batch: KeptBatch) -> None:
        has_loss = type(call.result) is dict and call.result.get("loss") is batch.result
        if self._is_fitting and program.model is self._subject.model and has_loss:
            self._steady = _Steady(call.target, BatchForm(call.args, batch))

    def _leads(self, role: _Role) -> bool:
        """Whether a call begins an update. As in the ledger, it does if its optimizer has already
        had its turn in the latest one."""
        leads = not (self._had_turn and role.counters) or bool(self._had_turn & role.counters)
        self._had_turn = role.counters if leads else self._had_turn | role.counters
        return leads

    def _keep(self, program: Program, arguments: Any) -> KeptBatch:
        shares = self._shares_batches and program.is_keras
        self._keeper.add(batch := KeptBatch(program, arguments, self._arrays, shares))
        return batch

    def _end(self, call: Call, batch: KeptBatch | None) -> None:
        if call.has_result and batch:
            batch.result = reported_in(call.result)
        elif not call.has_result and not isinstance(sys.exc_info()[1], _out_of_data()):
            self._variables.is_disturbed = True  # Nobody knows how far the step has come.

    def _before_first_run(self, call: Call, begin: Any) -> None:
        """The first call may create the slots. They exist once it is traced, and before it runs."""
        patches = Patches(self._host)

        def running(inner: Call) -> Steps:
            if not is_tracing() and any(inner.target is each for each in traces_of(call.target)):
                patches.undo()
                begin()
            yield

        call.ensure(patches.undo)
        patches.around(function_classes()[1], "_call_flat", running, _SHOWS)

    def _tee_for(self, call: Call, role: _Role) -> Tee | None:
        """Gives Keras' step another iterator, if it takes one."""
        iterator: Any = call.args[0] if call.args else None
        if type(iterator).__name__ != "OwnedIterator" or not (role.is_kept or role.traces < 1):
            return None
        if role.is_kept and self._tee and (passing := self._tee.known(iterator)):
            call.args = (passing, *call.args[1:])
            return self._tee
        if keras_owner(call.target) is not self._subject.model or not _is_on_host(iterator):
            return None
        if self._tee is None or self._tee.spec != iterator.element_spec:
            self._tee = self._host.work(partial(Tee, iterator.element_spec))
        if (tee := self._tee) and (passing := self._host.work(partial(tee.of, iterator))):
            call.args = (passing, *call.args[1:])
            return tee
        return None

    def _classify(self, function: Any, role: _Role) -> None:
        count, known = trace_count(function), len(self._variables.handles)
        if role.traces == count and (role.program or role.known == known):
            return
        role.traces, role.known = count, known
        traces = traces_of(function)
        captured = [handle for trace in traces for handle in handles.variables_of(trace)]
        keys = set(map(id, captured))
        if refusal := keys and refusal_for(self._subject):  # The model may be built only now.
            return self._keeper.refuse(refusal)
        if not keys or (root := self._subject.tree()) is None:
            return
        weights = [entry.variable for entry in self._subject.model_variables()]
        counters = [node.adapter.counter for node in root.walk()]
        role.counters = frozenset(key_of(each) for each in counters if each is not None) & keys
        if not role.counters and keys.isdisjoint([*self._variables.handles, *map(key_of, weights)]):
            return
        if root.is_group or not role.counters:  # The journal reads all of a group's counters.
            ops = (op for trace in traces for op in flatten_function(trace))
            role.writes = handles.written_by(ops)
            role.counters &= role.writes
            trained = (key_of(each) for each in weights if each.trainable)
            if not role.counters and role.writes.isdisjoint(trained):
                return
        self._adopt(function, role, root, captured)

    def _adopt(self, function: Any, role: _Role, root: Node, captured: list[Any]) -> None:
        """Takes a function on as a training step, or again after it has been traced anew."""
        tf, owner = sys.modules["tensorflow"], keras_owner(function)
        role.program = role.program or self._program(owner or function, root)
        inputs = [tf.nest.flatten(t.structured_input_signature) for t in traces_of(function)]
        feeds = [spec for specs in inputs for spec in specs if _is_feed(spec)]
        is_teed = owner is self._subject.model and self._tee is not None
        role.is_kept = is_teed or not feeds
        if not role.is_kept:
            return self._keeper.refuse(_ITERATOR)
        inputs = [tf.nest.flatten(self._tee.spec)] if feeds and self._tee else inputs
        role.program.signatures = [list(filter(_is_tensor_spec, specs)) for specs in inputs]
        self._variables.include(self._subject, captured)

    def _program(self, holder: Any, root: Node) -> Program:
        if not self._sees_assignments:
            self._sees_assignments, around = True, self._patches.around
            kind = from_tensorflow("ResourceVariable")
            for name in ("assign", "assign_add", "assign_sub"):
                around(kind, name, self._assigning, _SHOWS, self._is_no_edit)
            around(sys.modules["tensorflow"].train.Checkpoint, "read", self._restoring, _SHOWS)
        model = holder if is_a(holder, "Model") else self._subject.model
        return Program(holder, PythonState(holders(model, root)))

    def _is_no_edit(self, variable: Any) -> bool:
        return id(getattr(variable, "_handle", None)) not in self._variables.handles or is_tracing()

    def _assigning(self, call: Call) -> Steps:
        if not self._is_no_edit(call.target):
            self._variables.touch([key_of(call.target)])
        yield

    def _restoring(self, call: Call) -> Steps:
        self._variables.is_disturbed = True
        yield


def _running_fit(model: Any) -> dict[str, Any]:
    """The data of Keras' `fit`, if that is on the stack."""
    for frame, _ in traceback.walk_stack(None):
        is_keras = str(frame.f_globals.get("__name__")).startswith(("keras", "tf_keras"))
        if is_keras and frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return {name: frame.f_locals.get(name) for name in "xy"}
    return {}


def _out_of_data() -> type[Exception]:
    return sys.modules["tensorflow"].errors.OutOfRangeError


def _is_on_host(iterator: Any) -> bool:
    return "GPU" not in str(iterator._iterator_resource.device)


def _is_feed(spec: Any) -> bool:
    return type(spec).__name__.endswith(("IteratorSpec", "DatasetSpec"))


def _is_tensor_spec(spec: Any) -> bool:
    return type(spec).__name__ in ("TensorSpec", "RaggedTensorSpec", "SparseTensorSpec")
