"""Environment variables, logging, timelines, and the other small utilities."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import poptorch
from poptorch import Options
from poptorch._logging import logger
from poptorch.testing import allclose


@pytest.mark.parametrize(
    ("variables", "choose", "device"),
    [
        ({}, Options, "cpu"),
        ({"POPTORCH_IPU_MODEL": "1"}, Options, "ipu-model"),
        ({"POPTORCH_IPU_MODEL": "0"}, Options, "cpu"),
        ({"POPTORCH_SMALL_IPU_MODEL": "1"}, Options, "ipu-model"),
        ({"POPTORCH_IPU_MODEL": "1"}, lambda: Options().useIpuModel(False), "cpu"),
        ({}, lambda: Options().useIpuModel(True), "ipu-model"),
        ({}, lambda: Options().useOfflineIpuTarget(), "offline-ipu"),
        ({}, lambda: Options().useIpuId(0), "ipu"),
    ],
)
def test_the_choice_of_device(monkeypatch, variables, choose, device):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert choose()._native(False).device() == device


def test_hardware_queries(monkeypatch, tmp_path):
    assert not poptorch.ipuHardwareIsAvailable()
    with pytest.raises(AssertionError, match="No IPU hardware"):
        poptorch.ipuHardwareVersion()
    monkeypatch.setenv("POPTORCH_SIMULATED_IPUS", "2")
    monkeypatch.setenv("POPTORCH_SIMULATED_IPU_DIR", str(tmp_path))
    monkeypatch.setenv("POPTORCH_IPU_MODEL_VERSION", "ipu21")
    assert [n for n in (-1, 0, 1, 2, 3, 4, 2**70) if poptorch.ipuHardwareIsAvailable(n)] == [1, 2]
    assert poptorch.ipuHardwareVersion() == 21
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    assert not poptorch.ipuHardwareIsAvailable()


def test_default_options_and_the_process_rank(monkeypatch):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", '{"deviceIterations": 3}')
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "2")
    monkeypatch.setenv("PROCESSES", "2")
    options = Options()
    assert (options.device_iterations, options.Distributed.processId, options.Distributed.numProcesses) == (3, 2, 4)
    assert options.deviceIterations(5).clone().device_iterations == 5
    options.Distributed.setEnvVarNames("PROCESSES", "NOT_SET")
    assert (options.Distributed.processId, options.Distributed.numProcesses) == (0, 2)
    assert options.Distributed.disable().numProcesses == 1


def test_the_profile_folder(monkeypatch):
    assert Options()._profile_dir is None
    assert Options().enableProfiling()._profile_dir == Path(".")
    options = Options().enableProfiling("mine")
    options._Popart.setEngineOptions({"opt.useAutoloader": "true"})
    assert options._profile_dir == Path("mine")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": "true", "autoReport.directory": "theirs"}')
    assert Options()._profile_dir == Options().enableProfiling("mine")._profile_dir == Path("theirs")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": false}')
    assert Options().enableProfiling()._profile_dir is None


@pytest.mark.parametrize(
    "name",
    ["POPTORCH_DEFAULT_OPTIONS", "POPLAR_ENGINE_OPTIONS", "OMPI_COMM_WORLD_SIZE", "POPTORCH_IPU_MODEL", "PVTI_OPTIONS"],
)
def test_a_malformed_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "yes")
    with pytest.raises((poptorch.Error, poptorch.ConfigFileError), match=name):
        Options()._native(False)
        poptorch.profiling.Channel("channel")


@pytest.fixture
def restore_log_level():
    yield
    poptorch.setLogLevel("WARN")


def test_the_log_level_governs_both_languages(restore_log_level, capfd):
    def logged(level):
        poptorch.setLogLevel(level)
        logger.info("from Python")
        poptorch._core.Program(poptorch._core.Builder().finish())
        text = capfd.readouterr().err
        return "[poptorch::python] [info] from Python" in text, "[poptorch::rust] [info] opened" in text

    assert logger is logging.getLogger("poptorch::python")
    for level in ["TRACE", "debug", "INFO", 0, 1, 2]:
        assert logged(level) == (True, True), level
    for level in ["WARN", "ERR", "OFF", 3, 4, 6]:
        assert logged(level) == (False, False), level
    with pytest.raises(ValueError, match="Unknown log level"):
        poptorch.setLogLevel("LOUD")
    with pytest.raises(ValueError, match="Invalid log level integer"):
        poptorch.setLogLevel(5)


SCRIPT = """
import logging, poptorch, torch

class Worker:
    def work(self, x):
        logging.getLogger("poptorch::python").info("from Python")
        poptorch._core.Program(poptorch._core.Builder().finish())
        return x

worker = Worker()
channel = poptorch.profiling.Channel("mine").instrument(worker, "work")
with channel.tracepoint("both"):
    assert [worker.work(1), worker.work(2)] == [1, 2]
poptorch.setLogLevel("WARN")
poptorch.inferenceModel(torch.nn.Identity())(torch.ones(1))
"""


def test_a_process_writes_its_log_and_its_timeline(tmp_path):
    variables = {
        "POPTORCH_LOG_LEVEL": "INFO",
        "POPTORCH_LOG_DEST": str(tmp_path / "log"),
        "PVTI_OPTIONS": json.dumps({"enable": "true", "directory": str(tmp_path / "traces")}),
    }
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and "[poptorch::" not in done.stderr, done.stderr
    log = (tmp_path / "log").read_text()
    assert log.count("[poptorch::python] [info] from Python") == log.count("[poptorch::rust] [info] opened") == 2

    [trace] = (tmp_path / "traces").iterdir()
    first, second, both, *executor = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    assert [first["name"], second["name"], both["name"]] == ["mine.work", "mine.work", "mine.both"]
    assert both["ts"] <= first["ts"] <= second["ts"]
    assert [event["name"] for event in executor] == ["poptorch.compile", "poptorch.call"]


@pytest.mark.parametrize(("name", "value"), [("POPTORCH_LOG_LEVEL", "LOUD"), ("POPTORCH_LOG_DEST", "missing/log")])
def test_bad_logging_variables_are_named(monkeypatch, tmp_path, name, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(logger, "handlers", [])
    with pytest.raises((ValueError, poptorch.Error), match=name):
        poptorch._logging._start()


def test_a_channel_is_inert_unless_tracing_is_on(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    module = torch.nn.Identity()
    with poptorch.profiling.Channel("mine").instrument(module, "forward").tracepoint("span"):
        assert "forward" not in vars(module)
    assert not list(tmp_path.iterdir())


def test_allclose_goes_through_containers():
    x = torch.arange(3.0)
    assert allclose((x, [x.long(), {"a": x, "b": None}]), (x + 1e-9, [x.int(), {"b": None, "a": x}]))
    for ref, other in [
        (x, x + 1),
        (x, x[:2]),
        (x, None),
        (None, x),
        ((x,), (x, x)),
        ((x,), [x]),
        ([[x]], [[-x]]),
        ({"a": x}, {"b": x}),
        ({"a": x}, {"a": -x}),
    ]:
        assert not allclose(ref, other), (ref, other)


def test_enums_keep_poptorchs_values():
    for name, members in {
        "OutputMode": "Final EveryN All Sum Default",
        "ReductionType": "Sum Mean NoReduction",
        "MeanReductionStrategy": "Running Post PostAndLoss",
        "DataLoaderMode": "Sync Async AsyncRebatched",
        "SharingStrategy": "SharedMemory FileSystem Fork ForkServer",
        "ConnectionType": "Always OnDemand Never",
        "SyncPattern": "Full SinglePipeline ReplicaAndLadder",
        "AutoStage": "SameAsIpu AutoIncrement",
        "Liveness": "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase",
        "MultiConvPlanType": "Parallel Serial",
        "CommGroupType": "All Consecutive Orthogonal NoGrouping",
        "HalfFloatCastingBehavior": "FloatDowncastToHalf HalfUpcastToFloat Default",
    }.items():
        assert [(member, member.name) for member in getattr(poptorch, name)] == list(enumerate(members.split()))
    assert list(poptorch.VariableRetrievalMode) == [0, 2]
    assert all(getattr(poptorch, name) is getattr(poptorch.enums, name) for name in poptorch.enums.__all__)
