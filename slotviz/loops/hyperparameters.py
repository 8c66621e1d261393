"""Keeping the hyperparameters on show current, and knowing which a compiled step has missed."""

from dataclasses import replace
from typing import Any

import numpy as np

from slotviz.history.history import History
from slotviz.optimizers.formulas import UNKNOWN
from slotviz.optimizers.subject import Subject
from slotviz.optimizers.tree import Node

_NOTICE = "hyperparameters"
Settings = dict[str, Any]


class Hyperparameters:
    """Tracing turns a plain Python value into a constant, so a later change has no effect."""

    def __init__(self, subject: Subject, history: History) -> None:
        self._subject, self._history = subject, history
        self.forget()

    def forget(self) -> None:
        """The next step may be eager, traced anew, or of a function traced before slotviz came."""
        self._fixed: dict[int, Settings] | None = None  # By the optimizer's id.
        self._saw_trace, self._since = False, self._history.position

    def rule_ran(self, is_traced: bool) -> None:
        self._fixed = _plain_settings(self._subject.tree()) if is_traced else {}
        self._saw_trace = is_traced

    def in_use(self, node: Node) -> Settings:
        """The values that training uses, where they may not be those that the optimizer has."""
        changed = self._changed(node)
        return changed if self._saw_trace else dict.fromkeys(changed, UNKNOWN)

    def read(self, root: Node | None) -> None:
        history, text = self._history, self._subject.setting_text
        if self._fixed is None and history.position > self._since:
            self._fixed = _plain_settings(root)
        infos, changes = [], []
        for node, info in zip(
            root.walk() if root else (), self._subject.describe(root), strict=True
        ):
            texts = dict(info.hyperparameters)
            for name, was in self._changed(node).items() if self._saw_trace else ():
                now = texts.get(name) or text(node.adapter.state.get(name))
                texts[name] = f"{now} (traced as {text(was)})"
                changes.append(f"{name} from {text(was)} to {now}")
            infos.append(replace(info, hyperparameters=tuple(texts.items())))
        history.optimizers = tuple(infos)
        if changes:
            history.notices[_NOTICE] = (
                f"Changed since the step was traced: {', '.join(changes)}. A compiled step keeps "
                "the old value. Compile the model again (or define the tf.function again) to "
                "apply it."
            )
        else:
            history.notices.pop(_NOTICE, None)

    def _changed(self, node: Node) -> Settings:
        """The earlier value of each that has changed."""
        fixed = (self._fixed or {}).get(id(node.adapter.optimizer))
        if not fixed:
            return {}
        now = node.adapter.state | node.adapter.hyperparameters()
        return {name: was for name, was in fixed.items() if _differs(now.get(name), was)}


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, np.number))


def _differs(now: Any, was: Any) -> bool:
    if not _is_plain(now):
        return was is not None  # Else it is no setting, but something that was made late.
    return now is not was and bool(now != was)


def _plain_settings(root: Node | None) -> dict[int, Settings]:
    """The learning rate is left out: `RateWatch` holds it against the applied one."""
    found = {}
    for adapter in (node.adapter for node in (root.walk() if root else ())):
        unset = {n: None for n, value in adapter.state.items() if value is None and n[0] != "_"}
        settings = unset | adapter.hyperparameters()
        settings.pop("learning_rate", None)
        found[id(adapter.optimizer)] = {n: v for n, v in settings.items() if _is_plain(v)}
    return found
