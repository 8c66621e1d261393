"""The package's shape: what importing it costs, and which part may import which."""

import ast
import subprocess
import sys
from pathlib import Path

import slotviz

LAYERS = [
    "errors",
    "state",
    "optimizers",
    "checkpoints",
    "history",
    "loops",
    "analysis",
    "plots",
    "notebook",
    "compat",
    "checks",
]


def test_importing_slotviz_imports_no_framework():
    code = "import sys, slotviz; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "keras", "plotly", "IPython", "ipywidgets", "h5py", "tqdm"} & set(
        loaded
    )


def test_each_layer_imports_only_from_those_before_it():
    root = Path(slotviz.__file__).parent
    imports = [
        (path.relative_to(root).parts[0], node.module.split(".")[1], path.name)
        for path in root.glob("*/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("slotviz.")
    ]
    assert imports
    assert [each for each in imports if each[1] not in LAYERS[: LAYERS.index(each[0]) + 1]] == []
