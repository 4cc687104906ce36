"""The commands and the Python in the README and the docs run. `tests/tests/sessions/docs.rs` runs their Rust."""

import os
import re
import shutil
import subprocess
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from PIL import Image
from torch import nn

import poptorch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: These build, install or launch, which `cargo xtask installs`, CI itself and the tests of ranks do.
ELSEWHERE = ("cargo ", "pip ", "apt ", "torchrun ", "mpirun ", "export CARGO_")


def pieces(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(pieces(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line and not line.startswith(ELSEWHERE)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with each file that a command of the docs reads."""
    folder, x = tmp_path_factory.mktemp("docs"), np.tile(samples.X, (6, 1)).reshape(-1, 1, 4, 4)
    labels = np.tile(samples.LABELS, 6)
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *(nn.Linear(2, 2) for _ in range(4))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = nn.Sequential(*layers, nn.Linear(2, 3)).eval()
        settings = {"input_names": ["x"], "dynamic_shapes": [{0: "batch"}], "optimize": False, "verbose": False}
        torch.onnx.export(model, (torch.tensor(x),), folder / "model.onnx", external_data=False, **settings)
    for name in ["bert.onnx", "matmul.onnx"]:
        shutil.copy(folder / "model.onnx", folder / name)
    export = [os.path.abspath(os.environ["POPTORCH_BIN"]), "export", "model.onnx", "--output", "model.safetensors"]
    subprocess.run(export, cwd=folder, check=True)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", labels)
    np.savez(folder / "data.npz", x=x, y=labels)
    table = np.column_stack([np.arange(len(x)), x.reshape(-1, 16), labels])
    np.savetxt(folder / "data.csv", table, "%g", ",", header=",".join(["id", *"abcdefghijklmnop", "species"]))
    (folder / "images-idx3-ubyte.gz").write_bytes(samples.idx(x[:, 0]))
    (folder / "labels-idx1-ubyte.gz").write_bytes(samples.idx(labels))
    for at, name in enumerate(["cat", "dog", "owl"]):
        (folder / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (9, 7), (80 * at, 0, 0)).save(folder / "photos" / name / "1.png")
    (folder / "run.toml").write_text(pieces(ROOT / "docs/options.md", "toml")[0])
    return folder


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_the_commands_run(page, files, tmp_path):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    path = f"{os.path.dirname(os.path.abspath(os.environ['POPTORCH_BIN']))}:{os.environ['PATH']}"
    script, environment = "\n".join(commands(page)), os.environ | {"PATH": path, "HOME": str(tmp_path)}
    done = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = {}
    exec(pieces(ROOT / "docs/python.md", "python")[0], first)
    assert (first["scores"].argmax(1) == first["labels"]).all()
    for piece in (piece for page in PAGES for piece in pieces(page, "python")):
        model, x, labels = first["Classifier"](), first["x"], first["labels"]
        names = {"torch": torch, "poptorch": poptorch, "model": model, "model_with_loss": model, "x": x}
        optimizer, dataset = torch.optim.AdamW(model.parameters()), torch.utils.data.TensorDataset(x, labels)
        exec(piece, names | {"labels": labels, "optimizer": optimizer, "dataset": dataset})


def test_both_ways_to_install_the_package_give_the_same():
    top, own = (
        tomllib.loads((folder / "pyproject.toml").read_text()) for folder in [ROOT, ROOT / "crates/poptorch-py"]
    )
    paths = {"manifest-path": "crates/poptorch-py/Cargo.toml", "python-source": "crates/poptorch-py/python"}
    assert (top["project"], top["build-system"]) == (own["project"], own["build-system"])
    assert top["tool"]["maturin"] == own["tool"]["maturin"] | paths


def test_the_readme_states_the_oldest_rust_that_cargo_accepts():
    oldest = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    assert f"Rust {oldest} or later" in (ROOT / "README.md").read_text()


def test_bash_completes_flags():
    script = 'source <("$0" completions bash); COMP_WORDS=(poptorch train --chec); COMP_CWORD=2\n'
    script += '_poptorch poptorch --chec train; echo "${COMPREPLY[@]}"'
    found = subprocess.check_output(["bash", "-c", script, os.environ["POPTORCH_BIN"]], text=True)
    assert found.split() == ["--checkpoint", "--checkpoint-every"]
