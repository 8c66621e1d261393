"""Optimizers for the hooks of Keras 3 and of Keras 2.11+, sound and with one fault each."""

import tensorflow as tf

from tests.generations.generations import KERAS2


def native_base(generation):
    """Hides what differs between the two, so that a subclass writes only `rule`."""
    is_keras2 = generation is KERAS2

    class Native(generation.base):
        slot_names = ("trace",)

        def __init__(self, learning_rate=0.05, name="native", **kwargs):
            if is_keras2:
                super().__init__(name=name, **kwargs)
                self._learning_rate = self._build_learning_rate(learning_rate)
            else:
                super().__init__(name=name, learning_rate=learning_rate, **kwargs)

        def new_slot(self, variable, name):
            return self.add_variable_from_reference(variable, name)

        def build(self, variables):
            if not getattr(self, "_built", False):
                super().build(variables)
                self._built = True
                self.places = {self._var_key(v): index for index, v in enumerate(variables)}
                self.state = [[self.new_slot(v, n) for n in self.slot_names] for v in variables]

        def update_step(self, gradient, variable, learning_rate=None):
            rate = tf.cast(self.learning_rate if is_keras2 else learning_rate, variable.dtype)
            slots = self.state[self.places[self._var_key(variable)]]
            self.rule(self.dense(gradient), variable, rate, *slots)

        def dense(self, gradient):
            return tf.convert_to_tensor(gradient)

        def rule(self, gradient, variable, rate, trace):
            trace.assign(0.5 * trace + gradient)
            variable.assign_sub(rate * trace)

        def get_config(self):
            rate = self._learning_rate
            return super().get_config() | ({"learning_rate": float(rate)} if is_keras2 else {})

    return Native


def native_adam(generation):
    """Kingma and Ba's."""

    class PortedAdam(native_base(generation)):
        slot_names = ("m", "v")

        def __init__(self, learning_rate=0.01, beta_1=0.9, beta_2=0.999, epsilon=1e-7, **kwargs):
            super().__init__(learning_rate, **kwargs)
            self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

        def rule(self, gradient, variable, rate, m, v):
            step = tf.cast(self.iterations + 1, variable.dtype)
            m.assign(self.beta_1 * m + (1 - self.beta_1) * gradient)
            v.assign(self.beta_2 * v + (1 - self.beta_2) * gradient**2)
            root = tf.sqrt(v / (1 - self.beta_2**step)) + self.epsilon
            variable.assign_sub(rate * m / (1 - self.beta_1**step) / root)

        def get_config(self):
            names = ("beta_1", "beta_2", "epsilon")
            return super().get_config() | {name: getattr(self, name) for name in names}

    return PortedAdam
