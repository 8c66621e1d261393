"""Noticing when a learning rate is set, and what the optimizer then says that it is."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from slotviz.core import events
from slotviz.core.interfaces import Host
from slotviz.core.layout import Array
from slotviz.core.rates import CHECKPOINT, NOT_READ, SCHEDULE, USER_CODE
from slotviz.core.series import rate_key
from slotviz.sources.keras.optimizers.keras3 import Keras3
from slotviz.sources.keras.optimizers.probe import is_probing
from slotviz.sources.keras.optimizers.schedules import (
    RateReader,
    rate_reader,
    rescaled,
    setting_fingerprint,
)
from slotviz.sources.keras.optimizers.tree import Node
from slotviz.sources.keras.subject import Subject
from slotviz.sources.keras.tracking.rate_labels import RateLabels
from slotviz.sources.patches import Call, Patches, Steps
from slotviz.sources.tensorflow.journal import in_function
from slotviz.sources.tensorflow.tensors import is_a, is_variable, raw

# A subclass with any of these may apply another rate than its setting on purpose.
_RATE_RULE = ("_decayed_lr", "_get_current_learning_rate", "_prepare", "learning_rate", "lr")
_SHOWS = "the authors of changes to the learning rate"
Put = Callable[[events.RateEvent], None]


class RateSetting:
    """One optimizer's learning rate as it is set, which may not be the one that is applied."""

    def __init__(self, subject: Subject, leaf: Node) -> None:
        self._subject, self.adapter, self.name = subject, leaf.adapter, rate_key(leaf.line).name
        self._fingerprint, self._unread = setting_fingerprint(self.adapter), self._unread_rate()
        self.value = self._read()
        self._reader: tuple[RateReader | None] | None = None
        self.peak: tuple[int, float] | None = None  # A step, and the highest rate before it.

    @property
    def reader(self) -> RateReader | None:
        """For a rate that depends on the counter alone."""
        if self._reader is None:
            found, in_session = None, self._subject.in_session
            try:
                if is_a(self.adapter.rate_setting, "LearningRateSchedule") and not in_session:
                    found = rate_reader(self.adapter, self._subject.scalar)[0]
            except Exception:  # It fails once.
                self._reader = (None,)
                raise
            self._reader = (found if found and found.pure else None,)
        return self._reader[0]

    def counters(self, steps: Array) -> Array:
        """What the schedule is asked for at these updates."""
        return (steps + 1) * self.adapter.batches_per_update - 1

    def rescaled(self, rates: Array, steps: Array) -> Array:
        return rescaled(self.adapter, rates, self.counters(steps))

    def reported(self, steps: Array) -> Array | None:
        if self.adapter.overrides((*self.adapter.update_rule, *_RATE_RULE)):
            return None
        counters = self.counters(steps)
        if self.value is not None:
            rates = self.adapter.decayed(np.full(len(steps), self.value), counters)
            return self.rescaled(rates, steps)
        return self.rescaled(self.reader.read(counters), steps) if self.reader else None

    def found(self) -> events.RateFound:
        setting = self.adapter.rate_setting
        is_fixed = is_variable(setting) or isinstance(setting, (int, float)) or setting is None
        steps = np.arange(2)
        first, second = self.rescaled(self.adapter.decayed(np.ones(2), steps), steps)
        changed_by = USER_CODE if is_fixed and first == second else SCHEDULE
        return events.RateFound(self.name, changed_by, self.adapter.built)

    def look(self, put: Put, author: Callable[[], str] | None) -> None:
        """Reports any change. With no `author`, compiled code may have made it, at any step."""
        before, value = self.value, self._read()
        fingerprint, unread = setting_fingerprint(self.adapter), self._unread_rate()
        moved = before is not None and value is not None and not _is_close(before, value)
        # OptimizerV2 turns its number into a variable at the first step, which changes nothing.
        replaced = fingerprint != self._fingerprint and (moved or before is None or value is None)
        by = author or (lambda: USER_CODE)
        if unread is not None and unread != self._unread:
            put(events.RateIgnored(self.name, by(), unread, NOT_READ))
        if replaced:
            self._reader = self.peak = None
            put(self.found())
        if replaced or (moved and author):
            put(events.RateSet(self.name, by(), before, value))
        elif moved:
            put(events.RateDrifted(self.name))
        self._fingerprint, self.value, self._unread = fingerprint, value, unread

    def _read(self) -> float | None:
        setting = self.adapter.rate_setting
        if is_variable(setting):
            return self._subject.number(setting)
        return float(setting) if isinstance(setting, (int, float, np.number)) else None

    def _unread_rate(self) -> float | None:
        rate = self.adapter.state.get("lr") if isinstance(self.adapter, Keras3) else None
        own_rule = self.adapter.overrides(self.adapter.update_rule)
        return float(rate) if isinstance(rate, (float, np.floating)) and not own_rule else None


class RateHooks:
    """Hooks on the ways in which a rate is set, so a step in which nobody sets it costs nothing."""

    def __init__(
        self, host: Host, subject: Subject, root: Node, put: Put, author: Callable[[], str]
    ) -> None:
        self._host, self._put, self._author = host, put, author
        self._patches = Patches(host)
        self.settings = [RateSetting(subject, leaf) for leaf in root.leaves()]
        self.labels = RateLabels(host, subject, root)
        self._hooked: list[Any] = []

    def hook(self) -> None:
        for setting in self.settings:
            self._put(setting.found())
            self._patches.around(setting.adapter.optimizer, "__setattr__", self._setting, _SHOWS)
        if tf := sys.modules.get("tensorflow"):
            self._patches.around(tf.train.Checkpoint, "read", self._loading, _SHOWS)
        self._hook_variables()

    def close(self) -> None:
        self._patches.undo()

    def touched(self, author: Callable[[], str] | None = None) -> None:
        """The code on the stack may have set the rate just now."""
        if not (self._host.is_working() or in_function() or is_probing()):
            self._host.work(partial(self.look, author or self._author))

    def look(self, author: Callable[[], str] | None = None) -> None:
        for setting in self.settings:
            setting.look(self._put, author)
        self._hook_variables()

    def _hook_variables(self) -> None:
        for variable in (setting.adapter.rate_setting for setting in self.settings):
            if is_variable(variable) and not any(variable is each for each in self._hooked):
                for name in ("assign", "assign_add", "assign_sub"):
                    self._patches.around(raw(variable), name, self._setting, _SHOWS)
                self._hooked.append(variable)

    def _setting(self, call: Call) -> Steps:
        name = call.args[0] if call.args and isinstance(call.args[0], str) else "lr"
        if call.method.__name__ != "__setattr__" or name.strip("_") in ("lr", "learning_rate"):
            call.ensure(self.touched)
            yield

    def _loading(self, call: Call) -> Steps:
        call.ensure(partial(self.touched, lambda: CHECKPOINT))
        yield


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))
