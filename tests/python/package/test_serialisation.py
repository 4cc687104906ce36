"""Serialisation and the options on formulas, against eager PyTorch."""

import copy

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import poptorch
from poptorch import MatMulSerializationMode, Options


class Wide(torch.nn.Module):
    def __init__(self, mode=MatMulSerializationMode.Disabled, factor=2, proportion=None):
        super().__init__()
        self.weight, self.head = torch.nn.Parameter(torch.randn(6, 128) / 3), torch.nn.Linear(128, 4)
        self.mode, self.factor, self.proportion = mode, factor, proportion

    def forward(self, x, labels):
        hidden = poptorch.serializedMatMul(x, self.weight, self.mode, self.factor)
        logits = self.head(hidden.tanh())
        if self.proportion is not None:
            poptorch.set_available_memory(logits, self.proportion)
        return logits, torch.nn.functional.cross_entropy(logits.mean(1), labels)


def options_with(settings):
    options = Options()
    for key, value in settings.items():
        options._Popart.set(key, value)
    return options


def batch():
    return torch.randn(8, 2, 6), torch.arange(8) % 4


def products(folder, name="training"):
    return [line for line in (folder / name / "schedule.txt").read_text().splitlines() if "prim.contraction" in line]


@pytest.mark.parametrize(
    ("mode", "settings", "is_cut"),
    [
        (MatMulSerializationMode.InputChannels, {}, True),
        (MatMulSerializationMode.ReducingDim, {}, True),
        (MatMulSerializationMode.OutputChannels, {}, True),
        (MatMulSerializationMode.OutputChannels, {"enableSerializedMatmuls": False}, False),
        (MatMulSerializationMode.Disabled, {}, False),
        (MatMulSerializationMode.Disabled, {"serialized_matmuls": {"*head": "reducing_dim:4"}}, True),
        (MatMulSerializationMode.Disabled, {"batchSerializationSettings.factor": 4}, True),
    ],
)
def test_training_in_pieces_follows_eager(mode, settings, is_cut, tmp_path):
    torch.manual_seed(0)
    model, inputs = Wide(mode), batch()
    eager = copy.deepcopy(model)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    options = options_with(settings).enableProfiling(str(tmp_path))
    wrapped = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(5):
        wrapped(*inputs)
        optimizer.zero_grad()
        eager(*inputs)[1].backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert (len(products(tmp_path)) > 5) == is_cut


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        (Wide(MatMulSerializationMode.OutputChannels, 5), {}, "factor 5 does not divide the 128 columns"),
        (Wide(), {"batchSerializationSettings.factor": 3}, "is 3, which does not divide the micro-batch of 8"),
    ],
)
def test_a_factor_must_divide(model, settings, words):
    with pytest.raises(poptorch.Error, match=words):
        poptorch.inferenceModel(model, options_with(settings))(*batch())


def test_the_available_memory_reaches_the_layer_and_its_gradients(tmp_path):
    model, options = Wide(proportion=0.25), Options().enableProfiling(str(tmp_path))
    poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.1))(*batch())
    marked = [line for line in products(tmp_path) if "available_memory" in line]
    assert len(marked) == 3 and all("head" in line and "0.25" in line for line in marked)


def test_strided_groups_train_as_a_shuffled_group_norm_does():
    class Norm(torch.nn.GroupNorm):
        def forward(self, x):
            shift = torch.nn.functional.conv1d(x, self.weight.reshape(6, 1, 1), groups=6)
            if poptorch.isRunningOnIpu():
                y = torch.nn.functional.group_norm(shift + self.bias[:, None], 2)
            else:
                y = torch.nn.functional.group_norm((shift + self.bias[:, None])[:, [0, 2, 4, 1, 3, 5]], 2)
                y = y[:, [0, 3, 1, 4, 2, 5]]
            return poptorch.identity_loss(y * x.cos(), "sum")

    model, x = Norm(2, 6), torch.randn(3, 6, 5)
    eager, options = copy.deepcopy(model), options_with({"groupNormStridedChannelGrouping": True})
    loss = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.1))(x)
    expected = eager(x)
    expected.backward()
    torch.optim.SGD(eager.parameters(), lr=0.1).step()
    torch.testing.assert_close((loss, model.state_dict()), (expected, eager.state_dict()))


def test_an_lstm_takes_its_options(tmp_path):
    flags = {"partialsType": "half", "availableMemoryProportion": 0.25}
    options = options_with({"lstmOptions": flags}).enableProfiling(str(tmp_path))
    poptorch.inferenceModel(torch.nn.LSTM(4, 4).half(), options)(torch.randn(2, 3, 4).half())
    found = products(tmp_path, "inference")
    assert found and all('partials="f16"' in line and "0.25" in line for line in found)


def test_only_an_ipu_takes_the_unstable_softmax():
    for is_ipu in (False, True):
        options = options_with({"enableNonStableSoftmax": True}).useIpuModel(is_ipu)
        found = poptorch.inferenceModel(torch.nn.Softmax(0), options)(torch.full((2,), 100.0))
        assert bool(found.isnan().all()) == is_ipu


def test_a_narrowed_integer_must_fit():
    wrapped = poptorch.inferenceModel(lambda x: x + 1, options_with({"enableSupportedDataTypeCasting": True}))
    assert wrapped(torch.tensor([2**31 - 2])).item() == 2**31 - 1
    with pytest.raises(poptorch.Error, match="2147483648 does not fit in 32 bits"):
        wrapped(torch.tensor([2**31 - 1]))


def test_an_exported_model_keeps_its_weights_in_the_named_file(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "model.onnx"))
    linear, x = torch.nn.Linear(32, 32), torch.randn(2, 32)
    poptorch.inferenceModel(linear, options_with({"saveInitializersToFile": "weights.bin"}))(x)
    assert (tmp_path / "weights.bin").stat().st_size == 4096 > (tmp_path / "model.onnx").stat().st_size
    exported = onnx.load(tmp_path / "model.onnx")
    [found] = ReferenceEvaluator(exported).run(None, {exported.graph.input[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), linear(x))
