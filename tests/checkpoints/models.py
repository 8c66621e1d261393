"""A small model to save and restore."""

import keras
import numpy as np

X = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")


def net(optimizer="adam", names=(None, None), frozen=None, steps=0, build=False, api=keras):
    layers = [
        api.layers.Dense(3, name=name, trainable=index != frozen)
        for index, name in enumerate(names)
    ]
    model = api.Sequential([api.Input((3,)), *layers])
    if optimizer is not None:
        model.compile(optimizer, "mse")
    if build:
        model.optimizer.build(model.trainable_variables)
    for _ in range(steps):
        model.train_on_batch(X, X[::-1])
    return model


def saved(model, path):
    (model.save_weights if path.name.endswith("weights.h5") else model.save)(str(path))
    return str(path)


def problems(result):
    return {finding.kind for finding in result.findings if finding.severity != "info"}
