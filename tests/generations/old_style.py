"""Optimizers as their authors wrote them for OptimizerV2, on whichever base is asked for."""

import functools
import types

import tensorflow as tf

import slotviz
from slotviz.compat.keras_side import KerasSide
from tests.generations.generations import HAS_KERAS3, KERAS2, KERAS3, LEGACY


@functools.cache
def compat_base(generation):
    """What `slotviz.compat.OptimizerV2` is where `tf.keras` is this generation's Keras."""
    if generation is not KERAS2 or not HAS_KERAS3:
        return slotviz.compat.OptimizerV2
    return type("OptimizerV2", (KerasSide, generation.base), {"__module__": "slotviz.compat"})


HOSTS = [*KERAS3, KERAS2]


def textbook_adam(base):
    """No `apply_state`, and Kingma and Ba's epsilon."""

    class TextbookAdam(base):
        def __init__(
            self, learning_rate=0.01, beta_1=0.9, beta_2=0.999, epsilon=1e-7, name="book", **kwargs
        ):
            super().__init__(name, **kwargs)
            self._set_hyper("learning_rate", learning_rate)
            self._set_hyper("beta_1", beta_1)
            self._set_hyper("beta_2", beta_2)
            self.epsilon = epsilon

        def _create_slots(self, var_list):
            for name in ("first", "second"):
                for var in var_list:
                    self.add_slot(var, name)

        def _resource_apply_dense(self, grad, var):
            beta_1, beta_2 = self._get_hyper("beta_1", var.dtype), tf.cast(self.beta_2, var.dtype)
            step = tf.cast(self.iterations + 1, var.dtype)
            m, v = self.get_slot(var, "first"), self.get_slot(var, "second")
            m.assign(beta_1 * m + (1 - beta_1) * grad)
            v.assign(beta_2 * v + (1 - beta_2) * grad * grad)
            root = tf.sqrt(v / (1 - beta_2**step)) + self.epsilon
            return var.assign_sub(self._decayed_lr(var.dtype) * m / (1 - beta_1**step) / root)

        def _resource_apply_sparse(self, grad, var, indices):
            dense = tf.scatter_nd(indices[:, None], grad, tf.shape(var, indices.dtype))
            return self._resource_apply_dense(dense, var)

        def get_config(self):
            names = ("learning_rate", "beta_1", "beta_2")
            hyper = {name: self._serialize_hyperparameter(name) for name in names}
            decay = self._initial_decay
            return {**super().get_config(), **hyper, "epsilon": self.epsilon, "decay": decay}

    return TextbookAdam


def row_scaled(base):
    """A lazy rule with `apply_state`, slots of other shapes and starts, a weight of its own, and
    names that today's Keras would act on."""

    class RowScaled(base):
        def __init__(self, learning_rate=0.05, weight_decay=0.1, name="rows", **kwargs):
            self.use_ema, self.gradient_accumulation_steps = True, 3
            super().__init__(name, **kwargs)
            self._set_hyper("learning_rate", learning_rate)
            self._set_hyper("weight_decay", weight_decay)
            self.warmth = None

        def _create_slots(self, var_list):
            if self.warmth is None:
                once = tf.VariableAggregation.ONLY_FIRST_REPLICA
                self.warmth = self.add_weight("warmth", [], trainable=False, aggregation=once)
            for var in var_list:
                rows = [var.shape[0]] + [1] * (len(var.shape) - 1)
                self.add_slot(var, "row_sum", tf.constant_initializer(0.5), shape=rows)
                self.add_slot(var, "anchor", var)
                self.add_slot(var, "trail", "ones")

        def _prepare(self, var_list):
            self.warmth.assign(0.8 * self.warmth + 0.2)
            return super()._prepare(var_list)

        def _prepare_local(self, var_device, var_dtype, apply_state):
            super()._prepare_local(var_device, var_dtype, apply_state)
            local = apply_state[var_device, var_dtype]
            local["rate"] = local["lr_t"] * tf.cast(self.warmth, var_dtype)
            local["pull"] = tf.cast(self.weight_decay, var_dtype)

        def _resource_apply_dense(self, grad, var, apply_state=None):
            return self._resource_apply_sparse(grad, var, tf.range(var.shape[0]), apply_state)

        def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
            local = apply_state[var.device, var.dtype.base_dtype]
            squares = tf.reduce_mean(grad * grad, list(range(1, len(var.shape))), keepdims=True)
            sums = self._resource_scatter_add(self.get_slot(var, "row_sum"), indices, squares)
            away = tf.gather(var - self.get_slot(var, "anchor"), indices)
            step = local["rate"] * (grad / tf.sqrt(tf.gather(sums, indices)) + local["pull"] * away)
            self._resource_scatter_update(self.get_slot(var, "trail"), indices, step)
            return self._resource_scatter_add(var, indices, -step)

        def get_config(self):
            names = ("learning_rate", "weight_decay")
            return super().get_config() | {n: self._serialize_hyperparameter(n) for n in names}

    return RowScaled


def fused_momentum(base):
    """Fused kernels, and an `apply_gradients` of its own."""

    class FusedMomentum(base):
        def __init__(self, learning_rate=0.02, momentum=0.8, name="fused", **kwargs):
            super().__init__(name, **kwargs)
            self._set_hyper("learning_rate", learning_rate)
            self._set_hyper("momentum", momentum)

        def apply_gradients(self, grads_and_vars, name=None, **kwargs):
            kept = [(g, v) for g, v in grads_and_vars if len(v.shape) > 1]
            return super().apply_gradients(kept, name, **kwargs)

        def _create_slots(self, var_list):
            for var in var_list:
                self.add_slot(var, "push")

        def _inputs(self, grad, var):
            return {
                "var": var.handle,
                "accum": self.get_slot(var, "push").handle,
                "lr": self._decayed_lr(var.dtype),
                "momentum": self._get_hyper("momentum", var.dtype),
                "grad": grad,
                "use_locking": self._use_locking,
            }

        def _resource_apply_dense(self, grad, var):
            return tf.raw_ops.ResourceApplyMomentum(**self._inputs(grad, var))

        def _resource_apply_sparse(self, grad, var, indices):
            inputs = self._inputs(grad, var)
            return tf.raw_ops.ResourceSparseApplyMomentum(indices=indices, **inputs)

        def get_config(self):
            names = ("learning_rate", "momentum")
            return super().get_config() | {n: self._serialize_hyperparameter(n) for n in names}

    return FusedMomentum


def lookahead(base):
    """A wrapper that drives another optimizer's hooks, in a rule that is a `tf.function`."""

    class Lookahead(base):
        def __init__(self, inner=None, period=3, name="lookahead", **kwargs):
            super().__init__(name, **kwargs)
            self.inner = textbook_adam(base)(**(inner or {}))
            self._set_hyper("period", period)

        @property
        def learning_rate(self):
            return self.inner.learning_rate

        @learning_rate.setter
        def learning_rate(self, value):
            self.inner.learning_rate = value

        lr = learning_rate

        def _create_hypers(self):
            super()._create_hypers()
            self.inner._create_hypers()

        def _create_slots(self, var_list):
            self.inner._iterations = self.iterations
            self.inner._create_slots(var_list)
            for var in var_list:
                self.add_slot(var, "slow", var)

        @tf.function
        def _resource_apply_dense(self, grad, var):
            self.inner._resource_apply_dense(grad, var)
            if (self.iterations + 1) % self._get_hyper("period", tf.int64) == 0:
                slow = self.get_slot(var, "slow")
                var.assign(slow.assign_add((var - slow) / 2))
            return var.value()

        @tf.function
        def _resource_apply_sparse(self, grad, var, indices):
            dense = tf.scatter_nd(indices[:, None], grad, tf.shape(var, indices.dtype))
            return self._resource_apply_dense(dense, var)

        def get_config(self):
            own = {
                "inner": self.inner.get_config(),
                "period": self._serialize_hyperparameter("period"),
            }
            return super().get_config() | own

    return Lookahead


def installed(name):
    """Keras' own legacy class of this name, with the same functions on another base."""
    original = getattr(LEGACY.optimizers, name)

    def on(base):
        if base is LEGACY.base:
            return original
        kind = type(f"Old{name}", (base,), {})
        for attribute, member in vars(original).items():
            function = getattr(member, "__func__", member)
            if isinstance(function, types.FunctionType):
                # `super()` finds its class in a cell, which must now hold the new one.
                cells = tuple(types.CellType(kind) for _ in function.__closure__ or ())
                twin = types.FunctionType(
                    function.__code__, function.__globals__, None, function.__defaults__, cells
                )
                setattr(kind, attribute, twin if member is function else type(member)(twin))
        return kind

    return on
