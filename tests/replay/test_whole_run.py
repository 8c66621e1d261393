"""The findings, the explanation and the view must tell one story about a run."""

import numpy as np
import pytest

import slotviz
from slotviz.api.replay_desk import _outcome, _Shown
from slotviz.core.text import plain
from tests.replay.problems import BATCH, BATCHES, fit, keras, net, regression


@pytest.mark.parametrize(
    ("value", "digits", "text"),
    [(19.6, 1, "20"), (31_140, 3, "31100"), (0.01234, 2, "0.012"), (3.2e9, 3, "3.2e+09")],
)
def test_an_everyday_number_has_no_exponent(value, digits, text):
    assert plain(value, digits) == text


def test_a_bad_label_that_comes_again_in_short_epochs():
    x, y = regression()
    y[10 * BATCH] = -999
    model = net(keras.optimizers.Adam(0.01))
    run = slotviz.watch(model)
    fit(model, x, y, epochs=4)
    (spike,) = [each for each in run.findings if each.kind == "spike"]
    assert "(3 more like it since)" in spike.message
    why = run.explain()
    assert "e+0" not in repr(spike) + why.verdict
    assert len(why.cures) == 2
    for cure in why.cures:
        assert f"after {cure.change['updates']} updates" in cure._outcome
    # The branch ends at the step at which the run meets the bad label again.
    branch = run.what_if(10, updates=BATCHES + 1, skip=[10])
    told = _outcome(_Shown(branch=branch, branch_at=10), run._current())
    assert told.run_loss < 10 < run.series["loss"].values[10 + BATCHES]


def test_an_update_that_unscaled_inputs_made_too_large():
    x, y = regression()
    model = net()
    run = slotviz.watch(model)
    fit(model, 1000 * x, y)
    why = run.explain()
    assert (run.findings[0].kind, why.cause) == ("input-scale", "update")
    assert why.verdict.endswith(f"root cause, input-scale. {run.findings[0].advice}")


def test_a_collapse_after_a_short_warm_up():
    x, y = regression()
    rate = keras.optimizers.schedules.CosineDecay(0.0, 200, warmup_target=1.0, warmup_steps=3)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model = net(keras.optimizers.Adam(rate), lambda layers: [layers.Activation("tanh")], loss=loss)
    run = slotviz.watch(model, mute=["spike", "diverged"])
    fit(model, x, np.float32(np.sin(50 * y) > 0), epochs=3)
    first = run.findings[0]
    assert first.kind == "step-size"
    assert first.advice.endswith("lengthen the warm-up, which was over at step 3.")
    assert "The finding step-size still stands" in run.explain(0).verdict


@pytest.mark.parametrize(("is_mended", "step"), [(True, 60), (False, 70)])
def test_a_spike_that_a_rewind_has_undone_is_a_note_once_the_run_has_got_past_it(is_mended, step):
    x, y = regression(90 * BATCH)
    bad = y.copy()
    bad[70 * BATCH] = 900
    model = net(keras.optimizers.Adam(0.01))
    run = slotviz.watch(model)
    fit(model, x, bad)
    run.rewind(step)
    again = x, (y if is_mended else bad)
    fit(model, *(each[step * BATCH : 85 * BATCH] for each in again))
    assert "[warning] spike" in repr(run.summary())
    fit(model, *(each[85 * BATCH :] for each in again))
    told = repr(run.summary())
    assert ("Undone by the rewind to step 60" in told) == is_mended
    assert ("[warning] spike" in told) != is_mended
