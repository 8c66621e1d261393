"""Findings in training. `python -m benchmarks.findings` runs all of the scenarios."""

import logging

import keras
import numpy as np
import pytest

import slotviz
from benchmarks.findings import problems
from benchmarks.findings.faults import FAULTS
from benchmarks.findings.healthy import HEALTHY
from tests.keras3.models import BATCH, X, Y, each_batch, fit, mlp


def alarms(source):
    return [each for each in source.findings if each.severity != "info" and not each.cause]


# The kind's first fault: the update that caused it, its first variable, and words of the message.
EXPECTED = {
    "nonfinite": (17, "hidden0/kernel", "6 variables at once ("),
    "spike": (21, "head/bias", "The loss jumped"),
    "step-size": (0, "hidden1/kernel", "too large"),
    "dead-units": (0, "hidden0/kernel", " of 64 units"),
    "unused-rows": (0, "hidden0/kernel", "1 of 20 rows of hidden0/kernel show no gradient: 7."),
    "vanishing": (0, "hidden0/kernel", "in head/kernel to"),
    "epsilon": (0, "hidden0/kernel", "100 % of the elements that have a gradient"),
    "precision": (0, "hidden1/kernel", "underflowed to 0 in float16"),
    "lr-mismatch": (32, None, "of 0 set by user code had no effect: update 32 applied 0.001"),
    "schedule": (10, None, "floor of 0.0001 at step 10"),
    "skipped-steps": (10, None, "skipped 150 batches in a row"),
    "frozen-moving": (32, "hidden0/kernel", "though trainable is False"),
    "not-training": (0, "raw/gain", "built without it"),
    "weight-decay": (0, "hidden0/kernel", "each update takes 10 % off"),
    "state-reset": (100_000, "hidden0/kernel", "step counter reads 100,000"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPECTED)
def test_a_planted_fault_gives_one_finding_with_its_evidence(kind):
    keras.utils.set_random_seed(7)
    run = next(iter(FAULTS[kind].values()))()
    (finding,) = run.findings if kind == "unused-rows" else alarms(run)
    step, path, words = EXPECTED[kind]
    assert (finding.kind, finding.step) == (kind, step)
    assert words in finding.message
    assert finding.advice
    assert (path in finding.variables) if path else not finding.variables
    if path:  # What a click opens is there.
        evidence = finding._evidence
        assert run.figure("heatmap", finding.variables[0], evidence.quantity, evidence.frame).data


@pytest.mark.thorough
def test_noisy_batches_after_a_new_optimizer_are_no_jump():
    keras.utils.set_random_seed(0)
    assert not alarms(HEALTHY["Transformer, fine-tuned with frozen layers"]())


def test_each_later_fit_at_another_rate_gets_its_early_readings():
    model = mlp(keras.optimizers.Adam(1e-3))
    run = slotviz.watch(model, every=10**6)
    for rate in (1e-3, 2e-3, 3e-3):
        model.optimizer.learning_rate.assign(rate)
        start = int(model.optimizer.iterations)
        fit(model, epochs=2)
        assert {start, start + 1, start + 3} <= set(run.series["step_size"].steps.tolist())


def test_no_advice_raises_a_rate_that_has_blown_the_loss_up():
    keras.utils.set_random_seed(0)
    findings = FAULTS["spike"]["a callback raises the rate 300-fold"]().findings
    assert {"spike", "not-learning"} <= {each.kind for each in findings}
    assert not [each for each in findings if "Raise the learning rate" in each.advice]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "MLP, mixed float16",
        "MLP, stairs, one fit for each epoch",
        "CNN, Nesterov SGD, warm-up and cosine to zero",
        "CNN, fine-tuned with frozen layers",
        "LSTM, RMSprop",
        "Transformer, AdamW, warm-up and cosine",
    ],
)
@pytest.mark.one_in(3)
def test_a_healthy_run_stays_quiet(name):
    keras.utils.set_random_seed(7)
    assert alarms(HEALTHY[name]()) == []


def spoiled(batch):
    x = X.copy()
    x[batch * BATCH, 0] = np.nan
    return x


def test_a_nan_loss_gets_a_frame_at_once_and_one_logged_warning(slotviz_log):
    model = mlp(keras.optimizers.Adam())
    run = slotviz.watch(model, every=1000)
    fit(model, spoiled(5), epochs=3)
    assert run.frames == [0, 6, 30]
    (record,) = [each for each in slotviz_log.records if each.levelno == logging.WARNING]
    assert "nonfinite: The loss became NaN at update 5" in record.getMessage()


def test_a_muted_kind_is_neither_listed_nor_logged(slotviz_log):
    model = mlp(keras.optimizers.Adam())
    run = slotviz.watch(model, mute="nonfinite")
    fit(model, spoiled(5))
    assert run.findings == []
    assert "nonfinite" not in slotviz_log.text


def test_a_step_known_only_between_readings_says_so(monkeypatch):
    model = mlp(keras.optimizers.Adam())
    run = slotviz.watch(model, every=10)
    monkeypatch.setattr(run._engine.pacer, "quick_frame_due", lambda: False)

    def spoil(batch):
        if batch == 8:  # An infinite second moment stops the element, and leaves the loss finite.
            velocity = model.optimizer._velocities[0]
            velocity.assign(np.where(np.arange(30).reshape(5, 6) == 15, np.inf, velocity.numpy()))

    fit(model, callbacks=[each_batch(spoil)])
    (finding,) = alarms(run)
    assert "between steps 8 and 10" in finding.message
    assert "[2, 3]" in finding.message
    assert finding.variables == ("a/kernel",)


def test_consequences_name_their_cause_and_a_muted_cause_frees_them():
    def train(**options):
        keras.utils.set_random_seed(7)
        problem = problems.regression(1e-9)
        problem.model.compile("adam", problem.loss)
        with slotviz.watch(problem.model, **options) as run:
            problem.fit(1)
        return run.findings

    cause, effect = train()
    assert (cause.kind, cause.cause, effect.kind, effect.cause) == (
        "epsilon",
        None,
        "step-size",
        cause,
    )
    assert [(each.kind, each.cause) for each in train(mute="epsilon")] == [("step-size", None)]


def test_frames_around_a_finding_survive_thinning():
    model, y = mlp(keras.optimizers.Adam()), np.tile(Y, (30, 1))
    y[41 * BATCH] *= 30
    run = slotviz.watch(model, every=1, memory="280kB")
    fit(model, np.tile(X, (30, 1)), y)
    assert [(each.kind, each.step) for each in alarms(run)] == [("spike", 41)]
    assert len(run.frames) < 20
    assert {41, 42} <= set(run.frames)


def test_a_new_episode_after_a_recovery_is_a_finding_of_its_own():
    model = mlp(keras.optimizers.SGD())
    weights, run = model.get_weights(), slotviz.watch(model)
    fit(model, spoiled(2))
    model.set_weights(weights)
    fit(model)
    fit(model, spoiled(4))
    assert [(each.kind, each.step) for each in alarms(run)] == [("nonfinite", 2), ("nonfinite", 24)]


def test_a_mask_of_infinities_and_an_average_kept_by_hand_are_no_faults():
    class Masked(keras.layers.Layer):
        def build(self, shape):
            start = keras.initializers.Constant(-np.inf)
            self.floor = self.add_weight(shape=shape[1:], initializer=start, trainable=False)
            self.average = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

        def call(self, x):
            self.average.assign(0.9 * self.average + 0.1 * keras.ops.mean(x, 0))
            return keras.ops.maximum(x, self.floor)

    model = mlp(keras.optimizers.Adam(), [Masked(trainable=False)])
    run = slotviz.watch(model)
    run.break_when("nonfinite", "stop")
    fit(model, epochs=3)
    assert (run.frames[-1], alarms(run), alarms(slotviz.snapshot(model))) == (30, [], [])


def _nan(problem):
    problem.x[0, 0] = np.nan


def _dead(problem):
    problem.model.layers[0].bias.assign(np.arange(64) % 2 * -100.0)


@pytest.mark.parametrize(
    ("kind", "make", "before", "after"),
    [
        (None, problems.mlp, None, None),
        ("nonfinite", lambda: problems.mlp(activation="tanh"), _nan, None),
        ("dead-units", problems.mlp, _dead, None),
        ("vanishing", lambda: problems.mlp([16] * 12, "sigmoid"), None, None),
        ("epsilon", lambda: problems.regression(1e-9), None, None),
        ("precision", lambda: problems.with_policy("bfloat16", problems.mlp), None, None),
        ("state-reset", problems.mlp, None, lambda p: p.model.optimizer.iterations.assign(0)),
    ],
)
def test_rules_on_one_state_run_on_snapshots_and_files(kind, make, before, after, tmp_path):
    keras.utils.set_random_seed(7)
    problem = make()
    problem.model.compile("adam", problem.loss)
    for step in (before, lambda problem: problem.fit(1), after):
        if step:
            step(problem)
    problem.model.save(tmp_path / "model.keras")
    for source in (problem.model, tmp_path / "model.keras"):
        assert [each.kind for each in alarms(slotviz.snapshot(source))] == [kind] * bool(kind)


def test_a_worse_spike_is_new_and_a_like_one_repeats_but_still_breaks():
    model, x, y = mlp(keras.optimizers.SGD(1e-9)), np.tile(X, (25, 1)), np.tile(Y, (25, 1))
    for batch, factor in ((20, 100), (90, 100), (160, 1e4)):
        y[batch * BATCH] = factor
    run = slotviz.watch(model, mute="step-size")
    fit(
        model,
        x,
        y,
        callbacks=[each_batch(lambda batch: batch == 50 and run.break_when("spike", "stop"))],
    )
    assert run.frames[-1] == 91
    (first,) = alarms(run)
    assert (first.step, "1 more like it" in first.message) == (20, True)
    run = slotviz.watch(model, mute="step-size")
    fit(model, x, y)
    assert [each.step - 91 for each in alarms(run)] == [20, 160]


def test_dead_units_describe_the_present_and_date_from_most_of_them():
    keras.utils.set_random_seed(7)
    problem = problems.mlp(activation="relu")
    bias = problem.model.layers[0].bias
    bias.assign(np.where(np.arange(64) < 40, -100, 0))
    run = problem.watch(keras.optimizers.Adam())
    problem.fit(
        1, [problems.at_batch(5, lambda: bias.assign(np.where(np.arange(64) < 44, -100, 0)))]
    )
    assert alarms(run)[0].step == 0
    assert "44 of 64 units of hidden0/kernel" in alarms(run)[0].message
    assert "40 of them none since step 0" in alarms(run)[0].message
    bias.assign(np.where(np.arange(64) < 20, -100, 0))
    problem.fit(1)
    assert "20 of 64 units" in alarms(run)[0].message
    bias.assign(np.zeros(64))
    problem.fit(1)
    assert not alarms(run)


def test_asking_for_the_findings_looks_at_a_loop_that_gave_no_word_of_its_end():
    weight, optimizer = keras.Variable(np.ones(3, "f4"), name="w"), keras.optimizers.SGD()
    run = slotviz.watch([weight], optimizer, budget=1e-9)
    for update in range(12):
        optimizer.apply([np.full(3, np.nan if update == 10 else 1, "f4")], [weight])
    assert "between steps 8 and 12" in alarms(run)[0].message


def test_a_breakpoint_fires_again_after_half_a_repair_but_not_for_a_fit_that_has_ended():
    model = mlp(keras.optimizers.Adam())
    weights, run = model.get_weights(), slotviz.watch(model)
    run.break_when("unused-rows", "stop")
    fit(model, X * [1, 1, 0, 1, 1])
    fit(model)
    assert run.frames[-1] == 20
    run.break_when("nonfinite", "stop")
    fit(model, spoiled(3))
    model.set_weights(weights)
    fit(model)
    assert run.frames[-2:] == [24, 25]


def test_a_modest_decay_is_not_blamed_for_tiny_gradients():
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2, use_bias=False)])
    model.compile(keras.optimizers.AdamW(0.01, weight_decay=0.004), "mse")
    run = slotviz.watch(model)
    fit(model, X * 1e-15, epochs=2)
    (finding,) = (each for each in run.findings if each.kind == "weight-decay")
    assert "inputs are not near zero" in finding.advice
