"""Each option, seen through what a wrapped model then does."""

import copy
import json
from collections import OrderedDict

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import poptorch
from poptorch import CommGroupType, ConnectionType, MeanReductionStrategy, Options, OutputMode, ReductionType


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x, y):
        out = self.linear(x)
        return out, torch.nn.functional.mse_loss(out, y)


class Scale(torch.nn.Module):
    """The gradient of its one weight is the sum of its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return poptorch.identity_loss(self.weight * x, "sum")


def trainer(model, options, lr=0.1):
    return poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=lr))


@pytest.mark.parametrize(
    ("iterations", "accumulation", "replicas", "reduction", "strategy"),
    [
        (3, 1, 1, ReductionType.Mean, MeanReductionStrategy.Post),
        (2, 3, 1, ReductionType.Mean, MeanReductionStrategy.Post),
        (2, 3, 2, ReductionType.Mean, MeanReductionStrategy.Running),
        (1, 2, 2, ReductionType.Mean, MeanReductionStrategy.PostAndLoss),
        (2, 2, 2, ReductionType.Sum, MeanReductionStrategy.Post),
        (1, 1, 3, ReductionType.Sum, MeanReductionStrategy.Post),
    ],
)
def test_a_training_call_is_a_loop_over_micro_batches(iterations, accumulation, replicas, reduction, strategy):
    options = Options().deviceIterations(iterations).replicationFactor(replicas).outputMode(OutputMode.All)
    options.Training.gradientAccumulation(accumulation).accumulationAndReplicationReductionType(reduction)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    model, combined = Regression(), accumulation * replicas
    eager = copy.deepcopy(model)
    x, y = torch.randn(iterations, combined, 4, 3), torch.randn(iterations, combined, 4, 2)
    _, losses = trainer(model, options)(x.flatten(0, 2), y.flatten(0, 2))

    optimizer, expected = torch.optim.SGD(eager.parameters(), lr=0.1), []
    for xs, ys in zip(x, y, strict=True):
        optimizer.zero_grad()
        for batch in zip(xs, ys, strict=True):
            expected.append(eager(*batch)[1])
            (expected[-1] / (combined if reduction is ReductionType.Mean else 1)).backward()
        optimizer.step()
    torch.testing.assert_close(losses, torch.stack(expected))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    ("mode", "period", "expected"),
    [
        (OutputMode.Default, None, [0, 1, 2, 3, 4, 5, 6, 7]),
        (OutputMode.All, None, [0, 1, 2, 3, 4, 5, 6, 7]),
        (OutputMode.Final, None, [6, 7]),
        (OutputMode.EveryN, 2, [2, 3, 6, 7]),
        (OutputMode.Sum, None, [12, 16]),
    ],
)
def test_output_modes_with_two_replicas(mode, period, expected):
    options = Options().deviceIterations(4).replicationFactor(2).outputMode(mode, period)
    assert poptorch.inferenceModel(lambda x: x - 1, options)(torch.arange(1.0, 9)).tolist() == expected


def test_training_returns_the_last_micro_batch_by_default():
    assert trainer(Scale(), Options().deviceIterations(3), lr=0.0)(torch.tensor([1.0, 2, 3])).tolist() == 3


@pytest.mark.parametrize(
    ("kind", "expected"), [(CommGroupType.Consecutive, [2, 2, 4, 4]), (CommGroupType.Orthogonal, [2, 4, 2, 4])]
)
def test_a_group_of_replicas_shares_its_input(kind, expected):
    options = Options().replicationFactor(4).inputReplicaGrouping(2, kind)
    assert poptorch.inferenceModel(lambda x: x * 2, options)(torch.tensor([1.0, 2])).tolist() == expected


def test_a_float16_accumulator_keeps_a_running_mean_by_default():
    def weight_after_a_step(options):
        options.Training.gradientAccumulation(4)
        model = Scale()
        optimizer = poptorch.optim.SGD(model.parameters(), lr=2**-16, momentum=0.5, accum_type=torch.half)
        poptorch.trainingModel(model, options, optimizer)(torch.full((4,), 2.0**15))
        return model.weight.item()

    assert weight_after_a_step(Options()) == pytest.approx(0.5, abs=1e-3)
    summing = Options()
    summing.Training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.Post)
    assert weight_after_a_step(summing) == -torch.inf


def masks(options):
    model = poptorch.inferenceModel(torch.nn.Dropout(), options)
    return [model(torch.ones(64)).tolist() for _ in range(2)]


def test_random_seed_decides_the_devices_numbers():
    options = Options().randomSeed(1)
    first, second = masks(options)
    torch.manual_seed(5)
    assert first != second and masks(options) == [first, second] != masks(Options().randomSeed(2))


def test_torchs_seed_decides_them_otherwise():
    def after(seed):
        torch.manual_seed(seed)
        return masks(Options())

    assert after(1) == after(1) != after(2)


def test_stochastic_rounding_keeps_small_updates():
    def weight_after_training(is_on):
        model, options = Scale().half(), Options().deviceIterations(1024).randomSeed(0)
        options.Precision.enableStochasticRounding(is_on)
        trainer(model, options, lr=2**-13)(torch.ones(1024).half())
        return model.weight.item()

    assert weight_after_training(False) == 1
    assert weight_after_training(True) == pytest.approx(1 - 1024 * 2**-13, abs=0.03)


def test_half_partials_lose_small_terms():
    def product(dtype):
        options = Options()
        options.Precision.setPartialsType(dtype)
        row = torch.tensor([[2048.0] + [2**-5] * 255]).half()
        return poptorch.inferenceModel(lambda a, b: a @ b, options)(row, torch.ones(256, 1).half()).item()

    assert (product(torch.float), product(torch.half)) == (2056, 2048)


@pytest.mark.parametrize(("a", "b"), [(0.0, 0.0), (1.0, 0.0), (1e30, 1e-30)])
def test_floating_point_exceptions(a, b):
    options, inputs = Options(), (torch.tensor([a]), torch.tensor([b]))
    assert not poptorch.inferenceModel(lambda a, b: a / b)(*inputs).isfinite()
    options.Precision.enableFloatingPointExceptions(True)
    model = poptorch.inferenceModel(lambda a, b: a / b, options)
    with pytest.raises(poptorch.Error, match="NaN|infinity"):
        model(*inputs)
    assert model(torch.ones(1), torch.ones(1)) == 1


def test_synthetic_data_replaces_the_inputs():
    model = poptorch.inferenceModel(lambda x: x * 1, Options().enableSyntheticData(True))
    noise = model(torch.full((4096,), 100.0))
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1


def test_hints_leave_results_as_they_are():
    options = Options().setAvailableMemoryProportion({"IPU0": 0.1}).enableStableNorm(False)
    off_chip = poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding()
    options.TensorLocations.numIOTiles(32).setOptimizerLocation(off_chip)
    options._Popart.set("autoRecomputation", 3).setEngineOptions({"opt.useAutoloader": "true"})
    model, batch = Regression(), (torch.randn(4, 3), torch.randn(4, 2))
    plain = copy.deepcopy(model)
    trainer(model, options)(*batch)
    trainer(plain, Options())(*batch)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_wrapper_freezes_its_options_and_refuses_unknown_keys():
    options = Options()
    options._Popart.set("nonsense", 1)
    model = poptorch.inferenceModel(torch.nn.ReLU(), options)
    with pytest.raises(AttributeError, match="Can't modify frozen Options"):
        options.deviceIterations(2)
    with pytest.raises(poptorch.Error, match="no option `nonsense`"):
        model(torch.ones(1))


def test_recompiling_for_new_shapes():
    linear = torch.nn.Linear(3, 2)
    model = poptorch.inferenceModel(linear, Options().recompileForNewShapes())
    for rows in (1, 4, 1):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(model(x), linear(x))


def test_the_ipu_model_computes_and_refuses_what_does_not_fit(monkeypatch):
    small, large = torch.nn.Linear(3, 2), torch.nn.Linear(1024, 1024)
    x = torch.randn(4, 3)
    torch.testing.assert_close(poptorch.inferenceModel(small, Options().useIpuModel(True))(x), small(x))
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    with pytest.raises(poptorch.Error, match="4 tiles are out of memory"):
        poptorch.inferenceModel(large)(torch.ones(1, 1024))
    poptorch.inferenceModel(large, Options().useIpuModel(False))(torch.ones(1, 1024))


@pytest.mark.parametrize(
    "choose", [Options.useOfflineIpuTarget, lambda options: options.connectionType(ConnectionType.Never)]
)
def test_an_offline_target_compiles_but_does_not_run(choose):
    model = poptorch.inferenceModel(torch.nn.Linear(3, 2), choose(Options()))
    model.compile(torch.ones(4, 3))
    assert model.isCompiled() and not model.isAttachedToDevice()
    with pytest.raises(AssertionError, match="Trying to run a model on an offline device"):
        model(torch.ones(4, 3))


def test_an_ipu_is_held_by_one_model_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setenv("POPTORCH_SIMULATED_IPUS", "1")
    monkeypatch.setenv("POPTORCH_SIMULATED_IPU_DIR", str(tmp_path))
    x = torch.ones(2)
    first = poptorch.inferenceModel(lambda x: x + 1, Options().useIpuId(0))
    second = poptorch.inferenceModel(lambda x: x + 2, Options().useIpuId(0).connectionType(ConnectionType.OnDemand))
    first(x)
    second.compile(x)
    with pytest.raises(poptorch.Error, match="in use"):
        second(x)
    first.detachFromDevice()
    assert second(x).tolist() == [3, 3]


@pytest.mark.parametrize("by_environment", [False, True])
def test_a_cached_executable_serves_new_weights(monkeypatch, tmp_path, capfd, by_environment):
    if by_environment:
        monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    options = Options() if by_environment else Options().enableExecutableCaching(tmp_path)
    x, was_found = torch.randn(4, 3), []
    poptorch.setLogLevel("INFO")
    try:
        for linear in (torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)):
            torch.testing.assert_close(poptorch.inferenceModel(linear, options)(x), linear(x))
            was_found.append("found in the cache" in capfd.readouterr().err)
    finally:
        poptorch.setLogLevel("WARN")
    assert was_found == [False, True] and len(list(tmp_path.iterdir())) == 1


def test_caching_can_be_turned_off(monkeypatch, tmp_path):
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    poptorch.inferenceModel(torch.nn.ReLU(), Options().enableExecutableCaching(None))(torch.ones(1))
    assert not list(tmp_path.iterdir())


def test_drawings_go_to_the_log_folder_under_the_models_name(tmp_path):
    options = Options().logDir(tmp_path).modelName("mine")
    options._Popart.set("dotChecks", ["Final"])
    poptorch.inferenceModel(torch.nn.ReLU(), options)(torch.ones(1))
    assert [file.name for file in tmp_path.iterdir()] == ["mine_0_Final.dot"]


def test_loading_drops_the_offline_target_without_a_word(tmp_path, capfd):
    linear, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    poptorch.inferenceModel(linear, Options().useOfflineIpuTarget(21)).compileAndExport(tmp_path / "model", x)
    torch.testing.assert_close(poptorch.load(tmp_path / "model")(x), linear(x))
    assert not capfd.readouterr().err


def test_a_model_that_does_not_fit_is_profiled_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    with pytest.raises(poptorch.Error, match="4 tiles are out of memory"):
        poptorch.inferenceModel(torch.nn.Linear(1024, 1024), Options().enableProfiling(tmp_path))(torch.ones(1, 1024))
    assert '"tilesOver":4' in (tmp_path / "inference/report.html").read_text()
    assert "compute" in {
        it["name"] for it in json.loads((tmp_path / "inference/trace.json").read_text())["traceEvents"]
    }


def test_profiles_go_into_a_folder_of_the_models_name(tmp_path, monkeypatch):
    batch = torch.randn(4, 3), torch.randn(4, 2)
    trainer(Regression(), Options().enableProfiling(tmp_path).useIpuModel(True))(*batch)
    poptorch.inferenceModel(Regression(), Options().enableProfiling(tmp_path).modelName("../a"))(*batch)
    flags = {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps(flags))
    poptorch.inferenceModel(Regression())(*batch)
    files = {file.relative_to(tmp_path).as_posix(): file.read_text() for file in tmp_path.glob("*/*")}
    assert set(files) == {
        "training/profile.txt",
        "training/report.html",
        "training/trace.json",
        "training/schedule.txt",
        "inference/schedule.txt",
        "_._a/schedule.txt",
    }
    assert "cycles" in files["training/profile.txt"].lower() and "matmul" in files["inference/schedule.txt"]


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
def test_the_environment_asks_for_the_model_as_onnx(tmp_path, monkeypatch, wrap):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "model.onnx"))
    model, batch = Regression(), (torch.randn(4, 3), torch.randn(4, 2))
    wrap(model).compile(*batch)
    exported = ReferenceEvaluator(onnx.load(tmp_path / "model.onnx"))
    found = exported.run(None, dict(zip(exported.input_names, (x.numpy() for x in batch), strict=True)))
    torch.testing.assert_close([torch.tensor(x) for x in found], list(model(*batch)))


def test_an_anchor_has_its_own_output_mode():
    options = Options().deviceIterations(4)
    options.anchorTensor("last", "Gradient___weight")
    options.anchorTensor("some", "Gradient___weight", OutputMode.EveryN, 2)
    options.anchorTensor("total", "Gradient___weight", OutputMode.Sum)
    model = trainer(Scale(), options)
    model(torch.tensor([1.0, 2, 3, 4]))
    assert [model.getAnchoredTensor(name).tolist() for name in ("last", "some", "total")] == [[4], [2, 4], [10]]


def test_automatic_loss_scaling_rescues_gradients_that_underflow():
    class Faint(Scale):
        def forward(self, x):
            return poptorch.identity_loss(self.weight * x * 2**-14 * 2**-14, "sum")

    def weight_after_training(is_on):
        model, options = Faint().half(), Options().deviceIterations(12)
        options.Training.setAutomaticLossScaling(is_on)
        optimizer = poptorch.optim.SGD(model.parameters(), lr=2.0**10, loss_scaling=1.0)
        poptorch.trainingModel(model, options, optimizer)(torch.full((12,), 2.0**12).half())
        return model.weight.item()

    assert weight_after_training(False) == 1 > weight_after_training(True) > 0


def test_module_names_and_source_files_can_be_left_out_of_errors():
    class Eigenvalues(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.eigvals(x)

    def message(options):
        with pytest.raises(poptorch.Error) as caught:
            poptorch.inferenceModel(torch.nn.Sequential(OrderedDict(spectrum=Eigenvalues())), options)(torch.eye(2))
        return str(caught.value)

    assert "spectrum" in message(Options()) and "spectrum" not in message(Options().disableModuleNamescope())
    assert __file__ in message(Options()) and __file__ not in message(Options().appendToLocationExcludes(__file__))


def test_a_memory_proportion_reaches_the_ipu_model(tmp_path):
    def profile(proportion):
        options = Options().useIpuModel(True).enableProfiling(tmp_path)
        options.setAvailableMemoryProportion({"IPU0": proportion})._Popart.set("tiles_per_ipu", 16)
        poptorch.inferenceModel(torch.nn.Linear(512, 512), options).compile(torch.ones(512, 512))
        return (tmp_path / "inference" / "profile.txt").read_text()

    assert profile(0.05) != profile(0.6)
