"""Starts a training job for each line of JSON on its input, and prints the job's process id.

A job is a fork of this process, which spares each one the import of TensorFlow. It notes the time
and the loss of every update in a text file, by which a test can judge the recording.
"""

import json
import logging
import os
import resource
import signal
import sys
import time

import keras
import numpy as np

import slotviz


def job(path, steps=10**9, most_bytes=None, room_from=None, if_exists="error"):
    logging.basicConfig(filename=f"{path}.log")
    layers = [keras.layers.Dense(64, name="wide"), keras.layers.Dense(2, name="head")]
    model = keras.Sequential([keras.Input((64,)), *layers], name="job")
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.01, 100, 1)
    model.compile(keras.optimizers.SGD(schedule, momentum=0.9), "mse")
    x, y = np.random.default_rng(0).normal(size=(8, 64)), np.ones((8, 2))
    slotviz.watch(model, every=1, memory="2MB", record=path, if_exists=if_exists)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    if most_bytes:  # Writes fail as they do on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, unlimited[1]))
    with open(f"{path}.txt", "w", buffering=1) as notes:
        for _ in range(steps):
            loss = float(model.train_on_batch(x, y))
            notes.write(f"{time.time()} {loss!r}\n")
            time.sleep(0.02)
            if room_from and os.path.exists(room_from):
                resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            if os.path.exists(f"{path}.stop"):
                break


signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system reaps the jobs.
for line in sys.stdin:
    if process := os.fork():
        print(process, flush=True)
    else:
        job(**json.loads(line))
        break  # The script simply ends, and never detaches.
