"""Files written by real TensorFlow 1.15, 2.12, 2.15 and 2.22, against what was saved."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import slotviz

FIXTURES = Path(__file__).parents[1] / "fixtures/checkpoints"
K3, SHORT = ("momentum", "velocity"), ("m", "v")
RATE = 0.03125
# File -> the slots' names, the rate if it is stored, and whether the owners are inferred.
FILES = {
    "tf1.15-saver/model.ckpt-3": (SHORT, RATE, False),
    "tf1.15-saver/bare": (SHORT, None, False),
    "tf2.12-saver/model.ckpt-3": (SHORT, RATE, False),
    "tf2.15-saver/bare": (SHORT, None, False),
    "tf2.22-saver/model.ckpt-3": (SHORT, RATE, False),
    "tf1.15-keras2.2/model.h5": (SHORT, RATE, True),
    "tf2.12-keras2/model.keras": (SHORT, RATE, False),
    "tf2.15-keras2/model.keras": (SHORT, RATE, True),
    "tf2.22-keras3/model.keras": (K3, RATE, True),
    "tf2.22-keras3/model.weights.h5": (K3, RATE, True),
    "tf2.22-keras3/sharded.weights.json": (K3, RATE, True),
    "tf2.22-keras3/model.h5": (K3, RATE, False),
    "tf2.22-keras3/tf": (K3, RATE, False),
    "tf2.22-keras3/exported": ((), None, False),
    **{
        f"tf{v}-keras2/model.weights.h5": (("slot_0", "slot_1"), None, True)
        for v in ("2.12", "2.15")
    },
    **{
        f"tf{v}-keras2/{f}": (SHORT, RATE, False)
        for v in ("2.12", "2.15")
        for f in ("model.h5", "tf", "saved")
    },
    **{
        f"tf{v}-v2/{f}": (SHORT, RATE, False)
        for v in ("1.15", "2.12", "2.15")
        for f in ("model.h5", "tf")
    },
}


def path_in(name, path):
    """Keras 2 stores no layer names in .weights.h5, and no submodel's in TensorFlow's format."""
    if name.endswith("keras2/model.weights.h5"):
        gap = 2 if "2.12" in name else 1
        layers = {
            "encoder": "sequential",
            "conv": "conv2d",
            "norm": "batch_normalization",
            "fixed": "dense",
        }
        layers |= {"middle": f"dense_{gap}", "a_head": f"dense_{2 * gap}"}
        return "/".join(layers.get(part, part) for part in path.split("/"))
    if name.endswith(("/tf", "/saved")) and "keras3" not in name:
        path = path.removeprefix("encoder/")
        return path.replace("/", "_1/") if "1.15" in name else path
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_value_and_its_owner(name):
    slot_names, rate, inferred = FILES[name]
    snapshot, weights, slots = slotviz.snapshot(FIXTURES / name), {}, {}
    with np.load((FIXTURES / name).parent / "expected.npz") as saved:
        for key, value in saved.items():
            path, quantity = key.split("|")
            slots.setdefault(path_in(name, path), {})
            if quantity == "weight":
                weights[path_in(name, path)] = value
            elif slot_names:
                slots[path_in(name, path)][slot_names["mv".index(quantity)]] = value
    np.testing.assert_equal(dict(snapshot.weights), weights)
    np.testing.assert_equal({path: dict(each) for path, each in snapshot.slots.items()}, slots)
    assert (snapshot.step, snapshot.learning_rate) == (3 if slot_names else None, rate)
    assert [finding.kind for finding in snapshot.findings] == ["owner-unknown"] * inferred
    assert set(snapshot.state) == ({"beta1_power", "beta2_power"} if "saver" in name else set())


@pytest.mark.parametrize("folder", sorted({name.split("/")[0] for name in FILES}))
def test_the_formats_of_one_save_agree(folder):
    first, *others = (FIXTURES / name for name in FILES if name.startswith(f"{folder}/"))
    for other in (first, *others):
        for result in (slotviz.diff(first, other), slotviz.diff(other, first)):
            assert result.same, (other, result)
            assert {finding.severity for finding in result.findings} <= {"info"}


@pytest.mark.slow
def test_keras_files_need_no_tensorflow():
    code = (
        "import sys; sys.modules.update(tensorflow=None, keras=None); import slotviz\n"
        "print(slotviz.diff('model.keras', 'model.h5').same)\n"
        "slotviz.snapshot('tf')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=FIXTURES / "tf2.22-keras3", capture_output=True, text=True
    )
    assert done.stdout == "True\n"
    assert "needs TensorFlow: pip install tensorflow" in done.stderr


@pytest.fixture
def moved(tmp_path):
    return Path(shutil.copytree(FIXTURES / "tf2.22-keras3", tmp_path / "my modèles [1]"))


def test_paths_as_people_type_them(moved, monkeypatch):
    monkeypatch.setenv("HOME", str(moved.parent))
    monkeypatch.chdir(moved)
    shutil.copy("model.keras", "ZIPPED.H5")
    shutil.copy("model.h5", "v1.2 final.KERAS")
    with zipfile.ZipFile("model.keras") as archive:
        archive.extractall("unpacked")
    shutil.make_archive("by hand", "zip", ".", "unpacked")
    typed = [
        f"~/{moved.name}/model.keras",
        "ZIPPED.H5",
        Path("v1.2 final.KERAS"),
        "unpacked",
        "by hand.zip",
    ]
    typed += [
        "tf",
        "tf/",
        "tf/checkpoint",
        "tf/ckpt-1",
        "tf/ckpt-1.index",
        "tf/ckpt-1.data-00000-of-00001",
    ]
    expected = np.load("expected.npz")["middle/kernel|v"]
    for path in [*typed, "sharded_00001.weights.h5"]:
        np.testing.assert_array_equal(slotviz.slots(path)["middle/kernel"]["velocity"], expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_gives_its_latest_checkpoint_after_a_move_from_windows(moved, encoding):
    for file in (FIXTURES / "tf2.15-saver").glob("bare.*"):
        shutil.copy(file, moved / "tf" / file.name.replace("bare", "é-9"))
    state = 'model_checkpoint_path: "C:\\\\runs\\\\\\303\\251-9"\r\n'
    state += 'all_model_checkpoint_paths: "ckpt-1"\r\n'
    (moved / "tf/checkpoint").write_bytes(state.encode(encoding))
    assert list(slotviz.snapshot(moved / "tf").weights) == ["conv1/bias", "conv1/kernel"]


def test_backslashes_in_group_names(tmp_path):
    source = FIXTURES / "tf2.15-keras2/model.weights.h5"
    with h5py.File(source) as original, h5py.File(tmp_path / "w.h5", "w") as copy:

        def rewrite(name, item):
            if name.endswith("vars"):
                original.copy(
                    item,
                    copy,
                    name.removesuffix("/vars").replace("/", "\\") + "/vars" * (name != "vars"),
                )

        original.visititems(rewrite)
    assert list(slotviz.snapshot(tmp_path / "w.h5").weights)[:1] == ["dense/kernel"]
    np.testing.assert_equal(
        dict(slotviz.snapshot(tmp_path / "w.h5").weights), dict(slotviz.snapshot(source).weights)
    )


def test_keras_2_0_made_its_slots_in_the_order_of_their_names(tmp_path):
    shapes = {"z": (3, 2), "a_10": (2, 2), "a_2": (2, 2)}
    with h5py.File(tmp_path / "old.hdf5", "w") as file:
        file.attrs.update(
            keras_version="2.0.5", training_config='{"optimizer_config": {"class_name": "Adam"}}'
        )
        file.create_group("model_weights").attrs["layer_names"] = np.array(list(shapes), "S")
        for name, shape in shapes.items():
            file[f"model_weights/{name}/{name}/kernel:0"] = np.zeros(shape, "f4")
            file[f"model_weights/{name}"].attrs["weight_names"] = np.array(
                [f"{name}/kernel:0"], "S"
            )
        slots = [np.full(shapes[name], i, "f4") for i, name in enumerate(sorted(shapes) * 2)]
        saved = {
            "iterations_1:0": np.float32(898),
            **{f"Variable_{i}:0": s for i, s in enumerate(slots)},
        }
        file.create_group("optimizer_weights").update(saved)
        file["optimizer_weights"].attrs["weight_names"] = np.array(list(saved), "S")
    snapshot = slotviz.snapshot(tmp_path / "old.hdf5")
    numbers = {path: (slots["m"].max(), slots["v"].max()) for path, slots in snapshot.slots.items()}
    assert (snapshot.step, numbers) == (
        898,
        {"a_10/kernel": (0, 3), "a_2/kernel": (1, 4), "z/kernel": (2, 5)},
    )
