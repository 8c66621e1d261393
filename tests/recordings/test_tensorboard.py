"""`to_tensorboard`, read back by TensorBoard's own reader."""

import sys

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import slotviz
from tests.keras3.models import decay, decayed, fit, mlp


def events_in(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def test_series_and_histograms_match_the_optimizer(tmp_path):
    wide = keras.layers.Dense(900, activation="relu", name="wide")
    model = mlp(keras.optimizers.Adam(decay()), [wide])
    wide.bias.assign(np.arange(900) % 3 * -100.0)  # Dead units leave zeros in the velocity.
    with slotviz.watch(model, every=5) as run:
        fit(model)
    events = events_in(run.to_tensorboard(tmp_path / "logs/adam"))

    rates = events.Scalars("learning_rate")
    assert [each.step for each in rates] == list(range(10))
    np.testing.assert_allclose([each.value for each in rates], decayed(range(10)), rtol=1e-5)
    assert events.SummaryMetadata("learning_rate").summary_description == "Source: applied."
    assert [each.step for each in events.Histograms("a/kernel/weight")] == [0, 5, 10]

    optimizer = model.optimizer
    for tag, slot, slack in [
        ("a/kernel/momentum", optimizer._momentums[0], 0),
        ("wide/bias/velocity", optimizer._velocities[3], 0),
        ("wide/kernel/velocity", optimizer._velocities[2], 0.02),
    ]:
        values, found = slot.numpy().ravel().astype(float), events.Histograms(tag)[-1]
        histogram = found.histogram_value
        assert (found.step, histogram.num) == (10, values.size)
        assert (histogram.min, histogram.max) == (values.min(), values.max())
        assert histogram.sum == pytest.approx(values.sum())
        assert histogram.sum_squares == pytest.approx(np.square(values).sum())
        below = [np.count_nonzero(values <= limit) for limit in histogram.bucket_limit]
        # An element that lies on a limit may count for either side.
        np.testing.assert_allclose(
            np.cumsum(histogram.bucket), below, atol=1.01 + slack * values.size
        )
        assert ("sample" in events.SummaryMetadata(tag).summary_description) == bool(slack)
    assert events.Histograms("wide/bias/velocity")[-1].histogram_value.bucket[0] >= 600

    dashboard = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "logs")).Reload()
    assert "loss" in dashboard.PluginRunToTagToContent("scalars")["adam"]
    assert "a/kernel/velocity" in dashboard.PluginRunToTagToContent("histograms")["adam"]


def test_repeated_steps_and_nans_are_not_lost(tmp_path):
    model = mlp(keras.optimizers.SGD(0.5))
    with slotviz.watch(model) as run:
        fit(model)
        model.compile(keras.optimizers.SGD(0.25), "mse")
        fit(model, y=np.full((40, 2), np.nan))
    run.to_tensorboard(tmp_path)
    first, second = events_in(tmp_path), events_in(tmp_path / "segment-1")
    for events, rate in ((first, 0.5), (second, 0.25)):
        found = [(each.step, each.value) for each in events.Scalars("learning_rate")]
        assert found == [(step, rate) for step in range(10)]
    assert second.Scalars("nonfinite/a/kernel/weight")[-1].value == 30


def test_errors_name_the_next_step(tmp_path, monkeypatch):
    run = slotviz.watch(mlp("sgd"))
    (tmp_path / "file").touch()
    with pytest.raises(slotviz.SlotvizError, match="Cannot write"):
        run.to_tensorboard(tmp_path / "file")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(slotviz.SlotvizError, match="pip install tensorboard"):
        run.to_tensorboard(tmp_path)


def test_a_sampled_histogram_counts_the_sample_even_if_its_picture_is_pooled(tmp_path):
    weight, optimizer = keras.Variable(np.ones((128, 128), "f4"), name="w"), keras.optimizers.SGD()
    gradient = np.where(np.arange(128) < 64, np.nan, np.ones((128, 128))).astype("f4")
    with slotviz.watch([weight], optimizer, every=1, memory="1MB") as run:
        optimizer.apply([keras.ops.array(gradient)], [weight])
    (event,) = events_in(run.to_tensorboard(tmp_path)).Histograms("w/derived/update")
    assert event.histogram_value.num == sum(event.histogram_value.bucket) == 2048
