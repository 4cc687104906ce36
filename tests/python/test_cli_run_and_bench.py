"""`poptorch run` and `poptorch bench` on models that PyTorch exported."""

import json

import numpy as np
import pytest
import torch
from torch import nn


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 4 * 4, 6)

    def forward(self, image, offset):
        features = self.conv(image).relu()
        return self.head(features.view(features.shape[0], -1)) + offset, features


def export_two_ways(export, batch):
    model, examples = TwoWays().eval(), (torch.randn(4, 3, 6, 6), torch.randn(4, 6))
    export(model, examples, batch=batch, inputs=["image", "offset"], outputs=["scores", "features"])
    return model


@pytest.mark.parametrize("batch", ["open", "fixed"])
def test_run_saves_every_output_for_any_number_of_rows(export, poptorch, tmp_path, batch):
    model = export_two_ways(export, batch)
    for rows, flags in [(4, []), (1, []), (8, []), (11, []), (11, ["--batch-size", 3])]:
        image, offset = torch.randn(rows, 3, 6, 6), torch.randn(rows, 6)
        np.save(tmp_path / "image.npy", image.double().numpy())
        np.savez(tmp_path / "rest.npz", offset=offset.numpy(), unrelated=np.arange(3))
        poptorch("run", "model.onnx", "--input", "image=image.npy", "--input", "rest.npz", "--output", "o.npz", *flags)
        saved = np.load(tmp_path / "o.npz")
        assert saved.files == ["scores", "features"]
        for name, expected in zip(saved.files, model(image, offset), strict=True):
            np.testing.assert_allclose(saved[name], expected.detach().numpy(), atol=1e-5, strict=True)


def test_bench_makes_up_the_data_that_is_missing(export, poptorch, tmp_path):
    export_two_ways(export, "open")
    np.save(tmp_path / "image.npy", np.zeros((7, 3, 6, 6), np.float32))
    for flags, rows in [
        ("", 1),
        ("--shape image=5,3,6,6", 5),
        ("--input image=image.npy", 7),
        ("--optimizer sgd --batch-size 9", 9),
        ("--optimizer adamw --loss mse --input image=image.npy", 7),
    ]:
        report = json.loads(poptorch("bench", "model.onnx", "--steps", 3, "--json", *flags.split()).stdout)
        assert (report["batch_size"], report["steps"]) == (rows, 3), flags
        assert min(report["median_ms"], report["compile_ms"]) > 0, flags
        assert report["peak_bytes"] > 4 * 6 * 64, flags
