"""Things that users combine with a watched run, and that must neither hang it nor mislead."""

import threading

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from slotviz.view.messages import InspectionRequest, OverviewRequest
from tests.generations import loops
from tests.generations.generations import KERAS3, STEPS, WITH_FIT, X, Y, linear_model

NEWEST = WITH_FIT[0]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("where", ["schedule", "rule"])
@pytest.mark.parametrize("mode", ["graph", "eager", "py_function"])
def test_a_schedule_or_update_rule_may_read_the_run(where, mode):
    runs = []

    def peek():
        return np.float32(0 * sum(len(run.series) + len(run.findings) for run in runs))

    def zero():
        return tf.reshape(
            tf.py_function(peek, [], "float32") if mode == "py_function" else peek(), []
        )

    class Schedule(NEWEST.keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.25 + zero()

    class Rule(NEWEST.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            if not hasattr(self, "extra"):  # Keras 2 calls this at every trace.
                self.extra = [self.add_variable(each.shape) for each in variables]

        def update_step(self, gradient, variable, *rate):
            super().update_step(gradient + zero(), variable, *rate)

    optimizer = Rule(0.25) if where == "rule" else NEWEST.optimizers.SGD(Schedule())
    model, _, train = loops.fit(NEWEST, lambda: optimizer, run_eagerly=mode == "eager")
    runs.append(slotviz.watch(model))
    train()
    assert runs[0].learning_rate.values.tolist() == [0.25] * STEPS


def test_set_slot_raises_if_the_framework_refuses_the_write(monkeypatch):
    model, _, train = loops.fit(NEWEST, NEWEST.adam)
    run = slotviz.watch(model)
    train()
    monkeypatch.setattr(type(model.optimizer.variables[-1]), "assign", lambda *_, **__: 1 / 0)
    with pytest.raises(slotviz.SlotvizError, match=r"Could not set .* \(ZeroDivisionError"):
        run.set_slot("dense/kernel", NEWEST.moments[0], 7.0)
    assert not run._current().markers


def test_set_slot_raises_once_the_session_is_closed():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        weight, optimizer = v1.get_variable("w", [3]), v1.train.MomentumOptimizer(0.1, 0.9)
        update = optimizer.minimize(tf.reduce_sum(weight * weight))
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            run = slotviz.watch([weight], optimizer, session=session)
            session.run(update)
    with pytest.raises(slotviz.SlotvizError, match="session is closed"):
        run.set_slot("w", "momentum", 7.0)
    assert (run._current().markers, run.frames[-1]) == ((), 1)


@pytest.mark.parametrize("pressed", ["during a fit", "between two"])
def test_stop_ends_a_loop_of_fits_and_says_so(pressed, shell):
    model, optimizer, train = loops.fit(NEWEST, NEWEST.adam)
    run = slotviz.watch(model)
    if pressed == "during a fit":
        run.break_when(lambda _: run._current().step == 2 and run._engine.halting.order("stop"))
    shell.user_ns.update(train=train, press=lambda: run._engine.halting.order("stop"))
    loop = "for _ in range(5):\n    train()" + "; press()" * (pressed == "between two")
    assert "this later call of fit does not start" in str(shell.run_cell(loop).error_in_exec)
    stopped_at = int(optimizer.iterations.numpy())
    assert stopped_at == (2 if pressed == "during a fit" else STEPS)
    shell.run_cell("train(); press()").raise_error()
    shell.run_cell("train()").raise_error()
    assert int(optimizer.iterations.numpy()) == stopped_at + 2 * STEPS


def test_a_method_that_cannot_be_hooked_is_named():
    class Compiled(NEWEST.optimizers.SGD):
        @tf.function
        def apply_gradients(self, pairs):
            super().apply_gradients(pairs)

    run = slotviz.watch(linear_model(NEWEST), Compiled())
    assert "cannot follow calls of Compiled.apply_gradients" in repr(run)


@pytest.mark.parametrize("generation", KERAS3, ids=str)
def test_a_callback_list_that_chose_threads_is_called_in_step(generation, monkeypatch):
    monkeypatch.setattr("keras.src.backend.IS_THREAD_SAFE", True)  # As on JAX and PyTorch.
    model, optimizer, _ = loops.fit(generation, generation.adam)
    theirs = generation.keras.callbacks.CallbackList([], add_history=True, model=model)
    assert theirs._async_train
    run, threads = slotviz.watch(model), set()
    run.break_when(lambda _: threads.add(threading.current_thread()))
    run.break_when(20, "stop")
    model.fit(np.tile(X[0], (64, 1)), np.tile(Y[0], (64, 1)), 4, verbose=0, callbacks=theirs)
    assert (int(optimizer.iterations), run.frames[-1]) == (20, 20)
    assert (threads, theirs._async_train) == ({threading.current_thread()}, True)


@pytest.mark.parametrize("generation", WITH_FIT, ids=str)
def test_restoring_a_savepoint_repeats_the_training_after_it(generation):
    model, _, train = loops.fit(generation, generation.adam)
    source = slotviz.watch(model, layers="dense/bias")._tracker.source
    train()
    savepoint = source.capture()
    train()
    expected = model.get_weights()
    source.restore(savepoint)
    train()
    np.testing.assert_equal(model.get_weights(), expected)


def test_a_past_frame_is_described_as_it_was_also_in_a_recording(tmp_path):
    keras = NEWEST.keras
    layers = [keras.layers.Dense(size, name=name) for size, name in ((4, "a"), (2, "b"))]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(NEWEST.optimizers.Adam(0.5, beta_1=0.75), "mse")
    live = slotviz.watch(model)
    loops._fit(model)()
    layers[0].trainable = False
    model.compile(NEWEST.optimizers.SGD(0.125), "mse")
    loops._fit(model)()
    for run in (live, slotviz.load(live.save(tmp_path / "run.slotviz"))):
        ask, square = run._provider().answer, NEWEST.moments[1]
        then = ask(InspectionRequest("a/kernel", STEPS))
        assert [panel.name for panel in then.panels] == ["weight", *NEWEST.moments]
        assert (then.past.note, then.past.optimizers[0].name) == ("", "Adam")
        assert dict(then.past.optimizers[0].hyperparameters)["beta_1"] == "0.75"
        assert not ask(InspectionRequest("a/kernel")).past
        assert ask(OverviewRequest(square, "rms", "")).paths[0] == "a/kernel"
        assert "a/kernel" in ask(OverviewRequest("derived/update", "rms", "")).paths
        assert run.figure("overview", quantity=square).data
