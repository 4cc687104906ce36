"""`Options` by itself: what it accepts, what it reads back, and what it tells the compiler."""

import copy
import pickle

import pytest
import torch

import poptorch
from poptorch import CommGroupType, ConnectionType, MeanReductionStrategy, Options, OutputMode, ReductionType
from poptorch._options import native

OFF_CHIP = poptorch.TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(4)
SCOPE = {**vars(poptorch), "torch": torch, "OFF_CHIP": OFF_CHIP}

# A setter, and the keys of the compiler's table that it should set on the CPU.
FORWARDED = {
    "deviceIterations(3)": {"device_iterations": "3"},
    "replicationFactor(4).inputReplicaGrouping(2, CommGroupType.Orthogonal)": {
        "replication_factor": "4",
        "input_group_size": "2",
        "input_cgt": "Orthogonal",
    },
    "inputReplicaGrouping(1, CommGroupType.NoGrouping)": {"input_cgt": "Consecutive"},
    "broadcastBuffers(False)": {"broadcast_buffers": "false"},
    "outputMode(OutputMode.Final)": {"output_mode": "Final"},
    "outputMode(OutputMode.Sum).outputMode(OutputMode.Default)": {"output_mode": "auto"},
    "deviceIterations(4).outputMode(OutputMode.EveryN, 2)": {"output_mode": "EveryN", "output_return_period": "2"},
    "outputMode(OutputMode.EveryN, 2).outputMode(OutputMode.All)": {"output_return_period": "1"},
    "randomSeed(0)": {"random_seed": "0"},
    "randomSeed(-1)": {"random_seed": str(2**64 - 1)},
    "autoRoundNumIPUs()": {"auto_round_num_ipus": "true"},
    "useIpuModel(True).setAvailableMemoryProportion({'IPU0': 0.25})": {"available_memory_proportion": "0=0.25"},
    "useIpuId(1).syncPattern(SyncPattern.SinglePipeline)": {"ipu_id": "1", "sync_pattern": "SinglePipeline"},
    "connectionType(ConnectionType.OnDemand)": {"connection_type": "OnDemand"},
    "useOfflineIpuTarget(21)": {"connection_type": "Never", "ipu_version": "ipu21"},
    "enableExecutableCaching('a,b')": {"enableEngineCaching": "true", "cachePath": "a,b"},
    "enableExecutableCaching('a').enableExecutableCaching(None)": {"enableEngineCaching": "false"},
    "modelName('m').logDir('d').maxRepeatLogs(1)": {"model_name": "m", "log_dir": "d", "max_repeat_logs": "1"},
    "maxRepeatLogs(None)": {"max_repeat_logs": "2147483647"},
    "logCycleCount(True)": {"instrumentWithHardwareCycleCounter": "false"},
    "enableStableNorm(False)": {"enableStableNorm": "true"},
    "useIpuModel(True).enableStableNorm(False)": {"enableStableNorm": "false"},
    "enableSyntheticData(True)": {"syntheticDataMode": "RandomNormal"},
    "updatableNamedBuffers(['a']).updatableNamedBuffers(['b', 'c'])": {"updatableNamedBuffers": "b,c"},
    "Training.gradientAccumulation(5)": {"gradient_accumulation": "5"},
    "Training.accumulationAndReplicationReductionType(ReductionType.Sum)": {
        "accumulationAndReplicationReductionType": "Sum"
    },
    "Training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.Running)": {
        "meanAccumulationAndReplicationReductionStrategy": "Running"
    },
    "Training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.PostAndLoss)": {
        "meanAccumulationAndReplicationReductionStrategy": "Post"
    },
    "Training.setAutomaticLossScaling(True)": {"automaticLossScalingSettings.enabled": "true"},
    "Precision.enableStochasticRounding(True)": {"enableStochasticRounding": "true"},
    "Precision.enableFloatingPointExceptions(True)": {"enableFloatingPointChecks": "true"},
    "Precision.setPartialsType(torch.half)": {"partialsTypeMatMuls": "half", "convolutionOptions": "partialsType=half"},
    "_Popart.set('threads', 1).set('outlineThreshold', 10.0)": {"threads": "1", "outlineThreshold": "10.0"},
    "_Popart.set('dotChecks', {'Final'})": {"dotChecks": "Final"},
    "_Popart.set('matmulOptions', {'partialsType': 'half', 'enableFastReduce': 'true'})": {
        "matmulOptions": "partialsType=half"
    },
    "_Popart.set('autoRecomputation', 3)": {"autoRecomputation": "Pipeline"},
    "_Popart.setPatterns({'TiedGather': True}, 1)": {"patterns_level": "Minimal", "patterns": "TiedGather=true"},
    "_Popart.setEngineOptions({'debug.floatPointOpException': 'true'})": {"enableFloatingPointChecks": "true"},
}
PLACEMENT_HINTS = {
    "TensorLocations.numIOTiles(32)": "numIOTiles",
    "TensorLocations.setActivationLocation(OFF_CHIP)": "location_activation",
    "TensorLocations.setWeightLocation(OFF_CHIP)": "location_weight",
    "TensorLocations.setOptimizerLocation(OFF_CHIP)": "location_optimizer",
    "TensorLocations.setAccumulatorLocation(OFF_CHIP)": "location_accumulator",
}
OTHER_HINTS = {
    "setAvailableMemoryProportion({'IPU0': 0.1, 'IPU1': 0.2})": "available_memory_proportion",
    "Training.setConvolutionDithering(True)": "convolutionOptions.enableConvDithering",
    "_Popart.setEngineOptions({'opt.useAutoloader': 'true'})": "engineOptions.opt.useAutoloader",
}
PYTHON_ONLY = [
    "anchorTensor('g', 'Gradient___w')",
    "recompileForNewShapes()",
    "relaxOptimizerAttributesChecks()",
    "showCompilationProgressBar(False)",
    "disableModuleNamescope()",
    "sourceLocationExcludes(['a'])",
    "appendToLocationExcludes('a')",
    "enableProfiling()",
    "from_json('{}')",
    "Distributed.disable()",
    "Jit.traceModel(False)",
]


@pytest.fixture(autouse=True)
def forget_logged_hints():
    native._log_unused.cache_clear()


def apply(call, options=None):
    options = Options() if options is None else options
    eval(f"options.{call}", {**SCOPE, "options": options})
    return options


def test_initial_values():
    options = Options()
    assert (options.device_iterations, options.replication_factor, options.input_group_size) == (1, 1, 1)
    assert (options.output_mode, options.output_return_period) == (OutputMode.Default, 1)
    assert options.defaultOutputMode() and options.connection_type is ConnectionType.Always
    assert options.Training.gradient_accumulation == 1
    assert options.Training.accumulation_and_replication_reduction_type is ReductionType.Mean
    assert options.Training.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Post
    assert (options.Distributed.processId, options.Distributed.numProcesses) == (0, 1)
    assert not options.exists("random_seed")
    assert options._native(False).device() == "cpu"


@pytest.mark.parametrize("call", FORWARDED)
def test_setters_reach_the_compiler(call):
    found = apply(call)._native(True)
    assert {key: found.get(key) for key in FORWARDED[call]} == FORWARDED[call]


def test_values_read_back_however_they_were_set():
    options = Options().outputMode(OutputMode.Final).randomSeed(0)
    assert options.output_mode is OutputMode.Final and options.exists("random_seed")
    options.device_iterations = 6
    options._Popart.set("accumulationFactor", 3).set("output_mode", "sum")
    assert (options.device_iterations, options.Training.gradient_accumulation) == (6, 3)
    assert options.output_mode is OutputMode.Sum
    options._Popart.options["accumulationFactor"] = 7
    options._freeze()
    assert options.Training.gradient_accumulation == 7


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("deviceIterations(1.0)", AssertionError, "int"),
        ("deviceIterations(True)", AssertionError, "int"),
        ("deviceIterations(0)", poptorch.Error, "from 1 to"),
        ("deviceIterations(2**70)", poptorch.Error, "from 1 to"),
        ("replicationFactor(0)", poptorch.Error, "from 1 to"),
        ("broadcastBuffers('no')", AssertionError, "bool"),
        ("outputMode(2)", AssertionError, "OutputMode"),
        ("outputMode(OutputMode.EveryN)", AssertionError, "positive"),
        ("outputMode(OutputMode.EveryN, 0)", AssertionError, "positive"),
        ("anchorTensor('a', 'b', 'All')", AssertionError, "OutputMode"),
        ("inputReplicaGrouping(1, CommGroupType.All)", ValueError, "All"),
        ("inputReplicaGrouping(2, CommGroupType.Consecutive)", ValueError, "factor"),
        ("inputReplicaGrouping(0, CommGroupType.Consecutive)", ValueError, "factor"),
        ("randomSeed(2**64)", poptorch.Error, "random_seed"),
        ("useOfflineIpuTarget(3)", poptorch.Error, "ipu21"),
        ("setExecutionStrategy('sharded')", AssertionError, "ExecutionStrategy"),
        ("setAvailableMemoryProportion({'0': 0.5})", AssertionError, "IPU0"),
        ("setAvailableMemoryProportion({'IPU0': 1.5})", poptorch.Error, "from 0 to 1"),
        ("updatableNamedBuffers('buffer')", AssertionError, "list of strings"),
        ("Training.accumulationAndReplicationReductionType(ReductionType.NoReduction)", ValueError, "Mean"),
        ("Precision.setPartialsType(torch.int32)", ValueError, "torch.half"),
        ("Jit.traceModel(True)", ValueError, "traceModel"),
        ("Distributed.configureProcessId(2, 2)", AssertionError, "no process 2"),
        ("TensorLocations.numIOTiles(33)", AssertionError, "even number between 32 and 192"),
        ("TensorLocations.numIOTiles(194)", AssertionError, "even number between 32 and 192"),
        ("TensorLocations.setWeightLocation({})", AssertionError, "TensorLocationSettings"),
    ],
)
def test_a_bad_argument_is_refused_and_changes_nothing(call, kind, words):
    options = Options()
    with pytest.raises(kind, match=words):
        apply(call, options)
    assert options._state == Options()._state


def test_replicas_must_stay_a_multiple_of_the_input_group():
    options = Options().replicationFactor(4).inputReplicaGrouping(2, CommGroupType.Consecutive)
    with pytest.raises(ValueError, match="factor"):
        options.replicationFactor(3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("_Popart.set('treads', 1)", "did you mean `threads`"),
        ("_Popart.set('autoRecomputation', 9)", "autoRecomputation"),
        ("_Popart.set('matmulOptions', {'partialType': 'half'})", "partialsType"),
        ("_Popart.set('engineOptions', 3)", "give a dict"),
        ("_Popart.set('lstmOptions', {'partialType': 'half'})", "partialsType"),
        ("_Popart.set('customCodelets', ['a.cpp'])", "SDK"),
        ("deviceIterations(3).outputMode(OutputMode.EveryN, 2)", "divides"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_compile_time(call, words):
    options = apply(call)
    with pytest.raises(poptorch.Error, match=words):
        options._native(True)


def test_processes_may_infer_side_by_side():
    apply("Distributed.configureProcessId(1, 2)")._native(False)


@pytest.mark.parametrize(("call", "key"), [*PLACEMENT_HINTS.items(), *OTHER_HINTS.items()])
def test_the_cpu_accepts_a_hint_and_says_so_once(call, key, caplog):
    options = apply(call)
    options._native(True)
    options._native(False)
    assert len(caplog.messages) == 1 and key in caplog.messages[0] and "no effect" in caplog.messages[0]


@pytest.mark.parametrize(("call", "key"), PLACEMENT_HINTS.items())
def test_an_ipu_takes_a_hint_that_the_cpu_does_not(call, key):
    assert apply(call).useIpuModel(True)._native(True).get(key) != apply(call)._native(True).get(key)


def test_a_hint_that_asks_for_nothing_is_not_logged(caplog):
    apply("enableStableNorm(True).syncPattern(SyncPattern.Full).TensorLocations.numIOTiles(0)")._native(True)
    assert not caplog.messages


@pytest.mark.parametrize(
    "call",
    [
        "Precision.halfFloatCasting(HalfFloatCastingBehavior.Default)",
        "Precision.runningStatisticsAlwaysFloat(True)",
        "Jit.traceModel(False)",
    ],
)
def test_deprecated_setters_warn(call, caplog):
    apply(call)
    assert "deprecated" in caplog.text


def test_frozen_options_refuse_every_setter():
    options = Options()
    options._freeze()
    for call in [*FORWARDED, *PLACEMENT_HINTS, *OTHER_HINTS, *PYTHON_ONLY]:
        with pytest.raises(AttributeError, match="Can't modify frozen Options"):
            apply(call, options)
    with pytest.raises(AttributeError, match="Can't modify frozen Options"):
        options.device_iterations = 2
    with pytest.raises(TypeError):
        options._Popart.options["threads"] = 1


@pytest.mark.parametrize(
    "duplicate", [Options.clone, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_whole_unfrozen_and_apart(duplicate):
    options = Options().deviceIterations(2)
    for call in [*PYTHON_ONLY, *PLACEMENT_HINTS, *OTHER_HINTS]:
        apply(call, options)
    options._freeze()
    other = duplicate(options)
    assert vars(other._state) == {**vars(options._state), "is_frozen": False}
    other.deviceIterations(3).anchorTensor("x", "x")
    other._Popart.options["engineOptions"]["x"] = "y"
    assert options.device_iterations == 2 and "x" not in options._anchors
    assert "x" not in options._Popart.options["engineOptions"]


def test_the_seed_follows_torch_without_drawing_from_it():
    def seed_after(torch_seed):
        torch.manual_seed(torch_seed)
        before = torch.get_rng_state()
        seed = Options()._native(True).get("random_seed")
        assert torch.equal(before, torch.get_rng_state())
        return seed

    assert seed_after(1) == seed_after(1) != seed_after(2)


def test_random_seed_also_seeds_torch():
    Options().randomSeed(77)
    assert torch.initial_seed() == 77


def test_files_are_cumulative(tmp_path):
    (tmp_path / "a.conf").write_text(
        "# Batching\n\n  deviceIterations(2 * 4)  # eight\nTraining.gradientAccumulation(3)\n"
        "outputMode(poptorch.OutputMode.Sum)\nmodelName('#1')\nPrecision.setPartialsType(torch.half)\n"
    )
    (tmp_path / "b.conf").write_text("Training.gradientAccumulation(5)\r\n_Popart.set('threads', 1)")
    options = Options().loadFromFile(tmp_path / "a.conf").loadFromFile(str(tmp_path / "b.conf"))
    assert (options.device_iterations, options.Training.gradient_accumulation) == (8, 5)
    assert (options.output_mode, options.model_name) == (OutputMode.Sum, "#1")
    assert options._Popart.options["threads"] == 1


@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        (b"replicationFactor(", poptorch.ConfigFileError, "at line 3 of bad.conf"),
        (b"replication_factor = 2", poptorch.ConfigFileError, "at line 3 of bad.conf"),
        (b"replicationFactor", poptorch.ConfigFileError, "at line 3 of bad.conf"),
        (b"replicas(2)", poptorch.ConfigFileError, "`replicas` at line 3 of bad.conf"),
        (b"\0", poptorch.ConfigFileError, "at line 3 of bad.conf"),
        (b"\xff", poptorch.ConfigFileError, "not UTF-8"),
        (b"replicationFactor('two')", AssertionError, "at line 3 of"),
    ],
)
def test_a_bad_file_names_its_line_and_changes_nothing(tmp_path, line, kind, words):
    (tmp_path / "bad.conf").write_bytes(b"deviceIterations(2)\n# A comment\n" + line)
    options = Options()
    with pytest.raises(kind, match=words):
        options.loadFromFile(tmp_path / "bad.conf")
    assert options.device_iterations == 1


def test_json():
    options = Options().from_json(
        '{"deviceIterations": 4, "Training.gradientAccumulation": [2], "outputMode": ["OutputMode.EveryN", 2],'
        '"Precision.setPartialsType": "torch.half", "updatableNamedBuffers": [["a"]], "modelName": "torch.hub",'
        '"_Popart.set": ["threads", 1], "disableModuleNamescope": []}'
    )
    expected = Options().deviceIterations(4).outputMode(OutputMode.EveryN, 2).updatableNamedBuffers(["a"])
    expected.modelName("torch.hub").disableModuleNamescope().Training.gradientAccumulation(2)
    expected.Precision.setPartialsType(torch.half)
    expected._Popart.set("threads", 1)
    assert options._state == expected._state


@pytest.mark.parametrize("text", ["{", "[1]", '{"deviceIterations": 2, "iterations": 2}', '{"_freeze": []}'])
def test_bad_json_changes_nothing(text):
    options = Options()
    with pytest.raises(poptorch.options.ConfigFileError):
        options.from_json(text)
    assert options._state == Options()._state
