"""Who changed the learning rate, what had no effect, and what is planned."""

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations import loops
from tests.generations.generations import KERAS2, KERAS3, STEPS, WITH_FIT, X, Y, rate_at

each_generation = pytest.mark.parametrize("generation", WITH_FIT, ids=str)


def fit(model, epochs=1, *callbacks, **options):
    x, y = X.reshape(-1, 3), Y.reshape(-1, 2)
    model.fit(x, y, 4, epochs, verbose=0, callbacks=list(callbacks), **options)


def watched(generation, rate=0.01):
    model, optimizer, _ = loops.fit(generation, lambda: generation.optimizers.Adam(rate))
    return model, optimizer, slotviz.watch(model)


def trace(run, name):
    return next(each for each in run.figure("timeline").data if each.name == name)


def alarms(run):
    return [each for each in run.findings if each.severity != "info" and not each.cause]


@each_generation
def test_each_change_names_its_author(generation, tmp_path):
    model, optimizer, run = watched(generation)

    class Halve(generation.keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 3:
                optimizer.learning_rate.assign(0.005)

    fit(model, 1, Halve())
    saved = tf.train.Checkpoint(rate=optimizer.learning_rate).write(str(tmp_path / "rate"))
    optimizer.learning_rate = 0.002
    fit(model)
    fit(model, 1, generation.keras.callbacks.LearningRateScheduler(lambda epoch: 0.001))
    tf.train.Checkpoint(rate=optimizer.learning_rate).restore(saved)
    fit(model)
    assert trace(run, "changes").text == (
        "step 4: 0.01 → 0.005 (Halve)",
        "step 6: 0.005 → 0.002 (user code)",
        "step 12: 0.002 → 0.001 (LearningRateScheduler)",
        "step 18: 0.001 → 0.005 (a checkpoint load)",
    )
    assert not alarms(run)


def halving(keras, name):
    """A callback that halves the rate once, between the second epoch and the third."""
    callbacks = keras.callbacks

    def halve(epoch, logs=None):
        if epoch == 1:
            optimizer = callback.model.optimizer
            optimizer.learning_rate = float(optimizer.learning_rate.numpy()) / 2

    class Own(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            halve(epoch)

    class Heir(callbacks.ReduceLROnPlateau):
        pass

    plateau = {"monitor": "loss", "factor": 0.5, "patience": 1, "min_delta": 1e9}
    callback = {
        "ReduceLROnPlateau": callbacks.ReduceLROnPlateau(**plateau),
        "LearningRateScheduler": callbacks.LearningRateScheduler(lambda e: 0.01 / (1 + (e > 1))),
        "LambdaCallback": callbacks.LambdaCallback(on_epoch_end=halve),
        "Own": Own(),
        "Heir": Heir(**plateau),
    }[name]
    return callback


@each_generation
@pytest.mark.parametrize(
    "name", ["ReduceLROnPlateau", "LearningRateScheduler", "LambdaCallback", "Own", "Heir"]
)
@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "loss scale"])
@pytest.mark.parametrize(
    "policy",
    [
        "mixed_float16",
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("float32", "mixed_bfloat16")),
    ],
)
@pytest.mark.one_in(4)
def test_the_author_is_named_under_every_wrapper_and_precision(generation, name, wrapped, policy):
    keras, optimizer = generation.keras, generation.optimizers.SGD(0.01)
    if wrapped:
        holder = keras.optimizers if generation in KERAS3 else keras.mixed_precision
        optimizer = holder.LossScaleOptimizer(optimizer, initial_scale=4)
    keras.mixed_precision.set_global_policy(policy)
    try:
        model, *_ = loops.fit(generation, lambda: optimizer)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    with slotviz.watch(model) as run:
        fit(model, 3, halving(keras, name))
    (text,) = trace(run, "changes").text
    assert text.endswith(f": 0.01 → 0.005 ({name})")
    assert not alarms(run)


@each_generation
def test_a_schedule_is_the_author_of_its_own_drop(generation):
    schedule = generation.keras.optimizers.schedules.PiecewiseConstantDecay([3], [0.01, 0.001])
    model, _, run = watched(generation, schedule)
    fit(model)
    assert trace(run, "changes").text == ("step 4: 0.01 → 0.001 (schedule)",)


@each_generation
def test_a_schedule_assigned_after_tracing_is_reported_beside_the_applied_rate(generation):
    model, optimizer, run = watched(generation)
    fit(model)
    unused = optimizer.learning_rate  # Keras 2 would free the variable that the graph reads.
    optimizer.learning_rate = generation.schedule()
    fit(model)
    reported = run.series["learning_rate (reported)"]
    assert (reported.source, reported.steps.tolist()) == ("reported", list(range(6, 12)))
    np.testing.assert_allclose(reported.values, rate_at(range(6, 12)), 1e-5)
    np.testing.assert_allclose(run.learning_rate.values, float(unused.numpy()), 1e-6)
    (finding,) = alarms(run)
    assert (finding.kind, finding.step) == ("lr-mismatch", 6)
    assert trace(run, "no effect").x == (6,)


@each_generation
@pytest.mark.parametrize("builds_on_it", [False, True])
def test_a_scheduler_that_overwrites_a_plateau_cut_is_named(generation, builds_on_it):
    model, _, run = watched(generation)
    callbacks = generation.keras.callbacks
    plateau = callbacks.ReduceLROnPlateau("loss", 0.1, 0, min_delta=100)
    fit(
        model,
        3,
        plateau,
        callbacks.LearningRateScheduler(lambda _, now: 0.9 * now if builds_on_it else 0.01),
    )
    texts = [each.message for each in alarms(run)]
    assert len(texts) == (not builds_on_it)
    assert all(
        "by ReduceLROnPlateau had no effect" in t and "LearningRateScheduler" in t for t in texts
    )


@each_generation
def test_the_plan_is_there_before_the_first_update_and_comes_true(generation):
    model, _, run = watched(generation, generation.schedule())
    fit(model)
    plans = []

    class Peek(generation.keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            plans.append(run._current().plan)

    fit(model, 4, Peek(), initial_epoch=1)
    plan = plans[0]
    assert plan.positions.tolist() == list(range(STEPS, 4 * STEPS))
    assert plan.epochs.tolist() == [[6, 1], [12, 2], [18, 3]]
    np.testing.assert_allclose(plan.values, run.learning_rate.values[STEPS:], 1e-6)


@pytest.mark.parametrize("generation", KERAS3, ids=str)
def test_the_plan_under_accumulation_is_what_keras_applies(generation):
    schedule = generation.keras.optimizers.schedules.PolynomialDecay(1.0, 10, 0.0)
    model, *_ = loops.fit(
        generation, lambda: generation.optimizers.SGD(schedule, gradient_accumulation_steps=4)
    )
    run = slotviz.watch(model)
    fit(model, 3)
    np.testing.assert_allclose(run._current().plan.values, [0.7, 0.3, 0, 0], atol=1e-6)
    assert "With accumulation" in next(f for f in run.findings if f.kind == "schedule").advice


@each_generation
@pytest.mark.parametrize(
    ("boundaries", "rates", "told"),
    [
        ([5, 150_000], [0.1, 0.5, 0.001], "down from 0.5 to 0.001 at step 150,001,"),
        ([150_000], [0.5, 0.25], "floor of 0.25 at step 150,001,"),
        ([1_234_567], [0.5, -1.0], "rate of -1 at step 1,234,568."),
        (None, None, "down from 0.5 to"),
    ],
    ids=["spent", "floor", "negative", "peak"],
)
def test_a_long_plan_names_the_exact_step_and_peak(generation, boundaries, rates, told):
    schedules = generation.keras.optimizers.schedules

    class Spike(schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 * tf.exp(-tf.abs(tf.cast(step, "float32") - 4321) / 1000)

    class StopAtOnce(generation.keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    schedule = schedules.PiecewiseConstantDecay(boundaries, rates) if rates else Spike()
    model, _, run = watched(generation, schedule)
    fit(model, 500_000, StopAtOnce())
    assert told in next(each.message for each in run.findings if each.kind == "schedule")


@each_generation
def test_a_later_fit_names_the_peak_that_an_earlier_one_passed(generation):
    schedules = generation.keras.optimizers.schedules
    schedule = schedules.PiecewiseConstantDecay([1, 2, 40], [0.01, 0.05, 0.01, 1e-5])
    model, _, run = watched(generation, schedule)
    fit(model, 1)
    fit(model, 1)
    fit(model, 100)
    told = [each.message for each in run.findings if each.kind == "schedule"]
    assert "down from 0.05 to 1e-05 at step 41," in told[-1]


@each_generation
def test_a_warm_up_that_outlasts_the_plan_names_its_exact_peak(generation):
    schedules = generation.keras.optimizers.schedules

    class Triangle(schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 * tf.maximum(0.0, 1 - tf.abs(tf.cast(step, "float32") / 4000 - 1))

    model, _, run = watched(generation, Triangle())
    fit(model, 2)
    assert next(f.message for f in run.findings if f.kind == "schedule").endswith(" of 0.5.")


def test_a_scheduler_is_asked_ahead_only_if_that_can_change_nothing():
    calls = []

    def noting(epoch):
        calls.append(epoch)
        return 0.01

    model, _, run = watched(KERAS2)
    fit(model, 3, KERAS2.keras.callbacks.LearningRateScheduler(lambda epoch, now: now / 2))
    assert run._current().plan.values.tolist() == pytest.approx([5e-3, 2.5e-3, 1.25e-3, 1.25e-3])
    fit(model, 2, KERAS2.keras.callbacks.LearningRateScheduler(noting))
    assert run._current().plan is None
    assert calls[-1:] == [1]
    assert len(calls) == 2


def test_a_dataset_of_unknown_length_is_planned_after_its_first_epoch():
    schedule = KERAS2.keras.optimizers.schedules.CosineDecay(0.01, 8, alpha=0.5)
    model, _, run = watched(KERAS2, schedule)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True)
    model.fit(data, epochs=20, verbose=0)
    # Keras 2 may count the call that finds the data used up, so these are not always 6 and 119.
    history = run._current()
    planned = history.locate(history.plan.positions)[0]
    assert planned.tolist() == run.learning_rate.steps[STEPS:].tolist()
    assert [(each.kind, each.step) for each in alarms(run)] == [("schedule", 8)]


@each_generation
def test_skipped_batches_and_the_scale_are_series(generation):
    keras = generation.keras
    wrapper = (
        keras.optimizers if generation in KERAS3 else keras.mixed_precision
    ).LossScaleOptimizer
    model, *_ = loops.fit(
        generation, lambda: wrapper(generation.optimizers.SGD(0.01), initial_scale=64)
    )
    y = Y.copy()
    y[[2, 3, 5]] = np.inf
    with slotviz.watch(model) as run:
        model.fit(X.reshape(-1, 3), y.reshape(-1, 2), 4, shuffle=False, verbose=0)
    assert run.series["skipped"].values.tolist() == [0, 0, 2, 1]
    assert run.series["loss_scale"].values.tolist() == [64, 64, 16, 8]
    assert not alarms(run)


@each_generation
def test_resetting_the_rate_after_a_callbacks_last_word_is_no_fault(generation):
    model, optimizer, run = watched(generation)
    fit(model, 2, generation.keras.callbacks.ReduceLROnPlateau("loss", 0.1, 0, min_delta=100))
    optimizer.learning_rate = 0.01
    fit(model)
    assert (alarms(run), trace(run, "no effect").x) == ([], (12,))
