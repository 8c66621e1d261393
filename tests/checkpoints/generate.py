"""Writes the checkpoint fixtures with whichever TensorFlow runs it, from 1.15 on Python 3.7 up.

    python tests/checkpoints/generate.py tests/fixtures/checkpoints

Beside each set of files, `expected.npz` holds what was saved, read through the framework's own
accessors. This script does not use slotviz.
"""

import os
import sys

import numpy as np
import tensorflow as tf

STEPS, RATE = 3, 0.03125
_rng = np.random.RandomState(0)
X, Y = _rng.normal(size=(4, 3, 3, 1)).astype("f4"), _rng.normal(size=(4, 2)).astype("f4")


def trained_model(keras, optimizer):
    """Has a submodel, moving statistics, a frozen layer and two layers of one shape."""
    layers = keras.layers
    encoder = keras.Sequential(name="encoder")
    encoder.add(layers.Conv2D(2, 2, name="conv", input_shape=(3, 3, 1)))
    encoder.add(layers.BatchNormalization(name="norm"))
    inputs = keras.Input((3, 3, 1))
    hidden = layers.Dense(2, name="fixed", trainable=False)(layers.Flatten()(encoder(inputs)))
    outputs = layers.Dense(2, name="a_head")(layers.Dense(2, name="middle")(hidden))
    model = keras.Model(inputs, outputs, name="net")
    model.compile(optimizer, "mse")
    for _ in range(STEPS):
        model.train_on_batch(X, Y)
    return model


def named_weights(model):
    inner = [(f"encoder/{layer.name}", layer) for layer in model.get_layer("encoder").layers]
    outer = [(name, model.get_layer(name)) for name in ("fixed", "middle", "a_head")]
    for prefix, layer in inner + outer:
        for weight in layer.weights:
            yield f"{prefix}/{weight.name.split('/')[-1].split(':')[0]}", weight


def moments(model, weight):
    optimizer = model.optimizer
    if hasattr(optimizer, "get_slot"):
        return optimizer.get_slot(weight, "m"), optimizer.get_slot(weight, "v")
    trained = [id(each) for each in model.trainable_weights]
    index = trained.index(id(weight))
    if hasattr(optimizer, "_momentums"):
        return optimizer._momentums[index], optimizer._velocities[index]
    return optimizer.weights[1 + index], optimizer.weights[1 + len(trained) + index]


def write_keras(folder, keras, optimizer, formats):
    os.makedirs(folder)
    model = trained_model(keras, optimizer)
    value = getattr(keras.backend, "get_value", np.array)
    expected = {}
    for path, weight in named_weights(model):
        expected[f"{path}|weight"] = value(weight)
        if any(weight is each for each in model.trainable_weights):
            expected[f"{path}|m"], expected[f"{path}|v"] = map(value, moments(model, weight))
    np.savez(f"{folder}/expected.npz", **expected)
    for name in formats:
        path = f"{folder}/{name}"
        if name == "checkpoint":
            tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(f"{folder}/tf/ckpt")
        elif name == "sharded.weights.json":
            model.save_weights(path, max_shard_size=2e-7)
        elif name.endswith("weights.h5"):
            model.save_weights(path)
        elif name == "exported":
            model.export(path, verbose=False)
        else:
            model.save(path)
        for graph in ("saved_model.pb", "keras_metadata.pb", "fingerprint.pb"):
            if os.path.isfile(f"{path}/{graph}"):  # Large, and not needed to read the variables.
                os.remove(f"{path}/{graph}")


def write_saver(folder):
    v1 = tf.compat.v1
    os.makedirs(folder)
    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope("conv1"):
            kernel, bias = v1.get_variable("kernel", (2, 2, 1, 2)), v1.get_variable("bias", (2,))
        loss = tf.reduce_sum(tf.square(tf.nn.conv2d(X, kernel, [1] * 4, "VALID") + bias))
        optimizer = v1.train.AdamOptimizer(RATE)
        train = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        for _ in range(STEPS):
            session.run(train)
        expected = {}
        for variable in (kernel, bias):
            expected[f"{variable.op.name}|weight"] = variable
            for name in "mv":
                expected[f"{variable.op.name}|{name}"] = optimizer.get_slot(variable, name)
        np.savez(f"{folder}/expected.npz", **session.run(expected))
        saver = v1.train.Saver(save_relative_paths=True)
        saver.save(session, f"{folder}/bare", write_meta_graph=False, write_state=False)
        saver.save(session, f"{folder}/model.ckpt", STEPS, strip_default_attrs=True)


def main(root):
    version = ".".join(tf.__version__.split(".")[:2])
    os.makedirs(root, exist_ok=True)
    os.chdir(root)  # Keeps absolute paths out of the files.
    keras, name = tf.keras, f"tf{version}"
    write_saver(f"{name}-saver")
    if version == "1.15":
        import keras as standalone

        write_keras(f"{name}-keras2.2", standalone, standalone.optimizers.Adam(RATE), ["model.h5"])
        write_keras(f"{name}-v2", keras, keras.optimizers.Adam(RATE), ["model.h5", "checkpoint"])
        return
    common = ["model.keras", "model.weights.h5", "model.h5", "checkpoint"]
    if version in ("2.12", "2.15"):
        write_keras(f"{name}-keras2", keras, keras.optimizers.Adam(RATE), [*common, "saved"])
        write_keras(f"{name}-v2", keras, keras.optimizers.legacy.Adam(RATE), common[2:])
    else:
        formats = [*common, "sharded.weights.json", "exported"]
        write_keras(f"{name}-keras3", keras, keras.optimizers.Adam(RATE), formats)


if __name__ == "__main__":
    main(sys.argv[1])
