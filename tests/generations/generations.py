"""Each optimizer generation that this environment has, behind one set of names."""

import importlib
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.keras.optimizer_v2 import adam, learning_rate_schedule, optimizer_v2

HAS_KERAS3 = keras.__version__.startswith("3")
keras2 = importlib.import_module("tf_keras") if HAS_KERAS3 else tf.keras
EPSILON = 1e-7


def rate_at(steps):
    return 0.1 * 0.9 ** np.asarray(steps)


@dataclass(frozen=True)
class Generation:
    name: str
    keras: Any  # The Keras that builds its models.
    optimizers: Any
    base: type
    moments: tuple = ("m", "v")

    def schedule(self):
        schedules = (
            learning_rate_schedule if self.name == "private" else self.keras.optimizers.schedules
        )
        return schedules.ExponentialDecay(0.1, 1, 0.9)

    def adam(self):
        """With the rate `rate_at(step)`, except in v1, which has no counter for a schedule."""
        if self.name == "v1":
            return tf.compat.v1.train.AdamOptimizer(0.1, epsilon=EPSILON)
        return self.optimizers.Adam(self.schedule(), epsilon=EPSILON)

    def rates(self, steps):
        return np.full(len(steps), 0.1) if self.name == "v1" else rate_at(steps)

    def __str__(self):
        return self.name


KERAS3 = (
    [
        Generation(
            "keras3", keras, keras.optimizers, keras.optimizers.Optimizer, ("momentum", "velocity")
        )
    ]
    if HAS_KERAS3
    else []
)
KERAS2 = Generation("keras2", keras2, keras2.optimizers, keras2.optimizers.Optimizer)
LEGACY = Generation("legacy", keras2, keras2.optimizers.legacy, keras2.optimizers.legacy.Optimizer)
PRIVATE = Generation("private", keras2, adam, optimizer_v2.OptimizerV2)
V1 = Generation("v1", keras2, tf.compat.v1.train, tf.compat.v1.train.Optimizer)
WITH_FIT = [*KERAS3, KERAS2, LEGACY]
EVERY = [*WITH_FIT, PRIVATE, V1]

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(6, 4, 3)).astype("f4"), _rng.normal(size=(6, 4, 2)).astype("f4")
KERNEL = _rng.normal(size=(3, 2)).astype("f4")
STEPS = len(X)


def linear_model(generation, kind=None):
    inputs = generation.keras.Input((3,))
    model = (kind or generation.keras.Model)(
        inputs, generation.keras.layers.Dense(2, name="dense")(inputs)
    )
    model.set_weights([KERNEL, np.zeros(2)])
    return model


def numpy_adam(rates):
    """Adam on the linear problem: the kernel's moments, and each update's loss and rms step."""
    weights = np.vstack([KERNEL, np.zeros(2)])
    m, v, losses, sizes = np.zeros((4, 2)), np.zeros((4, 2)), [], []
    for step, rate in enumerate(rates):
        x = np.hstack([X[step % STEPS], np.ones((4, 1))])
        error = x @ weights - Y[step % STEPS]
        gradient = 2 * x.T @ error / error.size
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        update = (
            rate
            * np.sqrt(1 - 0.999 ** (step + 1))
            / (1 - 0.9 ** (step + 1))
            * m
            / (np.sqrt(v) + EPSILON)
        )
        weights = weights - update
        losses.append(np.mean(error**2))
        sizes.append(np.sqrt(np.mean(update**2)))
    return {"m": m[:3], "v": v[:3], "losses": losses, "step_sizes": sizes}
