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
UV = ROOT / ".tools/bin/uv"
EXTRAS = """
model.save_weights("last.weights.h5")
assert slotviz.diff("last.weights.h5", model).same
for name in ("rate.png", "rate.csv", "report.html"):
    run.export(name)
run.save("run.slotviz")
slotviz.compare(run, "run.slotviz").export("both.html")
run.to_tensorboard("logs")
print(slotviz.__file__)
"""


def pip_install(python, *requirements):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], cwd="/", check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([UV, "build", "--wheel", "-o", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    return tmp_path / "env/bin/python"


def test_from_git(python, tmp_path):
    pip_install(python, "--upgrade", "pip")  # That of Python 3.11 rejects `git+file:///`.
    pip_install(python, "--no-compile", f"slotviz[all] @ git+file://{ROOT}")
    run_demo(Lab(tmp_path / "lab", python), python)


def test_from_a_wheel_without_node_in_notebook_7(python, wheel, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(python.parent))
        assert shutil.which("node") is None
        pip_install(python, "--no-compile", f"{wheel}[all]", "notebook>=7,<8")
        lab = Lab(tmp_path / "lab", python)
    run_demo(lab, python, in_notebook_7=True)


def test_with_the_lowest_versions_that_are_allowed(wheel, tmp_path):
    python = ROOT / ".envs/lowest/bin/python"
    subprocess.run(
        [UV, "pip", "install", "--python", python, "--no-deps", "--reinstall", wheel], check=True
    )
    run_demo(Lab(tmp_path / "lab", python), python)


def run_demo(lab, python, in_notebook_7=False):
    try:
        with sync_playwright() as playwright:
            page = launch_browser(playwright).new_page(viewport={"width": 1300, "height": 1400})
            demo = nbformat.read(ROOT / "demo.ipynb", 4)
            demo.cells[1].source = demo.cells[1].source.replace("= 300,", "= 80,")
            demo.cells.append(nbformat.v4.new_code_cell(EXTRAS))
            notebook = Notebook(lab, page, lab.save(demo), in_notebook_7=in_notebook_7)
            notebook.run_all()
            wait_for_steps(notebook.view)
            open_layer(notebook.view, "dense")
            assert "cannot answer" not in notebook.view.inner_text()
            assert page.locator(".jp-slotviz-output").count() == 1
            notebook.wait_finished()
            notebook.view.screenshot(path=lab.root / "view.png")
            outputs = [
                output for cell in notebook.saved().cells for output in cell.get("outputs", [])
            ]
            assert not [output for output in outputs if output.output_type == "error"]
            assert "hit an error" not in str(outputs)
            assert outputs[-1].text.startswith(os.fspath(python.parents[1]))
    finally:
        lab.stop()
