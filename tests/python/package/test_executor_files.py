"""Saved executables, and the other files that compiling writes."""

import copy
from pathlib import Path

import pytest
import torch
from modules import Lambda, Regression, assert_same_bits, assert_same_state, batch, train_eagerly, with_twin
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import Error, Options, inferenceModel, trainingModel

FIXTURES = Path(__file__).parents[2] / "fixtures"
X = torch.arange(12.0).view(4, 3)


def test_a_loaded_trainer_goes_on_with_the_same_bits(tmp_path):
    model, inputs = Regression(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2)), batch()
    trainer = trainingModel(model, Options().deviceIterations(2), poptorch.optim.Adam(model.parameters(), lr=0.1))
    trainer(*inputs)
    model.eval()
    trainer.save(path := tmp_path / "new" / "folder" / "trainer.poptorch")
    first, second = poptorch.load(path), poptorch.load(path)
    expected = [trainer(*inputs) for _ in range(2)]
    for loaded in first, second:
        assert loaded.isCompiled() and loaded.options.device_iterations == 2
        assert_same_bits([loaded(*inputs) for _ in range(2)], expected)
        assert_same_state(loaded, model, rtol=0, atol=0)
    with pytest.raises(Error, match="Shape mismatch"):
        first(*batch(8))


def test_an_executable_serves_other_weights_from_another_line(tmp_path):
    inferenceModel(Regression()).compileAndExport(tmp_path, X, export_model=False)
    assert [path.name for path in tmp_path.iterdir()] == ["model.poptorch"]
    with pytest.raises(AssertionError, match="export_model=False"):
        poptorch.load(tmp_path)

    class Moved(Regression):
        def forward(self, x, target=None):
            return self.net(x)

    executor = inferenceModel(Moved())
    executor.loadExecutable(tmp_path / "model.poptorch")
    assert executor.isCompiled()
    assert_close(executor(X), executor.model(X))
    for other, message in [
        (inferenceModel(Regression(nn.Linear(3, 2))), "made for another session"),
        (trainingModel(Regression()), "saved by `inferenceModel`"),
    ]:
        with pytest.raises(Error, match=message):
            other.loadExecutable(tmp_path)
        assert not other.isCompiled()


def test_loading_drops_an_offline_target_and_lets_options_be_edited(tmp_path):
    (model, twin), inputs = with_twin(Regression()), batch()
    trainingModel(model, Options().useOfflineIpuTarget()).compileAndExport(tmp_path, *inputs)
    assert_close(poptorch.load(tmp_path)(*inputs), train_eagerly(copy.deepcopy(twin), *inputs))
    edited = poptorch.load(tmp_path, lambda options: options.Training.gradientAccumulation(2))
    assert_close(edited(*inputs), train_eagerly(twin, *inputs, micro_batches=2))
    assert_same_state(edited, twin)


def test_the_first_format_still_loads():
    # `compileAndExport` of `Sequential(Linear(3, 2), ReLU())` with these weights, two device iterations, and `X`.
    executor = poptorch.load(FIXTURES / "python-version-1.poptorch")
    weight, bias = torch.tensor([[1.0, 2.0, 3.0], [-1.0, 0.0, 0.5]]), torch.tensor([0.5, 2.0])
    assert executor.options.device_iterations == 2
    assert_close(executor(X), (X @ weight.T + bias).relu())


def test_files_that_are_not_whole_executables_are_refused(tmp_path, monkeypatch):
    executor, path = inferenceModel(nn.Linear(3, 2)), tmp_path / "model.poptorch"
    with monkeypatch.context() as patch:
        patch.setattr("poptorch._executor.saving._VERSION", 2)
        executor.compileAndExport(path, X)
    whole = path.read_bytes()
    for contents, kind, message in [
        (whole, AssertionError, "version mismatch"),
        (whole[:8] + b"\x09" + whole[9:], AssertionError, "version mismatch"),
        (whole[:-100], Error, "damaged"),
        (whole[:-40] + bytes([whole[-40] ^ 1]) + whole[-39:], Error, "checksum"),
        (b"", Error, "cut short"),
        (b"some other file", Error, "not an executable"),
        ((FIXTURES / "version-1.poptorch").read_bytes(), Error, "not written from Python"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(kind, match=message):
            poptorch.load(path)
    with pytest.raises(Error, match="cannot read"):
        poptorch.load(tmp_path / "missing")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.poptorch").write_text("old")
    executor = inferenceModel(Lambda(lambda self, x: x + 1))
    executor(X)
    with pytest.raises(Error, match="cannot be pickled"):
        executor.save(path)
    with pytest.raises(Error, match="cannot make the folder"):
        executor.save(path / "below" / "a file", export_model=False)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_compiling_writes_the_profile_and_the_onnx_that_are_asked_for(tmp_path, monkeypatch):
    import onnxruntime

    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "model.onnx"))
    model = Regression()
    inferenceModel(model, Options().useIpuModel(True).enableProfiling(tmp_path).modelName("net")).compile(X)
    assert "matmul" in (tmp_path / "net" / "schedule.txt").read_text()
    assert "cycles" in (tmp_path / "net" / "profile.txt").read_text().lower()
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X.numpy()})
    assert_close(torch.from_numpy(y), model(X))
