"""The tabs, the timeline and the exports, in one notebook on a laptop's screen.

Its run is fitted with AdamW, and then with SGD and a frozen layer. The values that the view must
show are read from Keras by the notebook itself."""

import base64
import csv
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.browser.lab import Notebook, wait_until
from tests.browser.scene import drawn, export, finding, heatmap, open_tab, region, step_of

pytestmark = pytest.mark.browser
LONG = "a_layer_with_a_name_that_goes_on_" + "and_on_" * 12 + "to_its_end"
FIRST, SECOND, DEAD, UNUSED = 48, 24, range(4, 24), range(40, 50)
TWO_FITS = f"""
import keras, numpy as np, slotviz
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.permutation(np.arange(192) % {UNUSED.start}).reshape(64, 3)
y = x[:, :1] / 10
model = keras.Sequential([
    keras.Input((3,), dtype="int32"),
    keras.layers.Embedding({UNUSED.stop}, 8, name="tokens"),
    keras.layers.Flatten(),
    keras.layers.Dense(32, "relu", name="hidden"),
    keras.layers.Dense(1, name={LONG!r}),
], name="net")
hidden = model.get_layer("hidden")
hidden.bias.assign([-9.0 if unit in {DEAD} else 1.0 for unit in range(32)])
schedule = keras.optimizers.schedules.PiecewiseConstantDecay([19, 35], [1e-2, 5e-3, 1e-5])
model.compile(keras.optimizers.AdamW(schedule), "mse")
run = slotviz.watch(model, every=8)
model.fit(x, y, batch_size=8, epochs={FIRST // 8}, verbose=0, validation_data=(x, y))
velocities = zip(model.trainable_variables, model.optimizer._velocities)
np.savez("velocities", **{{v.path.removeprefix("net/"): each.numpy() for v, each in velocities}})
hidden.trainable = False
model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "mse")
model.fit(x, y, batch_size=8, epochs={SECOND // 8}, verbose=0, validation_data=(x, y))
"""


@pytest.fixture(scope="module")
def notebook(lab, browser):
    page, errors = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error.stack))
    notebook = Notebook(lab, page, lab.write([TWO_FITS, "pass", "pass"]))
    notebook.run_all()
    notebook.wait_finished()
    yield notebook
    page.close()
    lab.end_kernels()
    assert not [error for error in errors if "slotviz" in error]


def execute(notebook, source, cell=1):
    notebook.page.keyboard.press("Escape")
    notebook.evaluate(f"panel.content.activeCellIndex = {cell}")
    notebook.evaluate(f"panel.content.activeCell.model.sharedModel.setSource({source!r})")
    notebook.page.evaluate("jupyterapp.commands.execute('notebook:run-cell')")


@pytest.fixture
def view(notebook):
    """With none of the previous test's choices."""
    execute(notebook, "run.show()")
    expect(notebook.view.locator(".heatmaplayer image").first).to_be_attached()
    return notebook.view


def select(view, path):
    view.get_by_role("tree").get_by_title(path, exact=True).click()
    expect(region(view, "Inspector").get_by_role("heading")).to_have_text(path)


def go_to_the_first_fit(view):
    view.get_by_role("slider").fill(str(FIRST // 8))
    expect(view).to_have_attribute("data-step", str(FIRST))


def rows_of(download):
    return list(csv.DictReader(download.path().open(encoding="utf-8")))


def words_of(download):
    return " ".join(ElementTree.parse(download.path()).getroot().itertext())


def timeline_of(view):
    return region(view, "Timeline").get_by_role("figure")


def test_all_parts_are_on_one_screen(notebook, view):
    expect(view.locator("header")).to_contain_text(
        f"step {SECOND} ({FIRST + SECOND} updates in all)"
    )
    view.evaluate("view => view.scrollIntoView()")
    for part in (
        view.locator("header"),
        region(view, "Findings"),
        view.get_by_role("tree"),
        *view.locator(".sv-card").all(),
        timeline_of(view),
        view.get_by_role("button", name="Live"),
    ):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert heatmap(view, "weight").bounding_box()["height"] > 180


def test_an_earlier_fit_is_shown_with_its_own_slots(notebook, view):
    truth, inspector = np.load(notebook.folder / "velocities.npz"), region(view, "Inspector")
    select(view, "hidden/kernel")
    expect(inspector).to_contain_text("frozen")
    go_to_the_first_fit(view)
    expect(inspector).to_contain_text("Hyperparameters of AdamW")
    expect(inspector).not_to_contain_text("frozen")
    for path in ("hidden/kernel", "tokens/embeddings"):
        select(view, path)
        heatmap(view, "velocity").click()
        rows = rows_of(export(notebook.page, view, "CSV"))
        assert {(row["quantity"], row["step"]) for row in rows} == {("velocity", str(FIRST))}
        values = np.array([row["value"] for row in rows], "f4")
        np.testing.assert_array_equal(values, truth[path].ravel())

    open_tab(view, "Over time")
    view.get_by_role("combobox", name="Quantity").select_option("momentum")
    expect(region(view, "Overview").get_by_role("heading")).to_have_text("rms of momentum")
    overview = region(view, "Overview").get_by_role("figure").first
    expect(overview).to_contain_text("hidden/kernel")
    wait_until(lambda: rows_of(export(notebook.page, view, "CSV"))[0]["quantity"] == "momentum")
    rows = rows_of(export(notebook.page, view, "CSV"))
    held = {(row["variable"], row["segment"]) for row in rows if float(row["rms"] or 0) > 0}
    assert {segment for path, segment in held if path == "hidden/kernel"} == {"0"}
    assert {segment for path, segment in held if path == "tokens/embeddings"} == {"0", "1"}


def test_the_wall_and_the_table_show_every_variable_and_open_one(notebook, view):
    truth = np.load(notebook.folder / "velocities.npz")
    go_to_the_first_fit(view)
    open_tab(view, "All layers")
    wall = region(view, "All layers")
    wall.get_by_role("combobox", name="Quantity").select_option("velocity")
    expect(wall).to_contain_text(f"velocity5 variables · step {FIRST}")
    peaks = {row["variable"]: row["max"] for row in rows_of(export(notebook.page, view, "CSV"))}
    assert {path: np.float32(peak) for path, peak in peaks.items()} == {
        path: values.max() for path, values in truth.items()
    }
    # The velocities of this one are far below the others', so only its own scale reaches yellow.
    place = wall.get_by_role("button", name=min(truth, key=lambda path: truth[path].max()))

    def has_the_top_colour():
        url = place.locator("canvas").evaluate("canvas => canvas.toDataURL()")
        picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")
        return (np.abs(np.asarray(picture, int) - (253, 231, 37)).max(axis=2) < 4).any()

    assert not has_the_top_colour()
    wall.get_by_role("checkbox", name="Shared scale").uncheck()
    wait_until(has_the_top_colour)
    wall.get_by_role("button", name="hidden/bias").click()
    expect(region(view, "Inspector").get_by_role("heading")).to_have_text("hidden/bias")

    open_tab(view, "Table")
    table = view.get_by_role("table", name="Variables")
    heads = ["variable", "shape", "gradient norm", "update ratio", "weight", "momentum", "velocity"]
    expect(table.get_by_role("columnheader")).to_have_text([*heads, "findings"])
    expect(table.get_by_role("row", name="hidden/kernel")).to_contain_text("dead-units")
    table.get_by_role("button", name="velocity").click()
    sizes = {path: np.sqrt(np.mean(values.astype(float) ** 2)) for path, values in truth.items()}
    order = sorted(sizes, key=sizes.get, reverse=True)
    names = table.get_by_role("rowheader").get_by_role("button")
    assert names.evaluate_all("all => all.map(each => each.title)") == order
    assert len(set(names.all_inner_texts())) == len(order)
    found = [float(row["velocity"]) for row in rows_of(export(notebook.page, view, "CSV"))]
    assert found == pytest.approx([sizes[path] for path in order], rel=1e-5)
    names.first.click()
    expect(region(view, "Inspector").get_by_role("heading")).to_have_text(order[0])


def test_the_timeline_tells_the_changes_and_breaks_at_a_new_optimizer(view):
    timeline = timeline_of(view)
    expect(timeline).to_contain_text("log axis")
    expect(timeline).to_contain_text("0.005 → 1e-5")
    expect(timeline).to_contain_text(f"step {FIRST} → 0")
    script = "({ data }) => Object.fromEntries(data.map(t => [t.name, [t.yaxis, [...t.x]]]))"
    lines = timeline.locator(".js-plotly-plot").evaluate(script)
    assert lines["val_loss"][0] == lines["loss"][0]
    assert np.flatnonzero(np.isnan(lines["loss"][1])).tolist() == [FIRST]

    view.get_by_role("checkbox", name="Smooth").check()
    expect(timeline).to_contain_text(re.compile(r"mean of \d+ values"))
    view.get_by_role("button", name="Changes").click()
    changes = view.get_by_role("list", name="Changes").get_by_role("button")
    expect(changes.first).to_have_text(re.compile(r"step 20.*: 0.01 → 0.005 \(schedule\)"))
    changes.nth(1).click()
    assert abs(step_of(view) - 36) <= 4


def test_play_goes_through_the_frames_and_ends_live(view):
    view.evaluate("""view => {
        window.played = [];
        const note = () => played.push(Number(view.dataset.step));
        new MutationObserver(note).observe(view, { attributeFilter: ['data-step'] });
    }""")
    play = view.get_by_role("button", name="Play")
    play.click()
    wait_until(lambda: view.evaluate("() => played.length"))
    expect(play).to_have_attribute("aria-pressed", "false")
    played = view.evaluate("() => played.filter((step, index) => step !== played[index - 1])")
    paced = [step for step in played if step % 8 == 0]  # A jump of the rate adds a frame.
    assert paced == [*range(0, FIRST + 1, 8), *range(0, SECOND + 1, 8)]
    expect(view.get_by_role("button", name="Live")).to_have_attribute("aria-pressed", "true")


@pytest.mark.parametrize(
    ("kind", "path", "key", "marked", "corner"),
    [
        ("dead-units", "hidden/kernel", "20 dead units marked", DEAD, "M{},2H{}"),
        ("unused-rows", "tokens/embeddings", "10 unused rows marked", UNUSED, "M2,{}H7V{}"),
    ],
    ids=["units", "rows"],
)
def test_a_finding_marks_its_evidence(view, kind, path, key, marked, corner):
    finding(view, kind).click()
    expect(region(view, "Inspector").get_by_role("heading")).to_have_text(path)
    weight, bars = heatmap(view, "weight"), "layout.shapes?.find(s => s.name === 'marked')?.path"
    bar = wait_until(lambda: drawn(weight, bars))
    assert bar.startswith(corner.format(marked.start - 0.5, marked.stop - 0.5))
    view.get_by_role("button", name=key).click()
    wait_until(lambda: not drawn(weight, bars))


def test_an_export_says_what_the_screen_says(notebook, view):
    page, path = notebook.page, f"{LONG}/kernel"
    select(view, path)
    go_to_the_first_fit(view)
    expect(region(view, "Inspector")).to_contain_text(f"float32 · step {FIRST}")
    view.get_by_role("slider").fill("1")
    expect(region(view, "Inspector")).to_contain_text("float32 · step 8")
    view.get_by_role("checkbox", name="Lock scale").check()
    go_to_the_first_fit(view)
    expect(view.locator('[data-quantity="velocity"]')).to_contain_text("beyond the scale")
    heatmap(view, "velocity").focus()
    picture = export(page, view, "SVG")
    told = re.search(r"beyond the scale: values run from \S+ to ([^)]+)\)", words_of(picture))
    largest = np.load(notebook.folder / "velocities.npz")[path].max()
    assert float(told[1]) == pytest.approx(largest, rel=0.01)
    # The whole title, with the quantity and the step at its end, lies within the picture.
    viewer = page.context.browser.new_page()
    viewer.set_content(picture.path().read_text("utf-8"))
    frame, title = (viewer.locator(each).first.bounding_box() for each in ("svg", ".gtitle"))
    text = viewer.locator(".gtitle").text_content()
    viewer.close()
    assert re.search(f"velocity.*step.?{FIRST}", text)
    assert frame["x"] <= title["x"] < title["x"] + title["width"] <= frame["x"] + frame["width"]

    view.get_by_role("button", name="Live").click()
    region(view, "Timeline").get_by_role("checkbox", name="gradient norm").uncheck()
    view.get_by_role("button", name="Export").click()
    view.get_by_role("combobox", name="Plot to export").select_option("timeline")
    with page.expect_download() as download:
        view.get_by_role("button", name="CSV").click()
    expect(view.get_by_role("button", name="Live")).to_have_attribute("aria-pressed", "true")
    rows = rows_of(download.value)
    assert {row["series"] for row in rows} == {"learning_rate", "loss", "val_loss", "step_size"}
    changes = [(row["step"], row["changed_by"]) for row in rows if row["changed_by"]]
    assert changes[:2] == [("20", "schedule"), ("36", "schedule")]


def test_a_dismissed_notice_stays_away(notebook):
    unnamed = """
class Unnamed(keras.Sequential):
    def train_step(self, data):
        return {"own_loss": super().train_step(data)["loss"]}
other = Unnamed([keras.Input((3,)), keras.layers.Dense(1)])
other.compile("sgd", "mse")
slotviz.watch(other).show()
other.fit(x / 40, y, verbose=0);
"""
    execute(notebook, unnamed)
    view = notebook.view
    expect(view).to_contain_text("'own_loss' stands in")
    view.get_by_role("button", name="Dismiss").click()
    expect(view).not_to_contain_text("stands in")
    execute(notebook, "other.fit(x / 40, y, verbose=0);", cell=2)
    expect(view).to_have_attribute("data-step", "4")
    expect(view).not_to_contain_text("stands in")


@pytest.mark.thorough
def test_a_comparison_gives_outcomes_that_a_diverged_run_does_not_flatten(notebook):
    three_runs = """
losses = {}
for name, rate in (("slow", 0.01), ("fast", 0.1), ("wild", 30.0)):
    keras.utils.set_random_seed(0)
    line = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="line")])
    line.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(rate, 99)), "mse")
    with slotviz.watch(line, record=f"{name}.slotviz"):
        logs = line.fit(x / 40, y, 8, 6, verbose=0, validation_data=(x / 40, y)).history
    losses[name] = logs["val_loss"]
np.savez("losses", **losses)
slotviz.compare(*(f"{name}.slotviz" for name in losses))
"""
    execute(notebook, three_runs)
    view, truth = notebook.view, np.load(notebook.folder / "losses.npz")
    for name in ("slow", "fast"):
        cells = region(view, "Outcome").get_by_role("row", name=name).get_by_role("cell")
        expect(cells).to_have_count(5)
        *_, final, best = (float(text.split()[0]) for text in cells.all_inner_texts())
        assert (final, best) == pytest.approx((truth[name][-1], truth[name].min()), rel=0.01)
    expect(region(view, "Outcome").get_by_role("listitem").last).to_contain_text(
        re.compile("wild.*nonfinite")
    )
    expect(region(view, "Hyperparameters")).to_contain_text(
        re.compile(r"CosineDecay\(.*0\.01.*CosineDecay\(.*0\.1")
    )
    expect(timeline_of(view)).to_contain_text("off the scale")
    assert drawn(timeline_of(view), "layout.yaxis2.tickvals.at(-1)") < 20
    assert view.bounding_box()["height"] <= 760  # What a cell shows of a window 900 high.


def test_the_chart_of_a_check_follows_the_theme(notebook):
    execute(notebook, "slotviz.check(keras.optimizers.SGD(0.1), against=keras.optimizers.SGD(0.2))")
    chart = notebook.page.get_by_role("img", name="Gap by step")

    def lightness():
        return np.median(Image.open(io.BytesIO(chart.screenshot())).convert("L"))

    assert lightness() == 255
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    try:
        expect(notebook.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
        wait_until(lambda: lightness() < 30, timeout=20)
    finally:
        notebook.page.evaluate(
            "jupyterapp.commands.execute('apputils:change-theme', { theme: 'JupyterLab Light' })"
        )
