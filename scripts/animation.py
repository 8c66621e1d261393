"""Films the README's animation: the demo in JupyterLab, while it trains. `make animation`."""

import io
import tempfile
from pathlib import Path

import nbformat
from PIL import Image
from playwright.sync_api import Locator, Page, expect, sync_playwright

from tests.browser.lab import ROOT, Lab, Notebook, launch_browser, wait_until
from tests.browser.scene import drag, heatmap, open_layer, step_of, wait_for_steps

FRAME_MILLISECONDS = 550


def film(page: Page, view: Locator) -> list[Image.Image]:
    frames: list[Image.Image] = []

    def shoot(count: int, steps: int = 150) -> None:
        for _ in range(count):
            start = step_of(view)
            wait_until(lambda start=start: step_of(view) > start + steps, timeout=300)
            frames.append(Image.open(io.BytesIO(view.screenshot())).convert("RGB"))

    wait_for_steps(view)
    wait_until(lambda: step_of(view) > 7_000, timeout=300)
    open_layer(view, "conv1")
    shoot(5, steps=400)
    open_layer(view, "dense")
    shoot(4)
    drag(page, heatmap(view, "velocity"), (0.2, 0.3), (0.45, 0.45))
    expect(view.get_by_role("button", name="Reset zoom")).to_be_visible()
    shoot(4)
    return frames


def save(frames: list[Image.Image], path: Path) -> None:
    """One palette for all frames keeps their still parts out of the file."""
    width, height = frames[0].size
    strip = Image.new("RGB", (width, height * len(frames)))
    for index, frame in enumerate(frames):
        strip.paste(frame.crop((0, 0, width, height)), (0, height * index))
    strip = strip.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE)
    first, *rest = (
        strip.crop((0, top, width, top + height)) for top in range(0, strip.height, height)
    )
    first.save(path, save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        lab = Lab(Path(folder))
        try:
            page = launch_browser(playwright).new_page(viewport={"width": 1180, "height": 1400})
            notebook = Notebook(lab, page, lab.save(nbformat.read(ROOT / "demo.ipynb", 4)))
            notebook.run_all()
            save(film(page, notebook.view), ROOT / "docs/demo.gif")
        finally:
            lab.stop()


if __name__ == "__main__":
    main()
