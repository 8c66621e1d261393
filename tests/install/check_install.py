"""Installs slotviz as users do, outside the checkout, and runs the demo. `make test-install`."""

import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from tests.browser.lab import ROOT, Lab, Notebook, launch_browser
from tests.browser.scene import open_layer, wait_for_steps

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_slotviz_runs_the_demo(route, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python, requirement = tmp_path / "env/bin/python", f"slotviz[all] @ git+file://{ROOT}"
    if route == "git":  # The pip that comes with Python 3.11 rejects `git+file:///`.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--upgrade", "pip"], check=True)
    else:
        subprocess.run(
            [ROOT / ".tools/bin/uv", "build", "--wheel", "-o", tmp_path], cwd=ROOT, check=True
        )
        requirement = f"{next(tmp_path.glob('*.whl'))}[all]"
        monkeypatch.setenv("PATH", str(python.parent))
        assert shutil.which("node") is None
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", requirement],
        cwd=tmp_path,
        check=True,
    )
    lab = Lab(tmp_path / "lab", python)
    monkeypatch.undo()
    try:
        with sync_playwright() as playwright:
            page = launch_browser(playwright).new_page(viewport={"width": 1300, "height": 1400})
            demo = nbformat.read(ROOT / "demo.ipynb", 4)
            demo.cells[1].source = demo.cells[1].source.replace("= 300,", "= 80,")
            demo.cells.append(nbformat.v4.new_code_cell("print(slotviz.__file__)"))
            notebook = Notebook(lab, page, lab.save(demo))
            notebook.run_all()
            wait_for_steps(notebook.view)
            open_layer(notebook.view, "dense")
            assert page.locator(".jp-slotviz-output").count() == 1
            notebook.wait_finished()
            outputs = [
                output for cell in notebook.saved().cells for output in cell.get("outputs", [])
            ]
            assert "error" not in [output.output_type for output in outputs]
            assert outputs[-1].text.startswith(os.fspath(tmp_path / "env"))
    finally:
        lab.stop()
