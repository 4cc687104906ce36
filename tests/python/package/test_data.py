"""`DataLoader` and `AsynchronousDataAccessor`. Processes are forked, which is fast, but for one test."""

import collections
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler, TensorDataset, get_worker_info

import poptorch
from poptorch import DataLoaderMode as Mode

FORK = {"sharing_strategy": poptorch.SharingStrategy.Fork}
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def leaves_no_process():
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()
    assert not set(multiprocessing.active_children()) - before


def options(iterations=1, process=None, seed=None):
    made = poptorch.Options().deviceIterations(iterations)
    if process is not None:
        made.Distributed.configureProcessId(*process)
    return made if seed is None else made.randomSeed(seed)


def loader(dataset, settings=None, **arguments):
    return poptorch.DataLoader(settings or options(), dataset, async_options=FORK, **arguments)


def accessor(dataset, **arguments):
    return poptorch.AsynchronousDataAccessor(dataset, **FORK, **arguments)


def lists(batches):
    return [batch.tolist() for batch in batches]


def chunks(values, size):
    return [list(values[start : start + size]) for start in range(0, len(values), size)]


def wait_until_gone(pids):
    """A zombie counts as gone: an orphan is not ours to collect."""

    def runs(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while any(map(runs, pids)):
        assert time.monotonic() < deadline, "a process was left behind"
        time.sleep(0.01)


class Stream(IterableDataset):
    """Each worker yields its own share."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, self.length, worker.num_workers) if worker else range(self.length))


class Calls:
    """A map-style dataset that never raises `IndexError`."""

    def __init__(self, length, get):
        self.length, self.get = length, get

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get(index)


def test_a_batch_has_a_micro_batch_for_every_iteration_accumulation_and_group_of_replicas():
    settings = options(2).replicationFactor(4).inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    settings.Training.gradientAccumulation(3)
    data = loader(range(130), settings, batch_size=5)
    assert isinstance(data, torch.utils.data.DataLoader)
    assert (data.combinedBatchSize, len(data), data.options) == (60, 2, settings)
    assert lists(data) == chunks(range(120), 60)
    with pytest.raises(AttributeError, match="Can't modify frozen Options"):
        settings.deviceIterations(3)


@pytest.mark.parametrize("mode", list(Mode))
@pytest.mark.parametrize(("workers", "drop_last"), [(0, True), (0, False), (2, True)])
def test_every_mode_gives_the_batches_of_torchs_loader_in_every_epoch(mode, workers, drop_last, caplog):
    dataset = TensorDataset(torch.randn(15, 3), torch.arange(15))
    arguments = {"num_workers": workers, "drop_last": drop_last}
    data = loader(dataset, options(2), batch_size=2, mode=mode, rebatched_worker_size=3, **arguments)
    expected = list(torch.utils.data.DataLoader(dataset, 4, drop_last=drop_last))
    assert len(data) == len(expected)
    assert data.persistent_workers == (workers > 0)
    for _ in range(2):
        torch.testing.assert_close(list(data), expected, rtol=0, atol=0)
    assert ("not divisible" in caplog.text) == (not drop_last)
    data.terminate()


@pytest.mark.parametrize("mode", list(Mode))
def test_no_batch_size_means_no_batching(mode):
    data = loader(torch.arange(6).view(3, 2), options(4), batch_size=None, mode=mode)
    assert data.combinedBatchSize is None
    assert lists(data) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("mode", "drop_last", "sizes"),
    [(Mode.Async, True, [4, 4]), (Mode.AsyncRebatched, True, [4, 4, 4]), (Mode.Async, False, [4, 4, 4, 2])],
)
def test_rebatching_drops_one_remainder_rather_than_one_for_each_worker(mode, drop_last, sizes):
    batches = lists(loader(Stream(14), batch_size=4, num_workers=2, mode=mode, drop_last=drop_last))
    assert [len(batch) for batch in batches] == sizes
    assert len({sample for batch in batches for sample in batch}) == sum(sizes)


@pytest.mark.parametrize("mode", [Mode.Sync, Mode.AsyncRebatched])
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_batch_samplers_batches_are_concatenated(mode, drop_last):
    sampler = BatchSampler(SequentialSampler(range(14)), 2, drop_last=False)
    data = loader(range(14), options(3), batch_sampler=sampler, drop_last=drop_last, mode=mode)
    expected = chunks(range(12 if drop_last else 14), 6)
    assert (lists(data), len(data), data.combinedBatchSize) == (expected, len(expected), 6)


def test_processes_take_contiguous_shares():
    def shares(**arguments):
        return [lists(loader(range(14), options(process=(n, 3)), batch_size=2, **arguments)) for n in range(3)]

    assert shares() == [chunks(range(start, start + 4), 2) for start in (0, 4, 8)]
    assert shares(drop_last=False) == [chunks(range(*ends), 2) for ends in ((0, 5), (5, 10), (10, 14))]
    assert shares(auto_distributed_partitioning=False) == [chunks(range(14), 2)] * 3


def test_processes_shuffle_alike_and_anew_in_each_epoch_however_they_load():
    ways = [{}, {"num_workers": 1}, {"mode": Mode.Async}]
    loaders = [
        loader(range(30), options(process=(n, 3), seed=5), batch_size=2, shuffle=True, **way)
        for n, way in enumerate(ways)
    ]
    first = torch.cat([batch for data in loaders for batch in data]).tolist()
    for data in loaders:
        next(iter(data))
    third = torch.cat([batch for data in loaders for batch in data]).tolist()
    assert sorted(first) == sorted(third) == list(range(30))
    assert first != third and sorted(first[:10]) != sorted(third[:10])


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"batch_sampler": [[0]], "batch_size": 2}, poptorch.Error, "mutually exclusive"),
        ({"batch_sampler": [[0]], "shuffle": True}, poptorch.Error, "mutually exclusive"),
        ({"batch_sampler": [[0]], "process": (0, 2)}, poptorch.Error, "mutually exclusive"),
        ({"sampler": [0], "process": (0, 2)}, poptorch.Error, "mutually exclusive"),
        ({"shuffle": True, "process": (0, 2)}, AssertionError, "randomSeed"),
        ({"dataset": Stream(4), "process": (0, 2)}, AssertionError, "IterableDataset"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"mode": Mode.AsyncRebatched, "rebatched_worker_size": 2}, AssertionError, "combined batch size"),
        ({"mode": Mode.Async, "batch_size": 5}, poptorch.Error, "worker thread failed to start.*less than one batch"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, message):
    arguments = {"dataset": range(4), **arguments}
    with pytest.raises(kind, match=message):
        loader(settings=options(process=arguments.pop("process", None)), **arguments)


def test_shuffling_in_the_child_follows_the_seed_and_differs_between_epochs():
    def epochs(seed):
        torch.manual_seed(seed)
        data = loader(range(20), batch_size=20, shuffle=True, mode=Mode.Async)
        return lists(data), lists(data)

    first, second = epochs(1)
    assert first != second
    assert (first, second) == epochs(1) != epochs(2)


def test_items_keep_their_structure_and_may_change_shape():
    def get(index):
        pair = Pair(torch.full((3, 1000 * index), index).T, torch.tensor(index % 2 == 0))
        return {"pair": pair, "rest": [torch.full((3,), index, dtype=torch.bfloat16), index]}

    items = list(accessor(Calls(9, get), buffer_size=1))
    torch.testing.assert_close(items, [get(index) for index in range(9)], rtol=0, atol=0)
    assert type(items[0]["pair"]) is Pair


def test_a_loop_is_lent_the_ring_and_a_view_that_is_kept_stays_valid():
    addresses = set()
    for index, item in enumerate(accessor(torch.arange(80).view(40, 2), buffer_size=2)):
        assert item.tolist() == [2 * index, 2 * index + 1]
        assert not item.untyped_storage().resizable(), "it was copied"
        addresses.add(item.data_ptr())
    assert len(addresses) <= 4

    data = accessor(torch.arange(80).view(40, 2), buffer_size=1)
    kept = next(iter(data))[1:]
    assert len(list(data)) == 40
    data.terminate()
    assert kept.tolist() == [1]


@pytest.mark.parametrize("load_indefinitely", [True, False])
@pytest.mark.parametrize("early_preload", [True, False])
@pytest.mark.parametrize("length", [2, 20])
def test_each_iter_starts_an_epoch(load_indefinitely, early_preload, length):
    data = accessor(torch.arange(length), load_indefinitely=load_indefinitely, early_preload=early_preload)
    assert len(data) == length
    iter(data)
    abandoned = iter(data)
    assert next(abandoned) == 0
    assert lists(data) == lists(data) == list(range(length))
    with pytest.raises(poptorch.Error, match="another epoch"):
        next(abandoned)
    data.terminate()
    data.terminate()
    with pytest.raises(poptorch.Error, match="terminated"):
        iter(data)


class Box:
    def __init__(self, content):
        self.content = content


class BoxParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, original_structure, tensor_iterator):
        return Box(next(tensor_iterator))


def test_rebatching_joins_and_cuts_tensors_strings_and_registered_types():
    def batch(*rows):
        return {"names": [str(row) for row in rows], "pair": Pair(torch.tensor(rows), Box(-torch.tensor(rows)))}

    poptorch.registerCustomArgParser(Box, BoxParser())
    try:
        items = list(accessor([batch(0), dict(reversed(batch(1, 2, 3, 4, 5, 6).items())), batch(7)], rebatched_size=3))
    finally:
        poptorch.registerCustomArgParser(Box, None)
    for item, rows in zip(items, chunks(range(8), 3), strict=True):
        assert item["names"] == [str(row) for row in rows]
        assert item["pair"].left.tolist() == (-item["pair"].right.content).tolist() == rows


@pytest.mark.parametrize(
    ("dataset", "arguments", "cause"),
    [
        ([], {}, "empty"),
        (7, {}, "not iterable"),
        (Calls(3, lambda index: 1 / index), {}, "ZeroDivisionError"),
        (Calls(3, lambda _: os._exit(3)), {}, "status 3"),
        ([lambda: 0], {}, "pickle"),
        ([(torch.ones(2), torch.ones(3))], {"rebatched_size": 2}, "agree in dimension 0"),
        ([(torch.ones(2), 5)], {"rebatched_size": 2}, "int has no rows"),
    ],
)
def test_a_broken_dataset_fails_to_start(dataset, arguments, cause):
    with pytest.raises(poptorch.Error, match=f"(?s)worker thread failed to start.*{cause}"):
        accessor(dataset, **arguments)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_arrives_after_the_items_before_it(workers):
    batches = iter(loader(Calls(5, lambda index: 6 // (3 - index)), num_workers=workers, mode=Mode.Async))
    assert [int(next(batches)) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(poptorch.Error, match="ZeroDivisionError"):
        next(batches)


def pids_then_stuck(index):
    if index > 0:
        time.sleep(600)
    return torch.tensor([os.getppid(), os.getpid()])


@pytest.mark.parametrize("ending", ["killed", "terminated"])
def test_a_stuck_child_and_its_worker_are_not_left_behind(ending):
    data = loader(Calls(9, pids_then_stuck), num_workers=1, mode=Mode.Async)
    batches = iter(data)
    child, worker = next(batches)[0].tolist()
    if ending == "killed":
        os.kill(child, signal.SIGKILL)
        with pytest.raises(poptorch.Error, match="signal 9"):
            next(batches)
    else:
        data.terminate()
    wait_until_gone([child, worker])


@pytest.mark.parametrize("ending", ["killed", "exits"])
def test_the_child_ends_with_its_parent(ending):
    near, far = multiprocessing.Pipe()

    def parent():
        global kept_until_exit
        kept_until_exit = loader(Calls(99, lambda _: torch.tensor([os.getppid(), os.getpid()])), num_workers=1, mode=1)
        far.send(next(iter(kept_until_exit))[0].tolist())
        if ending == "killed":
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    far.close()
    wait_until_gone([*near.recv(), process.pid])
    process.join()


SCRIPT = """
import multiprocessing, torch, poptorch

class Counted(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.reads = torch.arange(8), multiprocessing.get_context("forkserver").Value("i")
    def __len__(self):
        return 8
    def __getitem__(self, index):
        self.reads.value += 1
        return self.rows[index]

if __name__ == "__main__":
    try:
        poptorch.AsynchronousDataAccessor([lambda: 0])
    except poptorch.Error as error:
        print("cannot be pickled" in str(error))
    dataset, mode = Counted(), poptorch.DataLoaderMode.AsyncRebatched
    data = poptorch.DataLoader(poptorch.Options(), dataset, 4, num_workers=1, mode=mode, rebatched_worker_size=3)
    print([batch.tolist() for batch in data], dataset.reads.value >= 8)
    print(list(poptorch.AsynchronousDataAccessor([1, 2], sharing_strategy=poptorch.SharingStrategy.FileSystem)))
"""


def test_a_script_that_pickles_its_datasets_exits_without_terminate(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(poptorch.__file__).parent.parent)}
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["True", "[[0, 1, 2, 3], [4, 5, 6, 7]] True", "[1, 2]"]
