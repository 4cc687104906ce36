"""Runs that are killed, stopped or short of room, files that are damaged, and models past the limits."""

import functools
import os
import random
import signal
import subprocess
import time

import damaged_files
import numpy as np
import onnx
import pytest
import samples
from onnx import TensorProto, helper

TRAIN = (
    "train model.onnx --input x.npy --labels y.npy --batch-size 4 --accumulate 2 --validate 0.1 --save out.onnx "
    "--log log.jsonl --warmup 20 --schedule step --step-size 50 --gamma 0.95 "
    "--option automaticLossScalingSettings.enabled=true"
)
FOR_EVER = "--steps 1000000000"


@pytest.fixture
def start(tmp_path):
    """Starts training in a folder of the test's, under a shell's `limits`."""

    def in_folder(name, flags, limits=""):
        if not (folder := tmp_path / name).exists():
            folder.mkdir()
            (folder / "model.onnx").write_bytes(samples.network())
            np.save(folder / "x.npy", samples.X.reshape(-1, 1, 4, 4))
            np.save(folder / "y.npy", samples.LABELS)
        command = ["sh", "-c", f'{limits}\nexec "$@"', "sh", os.path.abspath(os.environ["POPTORCH_BIN"])]
        words = [*command, *TRAIN.split(), *flags.split()]
        # The tests may themselves run under `nohup`.
        heed = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        return subprocess.Popen(words, cwd=folder, text=True, preexec_fn=heed, **streams)

    return in_folder


def finish(run, status=0):
    messages = run.communicate(timeout=120)[1]
    assert run.returncode == status, messages
    return messages


def logged_steps(folder):
    def lines(path):
        try:
            return path.read_bytes().count(b"\n")
        except FileNotFoundError:
            return 0

    return max(map(lines, folder.glob("log.jsonl*")), default=0)


def wait_for_step(run, folder, step):
    while logged_steps(folder) < step:
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.002)


def assert_ends_as_if_never_stopped(start, tmp_path, flags):
    steps = f"--steps {logged_steps(tmp_path / 'stopped') + 7}"
    finish(start("stopped", f"{flags} {steps}"))
    finish(start("plain", steps))
    for name in ["out.onnx", "log.jsonl"]:
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes(), name


def test_a_run_that_is_killed_at_fifty_random_moments_ends_with_the_same_bits(start, tmp_path):
    dice, flags = random.Random(0), "--checkpoint c --checkpoint-every 2 --resume"
    for kill in range(50):
        run = start("stopped", f"{flags} {FOR_EVER}")
        # Every other kill finds it still starting or resuming.
        if kill % 2:
            wait_for_step(run, tmp_path / "stopped", logged_steps(tmp_path / "stopped") + 4)
        time.sleep(dice.uniform(0, 0.005 if kill % 2 else 0.06))
        run.kill()
        finish(run, -signal.SIGKILL)
    assert logged_steps(tmp_path / "stopped") >= 100
    assert_ends_as_if_never_stopped(start, tmp_path, flags)


@pytest.mark.parametrize(
    ("sent", "flags", "file"),
    [
        (signal.SIGINT, "--checkpoint c --checkpoint-every 1000000000", "c"),
        (signal.SIGTERM, "", "out.onnx.checkpoint"),
        (signal.SIGHUP, "--checkpoint c", "c"),
    ],
)
def test_a_signal_saves_the_last_step_and_stops(start, tmp_path, sent, flags, file):
    run = start("stopped", f"{flags} {FOR_EVER}")
    wait_for_step(run, tmp_path / "stopped", 5)
    # `timeout` sends it twice.
    run.send_signal(sent)
    run.send_signal(sent)
    messages = finish(run, 128 + sent)
    assert f"stopped after step {logged_steps(tmp_path / 'stopped')} of" in messages and f"`{file}`" in messages
    assert not (tmp_path / "stopped/out.onnx").exists() and (tmp_path / "stopped" / file).exists()
    assert_ends_as_if_never_stopped(start, tmp_path, f"--checkpoint {file} --resume")
    assert not (tmp_path / "plain/out.onnx.checkpoint").exists()


def test_a_hang_up_that_is_ignored_stays_so(start, tmp_path):
    run = start("stopped", FOR_EVER, "trap '' HUP")
    wait_for_step(run, tmp_path / "stopped", 5)
    run.send_signal(signal.SIGHUP)
    wait_for_step(run, tmp_path / "stopped", logged_steps(tmp_path / "stopped") + 50)
    run.terminate()
    finish(run, 128 + signal.SIGTERM)


def test_a_run_that_starts_afresh_destroys_nothing(start, tmp_path):
    finish(start("run", "--checkpoint c --steps 9"))
    before = (tmp_path / "run/c").read_bytes()
    assert "kept as `c.previous`" in finish(start("run", "--checkpoint c --steps 7"))
    assert (tmp_path / "run/c.previous").read_bytes() == before != (tmp_path / "run/c").read_bytes()
    (tmp_path / "run/notes").write_text("mine")
    assert "it is not a checkpoint" in finish(start("run", "--checkpoint notes"), 1)
    assert (tmp_path / "run/notes").read_text() == "mine"


def test_other_first_weights_are_refused_unless_they_are_the_checkpoints_own(start, tmp_path):
    finish(start("run", "--checkpoint c --steps 3 --save-weights three.safetensors"))
    finish(start("run", "--checkpoint c --resume --steps 6"))
    resume = "--checkpoint c --resume --steps 9"
    assert "the first weights" in finish(start("run", f"{resume} --weights three.safetensors"), 1)
    os.replace(tmp_path / "run/out.onnx", tmp_path / "run/model.onnx")
    finish(start("run", resume))


def test_a_checkpoint_that_finds_no_room_leaves_the_last_one_whole(start, tmp_path):
    finish(start("stopped", "--checkpoint c --steps 3"))
    before, names = (tmp_path / "stopped/c").read_bytes(), set(os.listdir(tmp_path / "stopped"))
    messages = finish(start("stopped", "--checkpoint c --resume --steps 6", "trap '' XFSZ; ulimit -f 2"), 1)
    assert "cannot write `c`" in messages and "free some space" in messages
    assert (tmp_path / "stopped/c").read_bytes() == before
    assert set(os.listdir(tmp_path / "stopped")) == names | {"log.jsonl.partial"}
    assert_ends_as_if_never_stopped(start, tmp_path, "--checkpoint c --resume")


def test_damaged_files_give_a_result_or_a_message(tmp_path):
    endings, failures = damaged_files.campaign(160, 0, [], tmp_path)
    assert not failures
    assert {kind for kind, status in endings if status == 1} >= {"model", "array", "checkpoint", "weights"}


def model_of(nodes, shape=(2,), initializers=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def parsed(inputs, node, outputs="y"):
    constants = "int64[1] many = {134217728}, int64[2] both = {0, 134217728}, float[1,1,1] w = {1}, "
    constants += "float[1,1,1,1] k = {1}"
    text = f'<ir_version: 11, opset_import: ["": 23]> g ({inputs}) => (y) <{constants}> {{ {outputs} = {node} }}'
    return onnx.parser.parse_model(text).SerializeToString()


def field(tag, contents):
    length, rest = bytearray(), len(contents)
    while rest >= 0x80:
        length.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([tag << 3 | 2, *length, rest]) + contents


def nested(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return field(7, graph)


RELU = [helper.make_node("Relu", ["x"], ["y"])]
PAST_THE_LIMITS = {
    "a cycle": (
        lambda: model_of([helper.make_node("Add", ["x", "y"], ["a"]), helper.make_node("Relu", ["a"], ["y"])]),
        "cycle",
    ),
    "rank": (lambda: model_of(RELU, [1] * 65), "65 axes, and the limit is 64"),
    "overflow": (lambda: model_of(RELU, [1 << 40] * 2), "does not fit in memory"),
    "size": (
        lambda: model_of(
            [helper.make_node("ConstantOfShape", ["n"], ["y"])],
            initializers=[onnx.numpy_helper.from_array(np.array([1 << 20, 1 << 20]), "n")],
        ),
        "memory",
    ),
    "a mask": (lambda: parsed("float[1,1,1073741824,1] x", "Attention <is_causal = 1> (x, k, k)"), "limit is"),
    "a resize": (lambda: parsed("float[2] x", 'Resize <mode = "linear"> (x, "", "", many)'), "a table of shape"),
    "padding": (lambda: parsed("float[2] x", 'Pad <mode = "edge"> (x, both)'), "a table of shape"),
    "indices": (lambda: parsed("float[1,1,1073741824] x", "MaxPool <kernel_shape = [2]> (x)", "z, y"), "a table of"),
    "time steps": (lambda: parsed("float[1073741824,1,1] x", "RNN <hidden_size = 1> (x, w, w)"), "time steps"),
    "parts": (lambda: parsed("float[1073741824] x", "SplitToSequence(x)  y = SequenceLength(s)", "s"), "parts"),
    "nodes": (lambda: model_of(RELU) + field(7, field(1, b"") * 1_000_000), "over 1000000 nodes"),
    "structure": (lambda: model_of(RELU) + field(7, field(1, field(5, b"") * 30_000_000)), "bytes of structure"),
    "nesting": (lambda: model_of(RELU) + nested(2000), "levels of nested messages"),
}


def test_a_batch_of_a_billion_rows_is_refused(tmp_path):
    (tmp_path / "model.onnx").write_bytes(parsed("float[1073741824] x", "Mul(x, w)"))
    status, messages = damaged_files.run("bench model.onnx --optimizer sgd", tmp_path)
    assert status == 1 and "rows of data, and the limit" in messages, messages


@pytest.mark.parametrize("case", PAST_THE_LIMITS)
def test_a_model_past_a_limit_is_refused(tmp_path, case):
    make, expected = PAST_THE_LIMITS[case]
    (tmp_path / "model.onnx").write_bytes(make())
    status, messages = damaged_files.run(f"{'bench' if 'memory' in expected else 'profile'} model.onnx", tmp_path)
    assert status == 1 and expected in messages, messages
