"""Strategies and levers on the simulator, against eager PyTorch, and what they do to the profile."""

import copy
import re

import pytest
import torch
from torch import nn

import poptorch
from poptorch import Liveness, OverlapMode, ParallelPhasedExecution, SerialPhasedExecution, TensorLocationSettings

MICRO_BATCHES, ROWS, WIDTH = 4, 2, 8


class Net(nn.Module):
    def __init__(self, ipus=(), marks=()):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()) for _ in range(4)]
        self.layers, self.ipus, self.marks = nn.ModuleList(layers), ipus, marks

    def forward(self, x, target):
        if "overlap" in self.marks:
            x = poptorch.set_overlap_for_input(x, OverlapMode.OverlapAccumulationLoop)
        for number, layer in enumerate(self.layers):
            if self.ipus:
                poptorch.Block.start(str(number), self.ipus[number])
            x = x + layer(x)
            if "checkpoint" in self.marks and number < 3:
                x = poptorch.recomputationCheckpoint(x)
        loss = nn.functional.mse_loss(x, target)
        if "overlap" in self.marks:
            x = poptorch.set_overlap_for_output(x, OverlapMode.OverlapAccumulationLoop)
        return x, loss


def options_for(change, device="sim"):
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(MICRO_BATCHES)
    options._Popart.set("device", device).set("tiles_per_ipu", 36)
    change(options)
    return options


def strategy(chosen):
    return lambda options: options.setExecutionStrategy(chosen)


def overlapping(options):
    options.setExecutionStrategy(poptorch.ShardedExecution()).TensorLocations.numIOTiles(32)


def sharded_state(options):
    location = TensorLocationSettings().useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(0)
    options.replicationFactor(2).TensorLocations.setOptimizerLocation(location.useOnChipStorage(False))


def serial(liveness):
    return strategy(SerialPhasedExecution(*"0123").setTensorsLiveness(liveness))


CASES = {
    "pipelined": (Net([0, 0, 1, 1], ["checkpoint"]), lambda options: None, "6 pipeline steps"),
    "sharded": (Net([0, 1, 1, 0]), strategy(poptorch.ShardedExecution()), "between IPUs"),
    "split by itself": (Net(), lambda options: options._Popart.set("num_ipus", 2), "6 pipeline steps"),
    "serial phases": (Net([0] * 4), serial(Liveness.OffChipAfterEachPhase), "off chip"),
    "parallel phases": (Net([0, 1, 0, 1]), strategy(ParallelPhasedExecution(*"0123")), "off chip"),
    "overlapped": (Net(marks=["overlap"]), overlapping, "host transfer"),
    "sharded state": (Net(), sharded_state, "between replicas"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_simulator_follows_pytorch(case, tmp_path):
    model, change, words = copy.deepcopy(CASES[case][0]), *CASES[case][1:]
    plain, options = Net(), options_for(change).enableProfiling(str(tmp_path))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (model, plain)]
    trainer = poptorch.trainingModel(model, options, optimizers[0])
    for _ in range(20):
        batch = torch.randn(2, MICRO_BATCHES * ROWS * options.replication_factor, WIDTH)
        expected, loss = plain(*batch)
        optimizers[1].zero_grad()
        loss.backward()
        optimizers[1].step()
        torch.testing.assert_close(trainer(*batch)[0], expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)
    assert words in next(tmp_path.rglob("profile.txt")).read_text()


def cycles_and_report(model, change, folder, rows=ROWS):
    options = options_for(change, "ipu-model").logCycleCount(True).enableProfiling(str(folder))
    trainer = poptorch.trainingModel(model, options)
    trainer(*torch.randn(2, MICRO_BATCHES * rows, WIDTH))
    return trainer.cycleCount(), next(folder.rglob("profile.txt")).read_text()


def test_overlap_marks_hide_transfers(tmp_path):
    plain, marked = (cycles_and_report(Net(marks=marks), overlapping, tmp_path)[0] for marks in ([], ["overlap"]))
    assert marked < plain


def test_checkpoint_marks_cut_the_forward_pass(tmp_path):
    def temporaries(marks):
        recompute = lambda options: options._Popart.set("autoRecomputation", "Pipeline")  # noqa: E731
        report = cycles_and_report(Net(marks=marks), recompute, tmp_path, rows=256)[1]
        return float(re.search(r"temporaries +([\d.]+) KiB", report)[1])

    assert temporaries(["checkpoint"]) < 0.8 * temporaries([])


def test_a_call_through_an_inference_pipeline_counts_its_steps_once():
    def cycles(iterations):
        options = poptorch.Options().useIpuModel(True).deviceIterations(iterations).logCycleCount(True)
        model = poptorch.inferenceModel(Net([0, 0, 1, 1]), options)
        model(*torch.randn(2, iterations, WIDTH))
        return model.cycleCount()

    assert cycles(4) < cycles(8) < 2 * cycles(4)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 32)
        layer = nn.TransformerEncoderLayer(32, 2, 128, dropout=0, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(6))

    def forward(self, words):
        x = self.embed(words)
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(x.flatten(0, 1), words.flatten())


def test_recomputation_halves_the_memory_of_a_transformer_with_an_embedding():
    def peak(mode):
        net, options = Decoder(), poptorch.Options()
        options._Popart.set("autoRecomputation", mode).set("threads", 1)
        model = poptorch.trainingModel(net, options, torch.optim.SGD(net.parameters(), 0.1))
        return poptorch.fit(model, torch.zeros(64, 32, dtype=torch.int64), max_memory=2**40).peak_bytes

    assert peak("RecomputeAll") < peak("None") / 2
