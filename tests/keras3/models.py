import keras
import numpy as np

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(40, 5)).astype("f4"), _rng.normal(size=(40, 2)).astype("f4")
BATCH, BATCHES = 4, 10


def mlp(optimizer=None, middle=(), **compile_options):
    keras.utils.set_random_seed(1)
    hidden = keras.layers.Dense(6, activation="tanh", name="a")
    layers = [keras.Input((5,)), hidden, *middle, keras.layers.Dense(2, name="b")]
    model = keras.Sequential(layers, name="mlp")
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, **{"batch_size": BATCH, "shuffle": False, "verbose": 0, **options})


def decay():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)


def decayed(steps):
    return 0.1 * 0.9 ** np.asarray(steps)


def state_of(model):
    return [
        np.array(variable).tobytes() for variable in (*model.variables, *model.optimizer.variables)
    ]


def each_batch(action):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: action(batch))
