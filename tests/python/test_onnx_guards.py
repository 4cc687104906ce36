"""What `poptorch train` says about an exported file, and what it refuses to do to it."""

import numpy as np
import pytest
import torch
from torch import nn


def twice(layer):
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 3))


@pytest.fixture
def data(export, tmp_path):
    def write(model):
        x = torch.randn(6, 4)
        export(model.eval(), x)
        np.savez(tmp_path / "data.npz", x=x.numpy(), labels=np.arange(6) % 3)
        return ["model.onnx", "--input", "data.npz"]

    return write


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        (lambda: twice(nn.Linear(4, 4)), None),
        (lambda: twice(nn.BatchNorm1d(4)), None),
        (lambda: nn.Sequential(nn.BatchNorm1d(4, momentum=None), nn.Linear(4, 3)), "momentum=None"),
    ],
)
def test_warnings(model, warning, data, poptorch):
    said = poptorch("train", *data(model()), "--labels", "labels", "--save", "out.onnx").stderr
    assert warning in said if warning else said == ""


def test_external_data_is_never_overwritten(data, poptorch, tmp_path):
    given, target = data(nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 3))), "model.onnx.data"
    before = (tmp_path / target).read_bytes()
    poptorch("run", *given, "--output", target, status=2)
    poptorch("train", *given, "--labels", "labels", "--save", target, status=2)
    poptorch("train", *given, "--labels", "labels", "--save", "out.onnx", "--log", target, status=2)
    assert (tmp_path / target).read_bytes() == before
