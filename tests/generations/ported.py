"""Training one class on the compatibility base and on the real legacy base."""

import numpy as np
import pytest
import tensorflow as tf

from tests.generations.generations import HAS_KERAS3, LEGACY, X, Y, linear_model
from tests.generations.old_style import (
    HOSTS,
    compat_base,
    textbook_adam,
)

each_host = pytest.mark.parametrize("host", HOSTS, ids=str)
FLAT_X = X.reshape(-1, 3)
FLAT_Y = Y.reshape(-1, 2)


def assert_equal_arrays(actual, expected, atol=1e-6):
    assert [np.shape(each) for each in actual] == [np.shape(each) for each in expected]
    for one, other in zip(actual, expected):
        np.testing.assert_allclose(one, other, rtol=0, atol=atol)


def own_loop(optimizer, steps=50, compiled=tf.function):
    """A matrix and a vector with dense gradients, and a table with sparse ones."""
    rng = np.random.default_rng(0)
    variables = [tf.Variable(rng.normal(size=s).astype("f4")) for s in ((3, 2), (2,), (6, 2))]

    def step(kernel, bias, rows, ids):
        gradients = kernel, bias, tf.IndexedSlices(rows, ids, tf.constant([6, 2]))
        optimizer.apply_gradients(zip(gradients, variables))

    step = compiled(step)
    for _ in range(steps):
        gradients = [tf.constant(rng.normal(size=s), "float32") for s in ((3, 2), (2,), (4, 2))]
        step(*gradients, tf.constant(rng.integers(0, 5, 4)))
    return [variable.numpy() for variable in variables]


def fit(model, x=FLAT_X, epochs=2, **options):
    return model.fit(x, FLAT_Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)


def compiled(generation, optimizer, build=linear_model, **options):
    model = build(generation)
    model.compile(optimizer, "mse", **options)
    return model


def both(host, write=textbook_adam):
    """The class on the compatibility base and on the real one, each with its Keras."""
    return (host, write(compat_base(host))), (LEGACY, write(LEGACY.base))


def save_and_load(host, model, path):
    model.save(path, **{} if HAS_KERAS3 else {"save_format": "keras_v3"})
    kind = type(model.optimizer)
    return host.keras.models.load_model(path, custom_objects={kind.__name__: kind})
