"""Two and four ranks under `torchrun`, on loopback, against one process."""

import os
import socket
import subprocess
import sys

import one_rank
import pytest
import torch
from one_rank import BATCH, STEPS, Classifier, dataset, sgd
from torch.testing import assert_close

import poptorch


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    """What each rank found. One launch serves all tests, since most of it goes on importing PyTorch."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={request.param}"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", one_rank.__file__, folder]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def combined_batches(ranks, rows):
    """Each step's rows of all ranks, whose loaders take contiguous shares."""
    x, labels = dataset(ranks * STEPS * rows)
    order = torch.arange(len(x)).view(ranks, STEPS, rows).transpose(0, 1).flatten(1)
    return [(x[step], labels[step]) for step in order]


def test_ranks_follow_pytorch_on_the_combined_batch(ranks):
    model, expected = Classifier(), []
    optimizer = sgd(model)
    for batch in combined_batches(len(ranks), BATCH):
        optimizer.zero_grad()
        expected.append(model(*batch))
        expected[-1].backward()
        optimizer.step()
    assert_close(torch.cat([found["plain"][0] for found in ranks], 1).mean(1), torch.stack(expected))
    assert_close(ranks[0]["plain"][1], dict(model.state_dict()))
    for found in ranks:
        assert_close(found["plain"][1], ranks[0]["plain"][1], rtol=0, atol=0)


def test_ranks_draw_the_masks_of_one_process_with_all_their_replicas(ranks):
    model = Classifier(dropout=0.3)
    options = poptorch.Options().replicationFactor(2 * len(ranks)).randomSeed(5)
    trainer = poptorch.trainingModel(model, options, sgd(model))
    expected = torch.stack([trainer(*batch) for batch in combined_batches(len(ranks), 2 * BATCH)])
    assert_close(torch.cat([found["dropout"][0] for found in ranks], 1), expected)
    assert_close(ranks[-1]["dropout"][1], dict(model.state_dict()))


def test_groups_of_replicas_span_ranks(ranks):
    slices = {2: [-1, -2], 4: [-2, -3]}[len(ranks)]
    assert [found["grouped"] for found in ranks] == [(slices, slices[rank % 2]) for rank in range(len(ranks))]


def test_ranks_stay_together_after_new_shapes_and_after_loading(ranks):
    for found in ranks[1:]:
        assert_close(found["later"], ranks[0]["later"], rtol=0, atol=0)


def test_ranks_that_differ_are_all_refused(ranks):
    for found in ranks:
        for message, words in zip(found["refusals"], ["`layers.0.weight`", "learningRate", "randomSeed"], strict=True):
            assert f"rank {len(ranks) - 1} does not match rank 0" in message and words in message


def test_the_others_hear_of_a_rank_that_fails_or_dies(ranks):
    for found in ranks[:-1]:
        assert f"rank {len(ranks) - 1} failed" in found["fault"] and ranks[-1]["fault"][-20:] in found["fault"]
        assert "another rank has stopped" in found["death"]


def test_processes_that_nothing_connects_do_not_train(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    model = Classifier()
    with pytest.raises(poptorch.Error, match="training across 2 processes needs a connection"):
        poptorch.trainingModel(model, poptorch.Options(), sgd(model))(*dataset(BATCH))
