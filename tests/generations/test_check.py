"""`slotviz.check`: each fault is found, sound code passes, and the user's things are left alone."""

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
from tests.generations.custom import averaging_class
from tests.generations.generations import (
    HAS_KERAS3,
    KERAS2,
    LEGACY,
    PRIVATE,
    Generation,
    X,
    Y,
    linear_model,
)
from tests.generations.native import native_adam
from tests.generations.old_style import HOSTS, row_scaled, textbook_adam


@pytest.mark.parametrize("host", HOSTS, ids=str)
@pytest.mark.parametrize("factory", [False, True], ids=["class", "factory"])
def test_an_old_class_on_todays_base_gets_each_line_and_both_ways_out(host, factory):
    kind = textbook_adam(host.base)
    report = slotviz.check((lambda: kind(0.1)) if factory else kind)
    assert not report.ok
    assert faults(report) == {("api-mismatch", "error")}
    first, *rest = report.findings
    assert "written for OptimizerV2" in first.message
    assert f"on TensorFlow {tf.__version__}" in first.message
    assert re.search(r"base to slotviz\.compat\.OptimizerV2.*, or port it to Keras", first.advice)
    assert all(finding.cause is first for finding in rest)
    is_keras2, update = host is KERAS2, kind._resource_apply_dense
    for method, text, replacement in [
        (kind.__init__, '"beta_2"', "self.beta_2 = value"),
        (kind.__init__, '("learning_rate"', "_build_learning_rate" if is_keras2 else "__init__("),
        (kind._create_slots, "def ", "build(self, variables)"),
        (kind._create_slots, "add_slot", "add_variable_from_reference"),
        (update, "def ", "gradient, variable)" if is_keras2 else "variable, learning_rate)"),
        (update, "get_slot", "_index_dict" if is_keras2 else "_get_variable_index"),
    ]:
        assert replacement in at_line(report, method, text)
    assert "Its constructor fails" in report.findings[-1].message


@pytest.mark.parametrize("host", HOSTS, ids=str)
def test_an_old_class_as_the_reference_is_told_which_base_it_needs(host):
    with pytest.raises(slotviz.SlotvizError, match=r"base class to slotviz\.compat\.OptimizerV2"):
        slotviz.check(host.optimizers.Adam, against=textbook_adam(host.base))


def test_a_private_base():
    report = slotviz.check(textbook_adam(PRIVATE.base))
    assert faults(report) == {("api-mismatch", "error")}
    assert "tensorflow.python.keras" in report.findings[0].message
    assert "slotviz.compat.OptimizerV2" in report.findings[0].advice


def test_the_legacy_base_and_its_usual_slips():
    class Slips(tf.keras.optimizers.legacy.Optimizer):
        def init(self, name="slips"):
            super().__init__(name)

        def _resource_apply_dense(self, grad, var):
            return var.assign_sub(self._get_hyper("learning_rate", var_dtype=var.dtype) * grad)

        def _resource_apply_sparse(self, grad, var):
            raise NotImplementedError

    report = slotviz.check(Slips)
    assert "Python never calls init" in at_line(report, Slips.init, "def ")
    if HAS_KERAS3:
        assert "in Keras 3 only raises an error" in report.findings[0].message
    else:
        assert "dtype=" in at_line(report, Slips._resource_apply_dense, "var_dtype")
        assert "with 3 arguments" in at_line(report, Slips._resource_apply_sparse, "def ")


def test_a_hook_that_is_never_called_although_training_runs():
    class Centred(optimizers.SGD):
        def get_gradients(self, loss, params):
            return [g - tf.reduce_mean(g) for g in super().get_gradients(loss, params)]

    report = slotviz.check(Centred())
    assert faults(report) == {("api-mismatch", "error")}
    assert "never calls get_gradients" in at_line(report, Centred.get_gradients, "def ")


@pytest.mark.parametrize("host", HOSTS, ids=str)
def test_a_class_for_the_other_of_keras_2_and_3(host):
    other, title = ("keras3", "Keras 3") if host is KERAS2 else ("keras2", "Keras 2.11")
    kind = averaging_class(Generation(other, host.keras, host.optimizers, host.base))
    report = slotviz.check(kind)
    assert f"written for {title}" in report.findings[0].message
    assert "update_step is called with" in at_line(report, kind.update_step, "def ")
    assert "this base has no" in at_line(report, kind.update_step, "index =")


def test_a_class_without_source_is_still_diagnosed():
    code = "class Typed(base):\n def __init__(self): self._set_hyper('a', 1)"
    exec(code, namespace := {"base": HOST.base})
    report = slotviz.check(namespace["Typed"])
    assert "line 2: this base has no _set_hyper" in repr(report.findings)


@pytest.mark.parametrize(
    ("make", "slots"),
    [
        (Native, "Slots: trace."),
        (row_scaled(Compat)(), "Slots: row_sum, anchor, trail. Other state: warmth."),
        (lambda: textbook_adam(LEGACY.base)(LEGACY.schedule()), "Slots: first, second."),
    ],
    ids=["native class", "compat instance", "legacy factory"],
)
def test_sound_optimizers_pass(make, slots):
    report = slotviz.check(make)
    assert report.findings == []
    assert report
    assert repr(report).count("✓") == 8
    assert slots in repr(report)


def test_python_state_that_changes_the_result():
    class Drops(Native):
        calls = 0

        def rule(self, gradient, variable, rate, trace):
            self.calls += 1
            print("rate", rate)
            variable.assign_sub((rate if self.calls <= 4 * 6 else rate / 10) * gradient)

    report = slotviz.check(Drops)
    assert faults(report) == {
        ("trace-time", "error"),
        ("trace-time", "warning"),
        ("state-not-saved", "error"),
    }
    assert about(report, "trace-time").step == 6  # There are four variables.
    assert "changes self.calls" in at_line(report, Drops.rule, "self.calls +=")
    assert "slotviz.tap" in at_line(report, Drops.rule, "print(")


def test_the_copy_keeps_what_the_config_loses():
    report = slotviz.check(Forgets(0.25, learning_rate=0.5), against=optimizers.SGD(0.125))
    assert faults(report) == {("config", "error")}
    assert "damping: 0.25 comes back as 0.5" in report.findings[0].message
    assert "✓ Equals SGD" in repr(report)


def test_a_textbook_adam_parts_from_keras_where_epsilon_sits():
    report = slotviz.check(textbook_adam(Compat)(0.01), against=optimizers.Adam(0.01))
    assert faults(report) == {("differs", "error")}
    finding = about(report, "differs")
    assert finding.step == 0
    assert finding.message.startswith("With gradients near 1 the two agree for 50 steps.")
    assert "The cause is where epsilon sits" in finding.message
    assert re.search(
        r"TextbookAdam adds epsilon \(1e-07\) to the root of the bias-corrected .* while Adam adds "
        rf".* before any bias correction\..* of {1e-7 / np.sqrt(1 - 0.999):.2g} in the other",
        finding.message,
    )
    assert "data:image/svg+xml" in report._repr_html_()


def test_a_native_port_equals_its_original():
    report = slotviz.check(native_adam(HOST), against=textbook_adam(LEGACY.base))
    assert report.findings == []
    assert "✓ Equals TextbookAdam" in repr(report)


@pytest.mark.parametrize("generation", [HOST, LEGACY], ids=str)
def test_a_trained_and_watched_optimizer_is_left_as_it_was(generation, capsys):
    class Counting(generation.keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self):
            self.calls = tf.Variable(0.0)

        def __call__(self, step):
            self.calls.assign_add(1)
            return slotviz.tap("seen", tf.constant(0.05))

        def get_config(self):
            return {}

    schedule, model = Counting(), linear_model(generation)
    model.compile(generation.optimizers.SGD(schedule, 0.9), "mse")
    run = slotviz.watch(model)
    model.train_on_batch(X[0], Y[0])
    before, calls = slotviz.snapshot(model), float(schedule.calls)
    attributes, name = dict(vars(model.optimizer)), generation.keras.layers.Dense(1).name

    report = slotviz.check(model.optimizer, against=lambda: model.optimizer)
    assert report.ok
    assert float(schedule.calls) == calls
    assert vars(model.optimizer).keys() == attributes.keys()
    assert all(vars(model.optimizer)[key] is value for key, value in attributes.items())
    assert all(row.status == "same" for row in slotviz.diff(before, model).rows)
    assert list(run.series["seen"].steps) == [0]
    assert generation.keras.layers.Dense(1).name == f"dense_{int(name[6:] or 0) + 1}"
    assert capsys.readouterr().out == ""


def test_a_class_inside_a_built_in_wrapper_is_read_and_left_unbuilt():
    class Inner(Native):
        def _prepare_local(self, *_):
            self.doubled = True

    inner = Inner()
    report = slotviz.check(HOST.keras.mixed_precision.LossScaleOptimizer(inner))
    assert "never calls _prepare_local" in at_line(report, Inner._prepare_local, "def ")
    if HOST is KERAS2:  # Its wrapper lists only the inner optimizer's variables.
        assert "good_steps" in about(report, "state-not-saved").message
    assert not hasattr(inner, "state")


class RawSlots(Native):
    def new_slot(self, variable, name):
        with tf.init_scope():
            return tf.Variable(tf.zeros(variable.shape), name=name)


def test_state_that_a_file_leaves_out():
    report = slotviz.check(RawSlots)
    assert faults(report) == {("state-not-saved", "error")}
    assert re.search("step 10.*Not restored: the slot trace", report.findings[0].message)
