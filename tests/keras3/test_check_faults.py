"""`slotviz.check` on faults and comparisons that do not depend on the generation."""

import random
import re

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations.checked import (
    HOST,
    Compat,
    Forgets,
    Native,
    about,
    at_line,
    faults,
    optimizers,
)
from tests.generations.generations import (
    V1,
)
from tests.generations.old_style import fused_momentum, textbook_adam

pytestmark = pytest.mark.slow


def test_python_state_whose_effect_comes_later():
    class Later(Native):
        def rule(self, gradient, variable, rate, trace):
            self.calls = getattr(self, "calls", 0) + 1
            variable.assign_sub((rate if self.calls < 10_000 else rate / 10) * gradient)

    assert faults(slotviz.check(Later)) == {("trace-time", "warning")}


def test_a_python_branch_on_a_tensor():
    class Branches(Native):
        def rule(self, gradient, variable, rate, trace):
            variable.assign_sub((rate if self.iterations < 3 else rate / 10) * gradient)

    report = slotviz.check(Branches)
    graph, under_fit = report.findings
    assert (graph.kind, graph.severity, under_fit.cause) == ("trace-time", "error", graph)
    assert "In a graph it fails" in at_line(report, Branches.rule, "if self")


def test_an_op_that_xla_lacks():
    class Calls(Native):
        def rule(self, gradient, variable, rate, trace):
            step = tf.numpy_function(np.multiply, [rate, gradient], gradient.dtype)
            variable.assign_sub(tf.reshape(step, variable.shape))

    report = slotviz.check(Calls)
    assert faults(report) == {("trace-time", "warning")}
    assert "Under XLA it fails" in report.findings[0].message


@pytest.mark.parametrize("noise", ["numpy", "tensorflow"])
def test_noise_is_a_fault_only_if_tracing_freezes_it_and_streams_are_kept(noise):
    class Noisy(Native):
        def rule(self, gradient, variable, rate, trace):
            draw = tf.random.normal if noise == "tensorflow" else lambda s: np.random.randn(*s)
            variable.assign_sub(rate * (gradient + 0.1 * tf.cast(draw(variable.shape), "float32")))

    def draws_after(action):
        random.seed(1), np.random.seed(1), tf.random.set_seed(1)
        result = action()
        return result, (random.random(), np.random.rand(), float(tf.random.uniform(())))

    report, draws = draws_after(lambda: slotviz.check(Noisy))
    assert draws == draws_after(lambda: None)[1]
    tf.random.set_seed(None)
    assert faults(report) == ({("trace-time", "error")} if noise == "numpy" else set())


class KeepsSparse(Native):
    def dense(self, gradient):
        return gradient


class FailsOnSparse(KeepsSparse):
    def rule(self, gradient, variable, rate, trace):
        variable.assign_sub(rate * tf.sign(gradient) * (gradient**2) ** 0.5)


class IgnoresIndices(KeepsSparse):
    def rule(self, gradient, variable, rate, trace):
        if isinstance(gradient, tf.IndexedSlices):
            places = tf.range(len(gradient.values)) % variable.shape[0]
            gradient = tf.math.unsorted_segment_sum(gradient.values, places, variable.shape[0])
        variable.assign_sub(rate * gradient)


class Ascends(Native):
    def rule(self, gradient, variable, rate, trace):
        variable.assign_add(rate * gradient)


class NeverAssigns(Native):
    def rule(self, gradient, variable, rate, trace):
        variable = variable - rate * gradient


class DividesByZero(Native):
    def rule(self, gradient, variable, rate, trace):
        variable.assign_sub(rate * gradient / tf.abs(gradient))


class CountsFromZero(Native):
    def rule(self, gradient, variable, rate, trace):
        variable.assign_sub(rate * gradient / (1 - 0.9 ** tf.cast(self.iterations, "float32")))


class TakesNoConfig(Forgets):
    def __init__(self, damping):
        super().__init__(damping)


FAULTS = {
    "fails on sparse": (FailsOnSparse, "sparse", "error", "tf.IndexedSlices: TypeError at"),
    "ignores indices": (IgnoresIndices, "sparse", "error", "at step 0, first/kernel"),
    "ascends": (Ascends, "not-training", "error", "Check the sign"),
    "overshoots": (lambda: optimizers.SGD(5.0), "not-training", "warning", "lower rate"),
    "never assigns": (NeverAssigns, "not-training", "error", "No weight moves"),
    "zero gradient": (DividesByZero, "nonfinite", "error", "rows of zeros"),
    "zero counter": (CountsFromZero, "nonfinite", "error", "Update 0 makes"),
    "skips variables": (fused_momentum(Compat), "state-not-saved", "error", "loads none"),
    "forgets, class": (Forgets, "config", "error", "damping: 0.375 comes back as 0.5"),
    "forgets, default": (Forgets(), "config", "warning", "Given other values"),
    "no config": (TakesNoConfig(0.25), "config", "error", "unexpected keyword"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_one_fault_gives_one_finding(case):
    optimizer, kind, severity, words = FAULTS[case]
    report = slotviz.check(optimizer)
    assert faults(report) == {(kind, severity)}
    assert re.search(words, repr(about(report, kind)))
    assert report.ok is (severity != "error")


def test_the_first_step_quantity_and_size_of_a_gap():
    class Late(Native):
        def rule(self, gradient, variable, rate, trace):
            trace.assign(0.5 * trace + gradient + tf.where(self.iterations >= 31, 0.25, 0.0))
            variable.assign_sub(rate * trace)

    finding = about(slotviz.check(Late, against=Native), "differs")
    assert (finding.severity, finding.step) == ("error", 31)
    assert re.search(r"at step 31, the slot trace of \S+ differs by 0\.25 ", finding.message)
    assert re.search(r"; at step 31, \S+ differs by 0\.01[23] ", finding.message)  # 0.05 × 0.25


def test_epsilon_inside_the_root():
    class Outside(Native):
        def __init__(self, rho=0.9, epsilon=1e-7, **kwargs):
            super().__init__(**kwargs)
            self.rho, self.epsilon = rho, epsilon

        def rule(self, gradient, variable, rate, trace):
            trace.assign(self.rho * trace + (1 - self.rho) * gradient**2)
            variable.assign_sub(rate * gradient / (tf.sqrt(trace) + self.epsilon))

    message = about(slotviz.check(Outside, optimizers.RMSprop(0.05)), "differs").message
    assert "Outside adds epsilon (1e-07) to the root of the second moment before" in message
    assert "RMSprop adds epsilon (1e-07) inside the root" in message
    assert f"of {np.sqrt(1e-7 / 0.1):.2g} in the other" in message


def test_slots_of_another_convention_are_no_error():
    report = slotviz.check(V1.optimizers.MomentumOptimizer(0.1, 0.9), optimizers.SGD(0.1, 0.9))
    assert report.ok
    assert "slots hold different things" in about(report, "differs").message


def test_an_instance_that_cannot_be_copied_is_refused_untouched():
    shared = tf.Variable(0.0)

    class Tallies(Native):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.tally = shared

        def rule(self, *_):
            self.tally.assign_add(1)

    with pytest.raises(slotviz.SlotvizError, match="would share variables"):
        slotviz.check(Tallies())
    assert float(shared) == 0


def test_the_report_shows_users_text_as_text():
    kind = textbook_adam(HOST.base)
    kind.__name__ = "<img src=x>"
    page = slotviz.check(kind)._repr_html_()
    assert "<img" not in page
    assert "&lt;img src=x&gt;" in page
    assert 'aria-label="error"' in page


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["adam"], "The optimizer is a value of type str"),
        ([dict], "is the class dict"),
        ([lambda: None], "returns a value of type NoneType"),
        ([lambda rate: None], "a function that needs 'rate'"),
        ([lambda: 1 / 0], "failed: ZeroDivisionError"),
        ([TakesNoConfig], "needs 'damping'"),
        ([Native, 3], "Against is a value of type int"),
        ([Native, textbook_adam(HOST.base)], "against=TextbookAdam does not run here"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(slotviz.SlotvizError, match=words):
        slotviz.check(*arguments)
