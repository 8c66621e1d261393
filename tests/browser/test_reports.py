"""Reports with the network blocked, and comparisons."""

import csv
import re

import keras
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import slotviz
from slotviz.view import data
from tests.browser.lab import wait_until
from tests.browser.scene import (
    SETUP,
    drag,
    drawn,
    export,
    finding,
    heatmap,
    open_layer,
    open_tab,
    region,
    step_of,
    wait_for_steps,
)
from tests.keras3.models import each_batch, fit, mlp
from tests.recordings.histories import many_variables
from tests.recordings.test_versions import FIXTURE

pytestmark = pytest.mark.browser
HOSTILE = "</script><img src=x onerror=alert(1)><!--$data"
Z = "trace.z.map(row => [...row])"


@pytest.fixture
def open_report(browser):
    context = browser.new_context(offline=True, viewport={"width": 1100, "height": 1200})
    requests, complaints, opened = [], [], []
    context.on("request", lambda request: requests.append(request.url))

    def open_report(path):
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("console", lambda message: complaints.append(message.text))  # Also a blocked load.
        page.on("dialog", lambda dialog: complaints.append(dialog.message))
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        expect(page.locator(".heatmaplayer image").first).to_be_attached()
        return page, page.locator(".slotviz")

    yield open_report
    context.close()
    assert [url for url in requests if not url.startswith(("blob:", "data:"))] == opened
    assert not complaints


def wait_for_values(plot, values):
    wait_until(lambda: drawn(plot, Z) == np.atleast_2d(values).tolist())


def rows_of(download):
    return list(csv.DictReader(download.path().open(encoding="utf-8")))


def test_clicking_through_the_report_of_a_run(open_report, tmp_path):
    model, kept = mlp(keras.optimizers.Adam(0.01)), {}

    def keep(_):
        kept[int(model.optimizer.iterations)] = model.optimizer._velocities[2].numpy()
        run.log(**{HOSTILE: 1})

    with slotviz.watch(model, name=HOSTILE, every=5) as run:
        fit(model, epochs=2, callbacks=[each_batch(keep)])
        fit(model, y=np.full((40, 2), np.nan))
    page, view = open_report(run.export(tmp_path / "run.html"))
    assert page.title() == f"{HOSTILE} · slotviz"
    expect(view.locator("header")).to_contain_text(f"{HOSTILE}Adamstep 30report")
    expect(region(view, "Timeline").get_by_role("checkbox", name=HOSTILE)).to_be_checked()
    expect(view).not_to_contain_text("To stay small")
    expect(view.get_by_role("button", name="Pause")).to_be_hidden()

    view.get_by_role("tree").get_by_title("b/kernel").click()
    view.get_by_role("slider").fill("2")
    expect(region(view, "Inspector")).to_contain_text("float32 · step 10")
    wait_for_values(heatmap(view, "velocity"), kept[10])
    assert Image.open(export(page, view, "PNG").path()).width == 1800
    expect(view.get_by_role("button", name="HTML")).to_have_count(0)
    open_tab(view, "Over time")
    region(view, "Overview").get_by_label("Quantity").select_option("derived/update")
    open_tab(view, "Layer")
    update = run.figure("heatmap", "b/kernel", "derived/update", 10).data[0].z
    wait_for_values(heatmap(view, "derived/update"), update)

    timeline = region(view, "Timeline").locator(".sv-plot").first
    drag(page, timeline, (0.2, 0.5), (0.5, 0.5))
    wait_until(lambda: drawn(timeline, "trace.x.length < 20"))
    view.get_by_role("button", name="Whole run").click()
    timeline.focus()
    losses = [row for row in rows_of(export(page, view, "CSV")) if row["series"] == "loss"]
    np.testing.assert_array_equal(
        [float(row["value"]) for row in losses], run.series["loss"].values
    )

    finding(view, "nonfinite").click()
    expect(region(view, "Inspector").locator(".sv-stats .sv-bad").first).to_be_visible()
    assert step_of(view) > 20


def test_the_keyboard_reads_each_step_of_a_line_that_is_drawn_pooled(open_report, tmp_path):
    run = slotviz.load(many_variables(tmp_path / "long.slotviz", 8, 3, (3, 3), 3000))
    _, view = open_report(run.export(tmp_path / "long.html"))
    timeline = region(view, "Timeline").locator(".sv-plot").first
    assert 1 not in wait_until(lambda: drawn(timeline, "[...trace.x]"))
    timeline.press("Home")
    for step in (1, 2):
        timeline.press("Shift+ArrowRight")
        expect(timeline.get_by_role("status")).to_contain_text(f"step {step}\nloss: {step}")


def test_a_large_run_is_thinned_to_fit_and_keeps_its_spike(open_report, tmp_path):
    run = slotviz.load(many_variables(tmp_path / "many.slotviz", 70, 40, (64, 64), 3000))
    assert (tmp_path / "many.slotviz").stat().st_size > 45e6
    assert run.export(tmp_path / "default.html").stat().st_size < 15e6
    path = run.export(tmp_path / "small.html", max_size="1.6MB")
    assert path.stat().st_size <= 1.6e6
    _, view = open_report(path)
    for said in (r"keeps \d+ of the 40 frames", "pools 1 series by extremes", "earlier heatmaps"):
        expect(view.locator(".sv-notices")).to_contain_text(re.compile(said))
    open_layer(view, "l7")
    slider, peaks = view.get_by_role("slider"), {}
    for index in range(int(slider.get_attribute("max")), -1, -1):
        slider.fill(str(index))
        expect(region(view, "Inspector")).to_contain_text(f"· step {step_of(view):,}")
        peaks[step_of(view)] = region(view, "Inspector").locator(".sv-stats").inner_text()
    assert [step for step, stats in peaks.items() if "1,000" in stats.split()] == [60_000]
    assert {0, 117_000} <= peaks.keys()

    # The page pools lines, and filters and merges the overview's rows, as a kernel would.
    _, view = open_report(tmp_path / "default.html")
    timeline = region(view, "Timeline").locator(".sv-plot").first
    steps, losses = np.array(wait_until(lambda: drawn(timeline, "[[...trace.x], [...trace.y]]")))
    assert len(steps) <= 1500
    assert (steps[losses < 0].tolist(), steps[np.isnan(losses)].tolist()) == ([777], [999])
    open_tab(view, "Over time")
    overview = region(view, "Overview").locator(".sv-plot").first
    for text in ("", "L6"):
        view.get_by_label("Filter layers").fill(text)
        values = data.overview(run._current(), "weight", "rms", text).values.tolist()
        # A frame fills several bins of the step axis.
        wait_until(lambda v=values: [list(dict.fromkeys(r)) for r in drawn(overview, Z) or []] == v)


def test_snapshots_and_diffs_zoom_down_to_single_elements(open_report, tmp_path):
    model = mlp("adam", [keras.layers.Dense(n, name=f"c{n}") for n in (300, 200)])
    before, kernel = slotviz.snapshot(model), model.layers[2].kernel
    values = kernel.numpy()
    values[150, 100] = np.inf
    kernel.assign(values)

    page, view = open_report(slotviz.snapshot(model).export(tmp_path / "snapshot.html"))
    open_layer(view, "c200")
    weight = heatmap(view, "weight")
    expect(region(view, "Inspector")).to_contain_text("extremes of")
    drag(page, weight, (0.35, 0.35), (0.65, 0.65))
    expect(region(view, "Inspector")).not_to_contain_text("extremes of")
    rows = rows_of(export(page, view, "CSV"))
    found = {tuple(map(int, row["index"].split())): float(row["value"]) for row in rows}
    assert found == {index: values[index] for index in found}
    assert found[150, 100] == np.inf

    page, view = open_report(slotviz.diff(before, model).export(tmp_path / "diff.html"))
    expect(region(view, "Findings")).to_contain_text(slotviz.diff(before, model).verdict)
    expect(region(view, "Inspector")).to_contain_text("c200/kernel/weight")
    expect(view.locator('[data-quantity="b − a"] .sv-bad')).to_have_text("NaN, ∞1")

    page, view = open_report(before.export(tmp_path / "small.html", max_size="1.45MB"))
    expect(view).to_contain_text("holds its 1 largest tensor only pooled")


def test_comparing_a_live_run_with_a_recording_and_exporting_that(open_notebook, page, open_report):
    baseline = """
import slotviz
with slotviz.watch(model, every=10, record="<b>old.slotviz"):
    model.fit(x, y, batch_size=8, epochs=5, verbose=0, callbacks=[keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: np.save("old", model.optimizer._momentums[4].numpy()))])
model.compile(keras.optimizers.Adam(1e-5, beta_1=0.5), "mse")  # No jump, so no extra frame.
run = slotviz.watch(model, every=25, name="new")
slotviz.compare("<b>old.slotviz", run)
"""
    notebook = open_notebook([SETUP, baseline, "train()"])
    notebook.run_all()

    def check(view):
        table = region(view, "Hyperparameters")
        expect(table.get_by_role("row", name="beta_1")).to_have_text("beta_10.90.5")
        expect(table).not_to_contain_text("beta_2")
        open_layer(view, "head")
        view.get_by_label("Quantity").select_option("momentum")
        view.get_by_role("slider").fill("5")  # The frames are at 0, 10, 20, 25, 30, 40, 50, ...
        old, new = (view.get_by_role("group", name=name) for name in ("<b>old", "new"))
        expect(old.locator(".sv-source")).to_have_text("step 40 · head/kernel · (200, 2)")
        expect(new).to_contain_text("nearest frame: step 50")
        expect(old.locator('[data-quantity="momentum"]')).to_be_visible()
        truth = np.load(notebook.folder / "old.npy")
        wait_until(lambda: drawn(old, "Math.max(...trace.z.flatMap(r => [...r]))") == truth.max())
        peaks = [np.abs(drawn(each, Z)).max() for each in (old, new)]
        assert peaks[0] != peaks[1]
        assert drawn(old, "trace.zmax") == drawn(new, "trace.zmax") == max(peaks)
        lines = (
            region(view, "Timeline")
            .locator(".js-plotly-plot")
            .first.evaluate(
                "({ data }) => data.filter(t => t.name.startsWith('learning_rate of'))"
                ".map(t => [t.yaxis, t.x.length, t.y[0]])"
            )
        )
        assert lines[0] == ["y", 40, pytest.approx(1e-3)]
        assert lines[1][::2] == ["y", pytest.approx(1e-5)]

    wait_for_steps(notebook.view, 60)
    wait_until(lambda: "step 40" in notebook.view.inner_text() and step_of(notebook.view) > 100)
    check(notebook.view)
    report = notebook.folder / "report.html"
    export(page, notebook.view, "HTML").save_as(report)
    assert notebook.kernel_status == "busy"
    (notebook.folder / "stop").touch()
    notebook.wait_finished()
    saved = notebook.saved().cells[1].outputs[-1].data["application/vnd.slotviz+json"]
    runs = saved["copy"]["body"]["state"]["comparison"]["runs"]
    assert [each["status"] for each in runs] == ["finished", "idle"]
    check(open_report(report)[1])


def test_a_version_1_recording_has_a_report(open_report, tmp_path):
    _, view = open_report(slotviz.load(FIXTURE).export(tmp_path / "fixture.html"))
    expect(region(view, "Findings")).to_contain_text("The loss became NaN at update 2")
    view.get_by_role("slider").fill("1")
    expect(region(view, "Inspector")).to_contain_text("step 6 of segment 0")


def test_a_comparison_says_which_run_lacks_the_variable(open_report, tmp_path):
    runs = []
    for name in "ab":
        weight = keras.Variable(np.ones((2, 2), "f4"), name=f"only_in_{name}")
        runs.append(slotviz.watch([weight], keras.optimizers.SGD(), name=name))
    _, view = open_report(slotviz.compare(*runs).export(tmp_path / "both.html"))
    expect(view.get_by_role("group", name="b", exact=True)).to_contain_text("has no only_in_a.")


def test_a_comparison_opens_on_a_quantity_that_every_run_has(open_report, tmp_path):
    runs = []
    for optimizer in (keras.optimizers.Adam(), keras.optimizers.SGD()):
        weight = keras.Variable(np.ones((2, 2), "f4"), name="w")
        optimizer.build([weight])
        runs.append(slotviz.watch([weight], optimizer, name=type(optimizer).__name__))
    _, view = open_report(slotviz.compare(*runs).export(tmp_path / "both.html"))
    expect(view.get_by_label("Quantity")).to_contain_text("velocity")
    expect(view.get_by_label("Quantity")).to_have_value("weight")
