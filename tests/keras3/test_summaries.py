"""`summary` and `to_dataframe`, and the new series wherever a run is stored or exported."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import slotviz
from slotviz.api import cli
from tests.keras3.models import BATCHES, X, Y, fit, mlp, state_of

SECRET = np.float32(0.87654321)  # In the middle of the inputs' range, so that no statistic is it.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("summaries") / "job.slotviz", X.copy()
    x[:, 2] = SECRET
    model = mlp(keras.optimizers.Adam(0.01, global_clipnorm=1.5), metrics=["mae"])
    with slotviz.watch(model, name="<b>$1 $2", record=path) as run:
        history = fit(model, x, validation_data=(x, Y), epochs=3).history
    return run, path, history


def test_a_summary_tells_the_same_of_a_run_and_of_its_recording(saved, capsys):
    run, path, history = saved
    text, norms = str(run.summary()), run.series["grad_norm"].values
    for words in (
        "Adam, step 30",
        f"The validation loss is {history['val_loss'][-1]:.4g}.",
        f"mae {history['mae'][-1]:.4g}",
        "The learning rate (applied) was 0.01 throughout.",
        f"at most {norms.max():.3g}, at update {norms.argmax()}.",
        f"Clipping changed {100 * np.mean(norms > 1.5):.0f} % of the updates.",
        "under mean_squared_error",
        "Not checked\n  Slow learning, since 30 updates may be too few to tell.",
    ):
        assert words in text
    loaded = str(slotviz.load(path).summary())
    assert loaded == text.partition("\nReplay")[0].replace("30, detached", "30, finished")
    assert cli.main(["show", str(path)]) == 0
    assert loaded in capsys.readouterr().out


def test_a_name_stays_text_and_no_sample_is_stored(saved):
    run, path, _ = saved
    assert "<b>&lt;b&gt;$1 $2: " in run.summary()._repr_html_()
    stored = path.read_bytes()
    assert not any(
        each in stored for each in (SECRET.tobytes(), np.float64(SECRET).tobytes(), b"0.8765")
    )


def test_the_tables_hold_what_the_series_and_stats_do(saved):
    run, path, history = saved
    series, stats = run.to_dataframe(), slotviz.load(path).to_dataframe("stats")
    assert list(series) == ["step", "segment", "name", "variable", "value", "source"]
    validation = series.query("name == 'val_loss'")
    assert (validation.step.tolist(), set(validation.source)) == ([9, 19, 29], {"epoch"})
    assert validation.value.tolist() == history["val_loss"]
    norms = series.query("name == 'grad_norm'")
    assert norms[norms.variable.isna()].value.tolist() == run.series["grad_norm"].values.tolist()
    assert len(norms.query("variable == 'a/bias'")) == 3 * BATCHES
    assert list(stats)[:5] == ["step", "segment", "variable", "quantity", "min"]
    rows = stats.query("variable == 'a/kernel' and quantity == 'velocity'")
    assert rows.rms.tolist() == run.stats("a/kernel", "velocity")["rms"].tolist()
    with pytest.raises(slotviz.SlotvizError, match="Choose from 'series', 'stats', 'findings'"):
        run.to_dataframe("frames")


def test_a_comparisons_table_names_each_run(saved):
    model, x = mlp("adam"), X.copy()
    x[5, 1] = np.nan
    with slotviz.watch(model, name="spoiled") as spoiled:
        fit(model, x)
    compared = slotviz.compare(spoiled, saved[1])
    assert set(compared.to_dataframe().run) == {"spoiled", "job"}  # The latter by its file.
    findings = compared.to_dataframe("findings").query("severity == 'error'")
    assert findings[["run", "kind", "step"]].values.tolist() == [["spoiled", "nonfinite", 1]]


def test_a_run_that_has_not_trained_has_empty_tables_and_says_so():
    run = slotviz.watch(mlp("adam"))
    assert len(run.to_dataframe()) == 0
    assert "There has been no update yet." in str(run.summary())


def test_without_pandas_the_error_says_what_to_install(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(slotviz.SlotvizError, match="pip install pandas"):
        saved[0].to_dataframe()


def test_the_timeline_draws_validation_over_the_loss_and_the_whole_gradient_norm(saved):
    axes = {trace.name: trace.yaxis for trace in saved[0].figure("timeline").data}
    assert (axes["val_loss"], axes["val_mae"]) == (axes["loss"], axes["mae"])
    assert len({axes[name] for name in ("loss", "mae", "grad_norm", "clipped")}) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"steps_per_execution": 4}], ids=str
)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.one_in(3)
def test_measuring_gradients_and_batches_changes_no_bit(options, policy):
    ids, labels = (abs(X) * 7).astype("i4") % 9, (Y[:, 0] > 0) * 1

    def train(watch):
        keras.utils.set_random_seed(3)
        layers = keras.layers
        parts = [layers.Embedding(9, 4, dtype=policy), layers.Conv1D(8, 2, dtype=policy)]
        parts += [layers.BatchNormalization(), layers.Dropout(0.2), layers.Flatten()]
        head = layers.Dense(2, "softmax", dtype=policy)
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *parts, head])
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(clipnorm=0.5), 64.0)
        model.compile(optimizer, "sparse_categorical_crossentropy", **options)
        run = watch(model)
        model.fit(ids, labels, batch_size=8, epochs=3, verbose=0)
        return state_of(model), np.random.random(), run

    *watched, run = train(slotviz.watch)
    assert tuple(watched) == train(lambda model: None)[:2]
    assert len(run.series["grad_norm"]) == 15
    assert "(softmax) gives" in str(run.summary())


@pytest.mark.parametrize("divider", ["accumulation", "constant", "folded", "root"])
def test_measuring_a_gradient_that_is_a_quotient_changes_no_bit(divider):
    """TensorFlow merges a constant divisor with the rate, unless the quotient has two readers."""

    def divided(gradient):
        if divider == "root":
            return gradient / tf.sqrt(tf.reduce_sum(gradient * gradient))
        return gradient / (tf.constant(1.0) + 2 if divider == "folded" else 3)

    class Dividing(keras.optimizers.SGD):
        def apply(self, gradients, variables=None):
            super().apply([divided(each) for each in gradients], variables)

    def train(watch):
        keras.utils.set_random_seed(3)
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(64)])
        accumulating = keras.optimizers.SGD(0.7, gradient_accumulation_steps=3)
        model.compile(accumulating if divider == "accumulation" else Dividing(0.7), "mse")
        run = watch(model)
        model.fit(X, np.ones((len(X), 64)), batch_size=4, verbose=0, shuffle=False)
        return state_of(model), run

    watched, run = train(slotviz.watch)
    assert watched == train(lambda model: None)[0]
    assert len(run.series["grad_norm"]) == len(run.learning_rate) > 0


@pytest.mark.parametrize(
    "make", [keras.optimizers.SGD, keras.optimizers.Muon, keras.optimizers.Lion]
)
def test_a_gradient_that_is_a_product_or_a_sum_is_still_reordered_as_it_is_unwatched(make):
    def train(watch):
        keras.utils.set_random_seed(1)
        penalised = keras.layers.Dense(6, kernel_regularizer="l2")
        model = mlp(make(0.02), [penalised, keras.layers.BatchNormalization(), keras.layers.ReLU()])
        watch(model)
        fit(model, epochs=4)
        return state_of(model)

    assert train(slotviz.watch) == train(lambda model: None)
