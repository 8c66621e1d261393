"""What the tests of `slotviz.check` share."""

import inspect

import slotviz
from tests.generations.native import native_base
from tests.generations.old_style import HOSTS

HOST = HOSTS[0]
Native, optimizers, Compat = native_base(HOST), HOST.optimizers, slotviz.compat.OptimizerV2


class Forgets(Native):
    def __init__(self, damping=0.5, **kwargs):
        super().__init__(**kwargs)
        self._damping = damping

    def rule(self, gradient, variable, rate, trace):
        variable.assign_sub(self._damping * rate * gradient)


def faults(report):
    return {(f.kind, f.severity) for f in report.findings if f.severity != "info"}


def about(report, kind):
    return next(finding for finding in report.findings if finding.kind == kind)


def line_of(method, text):
    lines, first = inspect.getsourcelines(method)
    return first + next(index for index, line in enumerate(lines) if text in line)


def at_line(report, method, text):
    """The findings that name the line of this text."""
    return "\n".join(repr(f) for f in report.findings if f":{line_of(method, text)} " in f.message)
