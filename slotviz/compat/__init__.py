"""Running optimizers that were written for `OptimizerV2` on today's Keras."""

import tensorflow as tf

from slotviz.compat.keras_side import KerasSide as _KerasSide

__all__ = ["OptimizerV2"]


class OptimizerV2(_KerasSide, tf.keras.optimizers.Optimizer):
    """The base class for an optimizer that uses `_set_hyper`, `add_slot` and
    `_resource_apply_dense`. Changing the base class is the whole port.

    It belongs to the Keras that `tf.keras` is: Keras 3, Keras 2.12 to 2.15, or tf_keras with
    `TF_USE_LEGACY_KERAS=1`.

    Example:
        >>> class Plain(slotviz.compat.OptimizerV2):
        ...     def __init__(self, learning_rate=0.01, name="plain", **kwargs):
        ...         super().__init__(name, **kwargs)
        ...         self._set_hyper("learning_rate", learning_rate)
        ...
        ...     def _resource_apply_dense(self, grad, var):
        ...         return var.assign_sub(self._decayed_lr(var.dtype) * grad)
        >>> model.compile(Plain(), "mse")
    """
