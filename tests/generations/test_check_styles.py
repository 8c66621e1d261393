"""`slotviz.check` and the compatibility base on styles of class that are common in the wild."""

import uuid

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations.checked import HOST, Compat, Native, about, at_line, faults, optimizers
from tests.generations.generations import HAS_KERAS3, LEGACY, X, Y

needs_keras3 = pytest.mark.skipif(not HAS_KERAS3, reason="only Keras 3 has this")


def descent(base):
    class Descent(base):
        def __init__(self, learning_rate=0.1, name="descent", **kwargs):
            super().__init__(name, **kwargs)
            self._set_hyper("learning_rate", learning_rate)

        def _resource_apply_dense(self, grad, var):
            return var.assign_sub(self._decayed_lr(var.dtype) * grad)

        def get_config(self):
            rate = self._serialize_hyperparameter("learning_rate")
            return {**super().get_config(), "learning_rate": rate}

    return Descent


def trained(keras, optimizer):
    inputs = keras.Input((3,))
    layer = keras.layers.Dense(2, name="head", bias_constraint=keras.constraints.MaxNorm(0.01))
    model = keras.Model(inputs, layer(inputs))
    model.set_weights([np.ones((3, 2)), np.ones(2)])
    model.compile(optimizer, "mse")
    model.fit(X.reshape(-1, 3), Y.reshape(-1, 2), batch_size=8, shuffle=False, verbose=0)
    return np.concatenate([each.ravel() for each in model.get_weights()])


class ByName:
    def apply_gradients(self, grads_and_vars, *args, **kwargs):
        pairs = list(grads_and_vars)
        slow = {v.ref() for _, v in pairs if "head/kernel" in v.name}
        pairs = [(g / 10 if v.ref() in slow else g, v) for g, v in pairs]
        return super().apply_gradients(pairs, *args, **kwargs)


def test_an_apply_gradients_of_its_own_gets_the_variables_of_old():
    def train(host, base):
        return trained(host.keras, type("Mixed", (ByName, descent(base)), {})())

    np.testing.assert_allclose(train(HOST, Compat), train(LEGACY, LEGACY.base), atol=1e-6)


@pytest.mark.parametrize("inner", [descent(Compat), optimizers.SGD])
def test_constraints_reach_an_inner_optimizer(inner):
    class Outer(descent(Compat)):
        def apply_gradients(self, grads_and_vars, **_):
            return self.inner.apply_gradients(grads_and_vars)

    outer = Outer()
    outer.inner = inner(0.1)
    assert np.linalg.norm(trained(HOST.keras, outer)[-2:]) < 0.0101


def test_autograph_still_reaches_an_apply_gradients_of_its_own():
    class Skips(descent(Compat)):
        def apply_gradients(self, grads_and_vars):
            scale = 1.0
            if grads_and_vars[0][0] > 1:
                scale = 0.0
            return super().apply_gradients([(scale * g, v) for g, v in grads_and_vars])

    optimizer, variable = Skips(), tf.Variable(0.0)

    @tf.function
    def step(gradient):
        optimizer.apply_gradients(grads_and_vars=[(gradient, variable)])

    step(tf.constant(2.0)), step(tf.constant(1.0))
    assert float(variable) == pytest.approx(-0.1)


def sparse_step(method):
    optimizer = type("Sparse", (descent(Compat),), {"_resource_apply_sparse": method})()
    table = tf.Variable([0.0, 0.0])

    @tf.function
    def step(rows):
        optimizer.apply_gradients([(tf.IndexedSlices(rows, tf.constant([1])), table)])

    step(tf.ones(1))
    return table.numpy()


def test_a_sparse_rule_that_only_says_not_implemented():
    assert sparse_step(lambda self, grad, var, indices: NotImplemented) == pytest.approx([0, -0.1])


def test_a_sparse_rule_that_fails_midway_is_not_run_again_densely():
    def through_numpy(self, grad, var, indices):
        self._resource_scatter_add(var, indices, -grad)
        np.asarray(grad)

    with pytest.raises(NotImplementedError, match="symbolic"):
        sparse_step(through_numpy)


def test_a_first_step_flag_inside_a_traced_hook():
    class Flagged(descent(Compat)):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self._is_first = True

        @tf.function
        def _resource_apply_dense(self, grad, var):
            rate = 0.01 if self._is_first else 0.1
            self._is_first = False
            var.assign_sub(rate * grad)

    report = slotviz.check(Flagged)
    assert ("trace-time", "error") in faults(report)
    hook = Flagged._resource_apply_dense.python_function
    assert "changes self._is_first" in at_line(report, hook, "= False")
    assert not tf.config.functions_run_eagerly()


def test_faults_of_tracing_show_although_the_user_turned_it_off():
    class Counts(descent(Compat)):
        def _resource_apply_dense(self, grad, var):
            self.calls = getattr(self, "calls", 0) + 1
            return var.assign_sub(grad / (10 + self.calls))

    tf.config.run_functions_eagerly(True)
    try:
        assert ("trace-time", "error") in faults(slotviz.check(Counts))
        assert tf.config.functions_run_eagerly()
    finally:
        tf.config.run_functions_eagerly(False)


def test_advice_for_the_legacy_base_names_its_own_hooks():
    class Silent(descent(LEGACY.base)):
        def _resource_apply_dense(self, grad, var):
            var.assign_sub(0.1 * grad)

    report = slotviz.check(Silent)
    assert "_resource_apply_sparse(" in about(report, "sparse").advice
    assert "returns None" in about(report, "trace-time").message


def test_arguments_that_are_not_numbers_are_tried_and_an_id_is_no_setting():
    class Drops(descent(Compat)):
        def __init__(self, betas=(0.8, 0.4), mode="mean", cap=None, **kwargs):
            super().__init__(**kwargs)
            self.betas, self.mode, self.cap, self.label = betas, mode, cap, uuid.uuid4().hex

    error, warning = slotviz.check(Drops).findings
    assert (error.severity, warning.severity) == ("error", "warning")
    assert "loses betas" in error.message
    assert "mode: 'not mean' comes back as 'mean'; cap: 0.25" in warning.message
    assert "label" not in error.message + warning.message


def test_a_schedule_that_starts_at_zero_is_no_error():
    schedule = optimizers.schedules.PiecewiseConstantDecay([100], [0.0, 0.1])
    report = slotviz.check(descent(Compat)(schedule))
    assert faults(report) == {("not-training", "warning")}
    assert "Its schedule" in report.findings[0].message


@needs_keras3
def test_a_class_that_leaves_its_rate_to_the_base():
    class Bare(optimizers.Optimizer):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * tf.convert_to_tensor(gradient))

    assert not faults(slotviz.check(Bare))


def test_without_source_only_attributes_of_self_are_stale():
    source = """class Typed(Native):
    def rule(self, *_):
        [self._get_hyper(name) for name in "ab"]
    def size(self, model):
        return model.get_weights()
"""
    names = {"Native": Native}
    exec(source, names)
    text = " ".join(finding.message for finding in slotviz.check(names["Typed"]).findings)
    assert "line 3: this base has no _get_hyper" in text
    assert "get_weights" not in text


def traced_momentum(base):
    class Traced(descent(base)):
        def _create_slots(self, var_list):
            for var in var_list:
                self.add_slot(var, "m")

        @tf.function
        def _resource_apply_dense(self, grad, var):
            if self.iterations > 100:  # AutoGraph must still convert it.
                grad = grad / 2
            return var.assign_sub(0.1 * self.get_slot(var, "m").assign_add(grad))

    return Traced


def test_variables_of_one_shape_keep_their_own_slots_in_a_traced_hook():
    kind, variables = traced_momentum(Compat), [tf.Variable(0.0), tf.Variable(0.0)]
    for optimizer in (kind(), kind()):
        optimizer.apply_gradients(zip([1.0, 2.0], variables))
        assert [float(optimizer.get_slot(each, "m")) for each in variables] == [1, 2]


def test_slots_shared_through_a_traced_hook_are_found():
    report = slotviz.check(traced_momentum(LEGACY.base))
    assert "share a trace" in about(report, "trace-time").message
