"""One custom optimizer, written for each generation as its authors would.

It is SGD whose rate drops tenfold at step 3, and it keeps averages of squared gradients and of
squared weights that the update itself never reads.
"""

import numpy as np
import tensorflow as tf

import slotviz
from tests.generations.generations import KERNEL, STEPS, X, Y

RATES = [0.1] * 3 + [0.01] * 3


def update(gradient, variable, squares, weights, step):
    rate = slotviz.tap("learning_rate", tf.where(step < 3, 0.1, 0.01))
    slotviz.tap("peak", tf.reduce_max(tf.abs(gradient)), variable=variable)
    averages = [
        squares.assign(0.5 * squares + 0.5 * gradient**2),
        weights.assign(0.5 * weights + 0.5 * variable**2),
    ]
    with tf.control_dependencies(
        averages if not tf.executing_eagerly() and not tf.inside_function() else None
    ):
        return variable.assign_sub(rate * gradient)


def expected():
    weights, squares, averaged, peaks = np.vstack([KERNEL, np.zeros(2)]), 0, 0, []
    for step in range(STEPS):
        x = np.hstack([X[step], np.ones((4, 1))])
        gradient = 2 * x.T @ (x @ weights - Y[step]) / 8
        squares, averaged = 0.5 * squares + 0.5 * gradient**2, 0.5 * averaged + 0.5 * weights**2
        weights = weights - RATES[step] * gradient
        peaks.append(np.abs(gradient[:3]).max())
    return {"squares": squares[:3], "weights": averaged[:3], "peaks": peaks}


def averaging_class(generation):
    class Keras3(generation.base):
        def __init__(self, learning_rate=0.1, **options):
            super().__init__(learning_rate=learning_rate, **options)

        def build(self, variables):
            super().build(variables)
            self.a = [self.add_variable_from_reference(v, "squares") for v in variables]
            self.b = [self.add_variable_from_reference(v, "weights") for v in variables]

        def update_step(self, gradient, variable, learning_rate):
            index = self._get_variable_index(variable)
            update(
                gradient, variable, self.a[index].value, self.b[index].value, self.iterations.value
            )

    class Keras2(generation.base):
        def __init__(self, name="averaging", **options):
            super().__init__(name=name, **options)
            self._learning_rate = self._build_learning_rate(0.1)

        def build(self, variables):
            super().build(variables)
            if not getattr(self, "_built", False):
                self._built = True
                self.a = [self.add_variable_from_reference(v, "squares") for v in variables]
                self.b = [self.add_variable_from_reference(v, "weights") for v in variables]

        def update_step(self, gradient, variable):
            index = self._index_dict[self._var_key(variable)]
            update(gradient, variable, self.a[index], self.b[index], self.iterations)

    class V2(generation.base):
        def __init__(self, name="averaging", learning_rate=0.1, **options):
            super().__init__(name, **options)
            self._set_hyper("learning_rate", learning_rate)

        def _create_slots(self, variables):
            for variable in variables:
                self.add_slot(variable, "squares")
                self.add_slot(variable, "weights")

        def _resource_apply_dense(self, gradient, variable):
            slots = [self.get_slot(variable, name) for name in ("squares", "weights")]
            return update(gradient, variable, *slots, self.iterations)

        def get_config(self):
            return super().get_config()

    class V1(generation.base):
        def __init__(self):
            super().__init__(False, "averaging")
            self._lr = 0.1

        def _create_slots(self, variables):
            self.count = self._create_non_slot_variable(0, "count", variables[0])
            for variable in variables:
                self._zeros_slot(variable, "squares", self._name)
                self._zeros_slot(variable, "weights", self._name)

        def _resource_apply_dense(self, gradient, variable):
            slots = [self.get_slot(variable, name) for name in ("squares", "weights")]
            return update(gradient, variable, *slots, self.count)

        _apply_dense = _resource_apply_dense

        def _finish(self, updates, name):
            with tf.control_dependencies(updates):
                return tf.group(self.count.assign_add(1), name=name)

    return {"keras3": Keras3, "keras2": Keras2, "v1": V1}.get(generation.name, V2)
