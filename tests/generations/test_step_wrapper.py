"""`fit` is followed through its training function, and most steps skip the gate."""

import threading

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from slotviz.engine.gate import TrainingCall
from slotviz.sources.keras.tracking.callbacks import BatchRelay
from tests.generations.generations import KERAS2, KERAS3, WITH_FIT, linear_model
from tests.interrupts import interrupt_at, lines_of

NEWEST = WITH_FIT[0]
ROWS = np.random.default_rng(0).normal(size=(400, 3)).astype("f4")
TARGETS = ROWS @ np.ones((3, 2), "f4")


def compiled(generation, **options):
    model = linear_model(generation)
    rate = generation.keras.optimizers.schedules.InverseTimeDecay(0.01, 100, 1.0)
    model.compile(generation.optimizers.SGD(rate), "mse", **options)
    return model


def fit(model, y=TARGETS, **options):
    return model.fit(ROWS, y, 2, verbose=0, shuffle=False, **options)


def never_due(run, monkeypatch):
    """So that the machine's speed decides nothing."""
    pacer = run._engine.pacer
    for name in ("drain_due", "frame_due", "quick_frame_due"):
        monkeypatch.setattr(pacer, name, lambda *_: False)
    monkeypatch.setattr(pacer, "call_passed", lambda _: True)


@pytest.mark.parametrize("generation", WITH_FIT, ids=str)
def test_most_steps_pass_no_callback_and_no_gate_and_all_are_recorded(generation, monkeypatch):
    twin, model, seen, turns = compiled(generation), compiled(generation), [], []
    fit(twin, epochs=3)
    run, enter = slotviz.watch(model), TrainingCall.__enter__
    never_due(run, monkeypatch)
    monkeypatch.setattr(TrainingCall, "__enter__", lambda call: turns.append(0) or enter(call))
    monkeypatch.setattr(BatchRelay, "on_train_batch_end", lambda *_: pytest.fail("A callback."))
    looking = generation.keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.train_function)
    )
    fit(model, epochs=3, callbacks=[looking])
    assert len(turns) < 600 / 2
    assert seen == [model.train_function] * 3
    assert "slotviz" not in type(model.train_function).__module__
    np.testing.assert_allclose(run.learning_rate.values, 0.01 / (1 + np.arange(600) / 100), 1e-5)
    assert run._current().epochs == ((0, 0), (200, 1), (400, 2))
    assert {8, 64, 512, 600} <= set(run.frames)
    assert run.at(437).exact
    for ours, theirs in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("generation", WITH_FIT[:2], ids=str)
def test_a_jump_of_the_loss_among_such_steps_gets_its_frame(generation, monkeypatch):
    model, y = compiled(generation), TARGETS.copy()
    y[2 * 180] = 300
    run = slotviz.watch(model)
    never_due(run, monkeypatch)
    fit(model, y)
    assert 181 in run.frames
    assert [(each.kind, each.step) for each in run.findings][:1] == [("spike", 180)]


def test_a_job_and_a_breakpoint_from_another_thread_wait_for_one_step_at_most(monkeypatch):
    model, ran_at = compiled(NEWEST), []
    run = slotviz.watch(model)
    never_due(run, monkeypatch)
    model.make_train_function()
    step = model.train_function

    def order(counter):
        if counter == 150:
            run._engine.submit(lambda: ran_at.append(int(model.optimizer.iterations)))
        elif counter == 170:
            run.break_when(171, "stop")

    def stepping(*arguments):
        thread = threading.Thread(target=order, args=[int(model.optimizer.iterations)])
        thread.start()
        thread.join()
        return step(*arguments)

    model.train_function = stepping
    fit(model, epochs=2)
    assert (ran_at, int(model.optimizer.iterations)) == ([151], 171)
    assert model.train_function is stepping


@pytest.mark.parametrize("generation", WITH_FIT[:2], ids=str)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_several_batches_in_a_call_and_data_of_unknown_length(generation):
    # Keras 2 refuses the two together.
    model = compiled(generation, steps_per_execution=3 if generation in KERAS3 else 1)
    data = tf.data.Dataset.from_tensor_slices((ROWS, TARGETS)).filter(lambda *_: True).batch(2)
    with slotviz.watch(model) as run:
        model.fit(data, epochs=2, verbose=0, shuffle=False)
    # Keras 2 counts the call that finds the data's end as well, watched or not.
    assert (len(run.series["loss"]), run.frames[-1]) == (400, int(model.optimizer.iterations))


@pytest.mark.slow
@pytest.mark.parametrize("generation", [*KERAS3, KERAS2], ids=str)
@pytest.mark.one_in(2)
def test_after_an_interrupt_at_any_line_of_such_a_step_the_run_goes_on_whole(
    generation, monkeypatch
):
    model = compiled(generation)
    run = slotviz.watch(model)
    never_due(run, monkeypatch)
    fit(model)
    data = tf.data.Dataset.from_tensors((ROWS[:2], TARGETS[:2])).repeat(7)

    def train():
        model.fit(data, verbose=0, shuffle=False)

    within = ["sources/keras/tracking/step_wrapper", "sources/keras/tracking/turns"]
    within += ["sources/keras/replay/batches"]
    places = lines_of(train, within)
    assert sum(interrupt_at(place, train) for place in places) > 40
    assert run.learning_rate.steps.tolist() == list(range(int(model.optimizer.iterations)))
    assert "slotviz" not in type(model.train_function).__module__
    train()
    assert run.at(int(model.optimizer.iterations) - 1).exact
