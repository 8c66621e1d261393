"""Takes the README's picture from the demo, in JupyterLab, while it trains. `make screenshot`."""

import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from tests.browser.lab import ROOT, Lab, Notebook, launch_browser, wait_until
from tests.browser.scene import open_layer, step_of, wait_for_steps


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        lab = Lab(Path(folder))
        try:
            page = launch_browser(playwright).new_page(viewport={"width": 1180, "height": 1300})
            notebook = Notebook(lab, page, lab.save(nbformat.read(ROOT / "demo.ipynb", 4)))
            notebook.run_all()
            wait_for_steps(notebook.view)
            open_layer(notebook.view, "conv1")
            wait_until(lambda: step_of(notebook.view) > 11_500, timeout=300)
            notebook.view.screenshot(path=ROOT / "docs/screenshot.png")
        finally:
            lab.stop()


if __name__ == "__main__":
    main()
