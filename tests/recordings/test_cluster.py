"""Two real workers on loopback, and the kinds of distribution that are refused."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import slotviz

pytestmark = pytest.mark.slow


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def run_job(loop, folder):
    cluster, workers = {"worker": free_addresses(2)}, []
    try:
        for index in range(2):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            env = {"TF_CONFIG": json.dumps(config), "TF_USE_LEGACY_KERAS": str(int(loop == "fit"))}
            with (folder / f"{index}.log").open("w") as log:
                command = [sys.executable, Path(__file__).with_name("worker.py"), loop, folder]
                workers.append(
                    subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
                )
        codes = [worker.wait(200) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    logs = [(folder / f"{index}.log").read_text() for index in range(2)]
    assert codes == [0, 0], logs
    return logs


@pytest.mark.parametrize("loop", ["custom", "fit"])
def test_two_workers_train_as_if_unwatched_and_the_chief_records(loop, tmp_path):
    logs = run_job(loop, tmp_path)
    assert "hit an error" not in "".join(logs)
    for index in range(2):
        unwatched = np.load(tmp_path / f"unwatched-{index}.npz")
        for name in ("watched", "chief-only"):
            state = np.load(tmp_path / f"{name}-{index}.npz")
            assert [a.tobytes() for a in state.values()] == [
                a.tobytes() for a in unwatched.values()
            ]

    written = sorted(path.name for path in tmp_path.glob("*.slotviz*"))
    assert written == ["job-0.slotviz", "saved-0.slotviz"]
    run, truth = slotviz.load(tmp_path / "job-0.slotviz"), np.load(tmp_path / "truth-0.npz")
    assert run.frames == list(range(7))
    assert run.learning_rate.source == "applied"
    np.testing.assert_allclose(run.learning_rate.values, 0.1 * 0.5 ** np.arange(6), rtol=1e-6)
    for name, key in {
        "kernel": ("a/kernel", "weight"),
        "velocity": ("a/kernel", "velocity"),
        "moving_mean": ("norm/moving_mean", "weight"),
    }.items():
        drawn = np.asarray(run.figure("heatmap", *key).data[0].z)
        np.testing.assert_array_equal(drawn.reshape(truth[name].shape), truth[name])
    # The third run named the same file. An error on the chief alone would have stalled the job.
    assert logs[0].count("Training goes on unrecorded") == 1


def test_parameter_servers_are_refused_by_name():
    command = [sys.executable, Path(__file__).with_name("coordinator.py"), *free_addresses(2)]
    env = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
    printed = subprocess.check_output(command, env=env, text=True, timeout=200)
    assert printed.count("cannot watch training under ParameterServerStrategy") == 2


def test_a_sharded_variable_is_refused_by_name_and_its_shards_can_be_watched():
    import tensorflow as tf
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    module, optimizer = tf.Module("net"), tf.keras.optimizers.SGD(0.5)
    module.table = ShardedVariable([tf.Variable(np.ones((2, 3), "f4"), name=n) for n in "ab"])
    with pytest.raises(slotviz.SlotvizError, match="ShardedVariable, which 'table' of 'net' is"):
        slotviz.watch(module, optimizer)
    shards = list(module.table.variables)
    with slotviz.watch(shards, optimizer) as run:
        optimizer.apply_gradients([(tf.ones((2, 3)), shard) for shard in shards])
    assert run.stats("b", "weight")["mean"].tolist() == [1, 0.5]
