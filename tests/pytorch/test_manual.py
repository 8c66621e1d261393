"""The samples of the manual's page on PyTorch, and the example notebook."""

import re
from pathlib import Path

import pytest
import torch

import slotviz
from tests.pytorch.loops import X, Y, mlp

ROOT = Path(__file__).parents[2]


def test_the_samples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    names = {"slotviz": slotviz, "torch": torch, "model": model, "optimizer": optimizer}
    names |= {"loader": zip(X, Y, strict=True), "loss_function": torch.nn.MSELoss()}
    names |= {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4)}
    page = (ROOT / "docs/pytorch.md").read_text("utf-8")
    exec("".join(re.findall("^```py\n(.*?)^```", page, re.M | re.S)), names)
    assert len(names["run"].learning_rate.values) == 8
    assert (tmp_path / "last.pt").exists()


@pytest.mark.thorough
def test_the_example_fine_tunes_a_pretrained_model(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On busy cores, two spin waiting for each other.
    notebook = nbformat.read(ROOT / "examples/pytorch/fine-tuning.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"import sys; sys.path[0] = {str(ROOT)!r}"))
    nbclient.execute(notebook, tmp_path, timeout=240)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(each.get("text") or each.data.get("text/plain", "") for each in outputs)
    assert int(re.search(r"held-out accuracy: (\d+)%", text)[1]) >= 90
    assert "No warning from the checks that could run" in text
    assert "The learning rate of group 1 (applied)" in text
    assert "word_embeddings/weight: same" in text
    assert "layer/5/attention/self/query/weight: different" in text
    assert "hit an error" not in text
    assert any("application/vnd.slotviz+json" in each.get("data", {}) for each in outputs)
