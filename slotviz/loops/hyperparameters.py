"""Keeping the hyperparameters on show current, and telling which a compiled step has missed."""

from dataclasses import replace

from slotviz.history.history import History
from slotviz.optimizers.subject import Subject
from slotviz.optimizers.tree import Node
from slotviz.state.catalog import OptimizerInfo

_NOTICE = "hyperparameters"
Settings = dict[tuple[int, str], str]  # By an optimizer's place among its wrappers, and name.


class Hyperparameters:
    """Tracing turns a plain Python number into a constant, so a later change has no effect."""

    def __init__(self, subject: Subject, history: History) -> None:
        self._subject, self._history = subject, history
        self._traced: Settings | None = {}  # None from a trace until the next read.

    def traced(self) -> None:
        self._traced = None

    def forget_trace(self) -> None:
        """Nothing is claimed of a step whose tracing was not seen: it may well be eager."""
        self._traced = {}

    def read(self, root: Node | None) -> None:
        infos, history = self._subject.describe(root), self._history
        if self._traced is None:
            self._traced = _plain_settings(root, infos)
        now = {
            (at, name): text for at, info in enumerate(infos) for name, text in info.hyperparameters
        }
        missed = {key: was for key, was in self._traced.items() if now.get(key, was) != was}
        history.optimizers = tuple(_noted(info, place, missed) for place, info in enumerate(infos))
        if not missed:
            history.notices.pop(_NOTICE, None)
            return
        changes = (f"{key[1]} from {was} to {now[key]}" for key, was in missed.items())
        history.notices[_NOTICE] = (
            f"Changed since the step was traced: {', '.join(changes)}. A compiled step keeps the "
            "old value. Compile the model again (or define the tf.function again) to apply it."
        )


def _plain_settings(root: Node | None, infos: tuple[OptimizerInfo, ...]) -> Settings:
    """The learning rate is left out: `RateWatch` holds it against the applied one."""
    found = {}
    for place, (node, info) in enumerate(zip(root.walk() if root else (), infos, strict=True)):
        values = node.adapter.hyperparameters()
        for name, text in info.hyperparameters:
            if name != "learning_rate" and isinstance(values.get(name), (int, float)):
                found[place, name] = text
    return found


def _noted(info: OptimizerInfo, place: int, missed: Settings) -> OptimizerInfo:
    texts = tuple(
        (name, f"{text} (traced as {missed[place, name]})" if (place, name) in missed else text)
        for name, text in info.hyperparameters
    )
    return replace(info, hyperparameters=texts)
