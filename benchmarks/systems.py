"""A workload's step in each system, set up at that system's best."""

import ctypes
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from models import WithLoss
from torch import nn
from workloads import Workload

import poptorch

Step = Callable[[], Any]
"""Returns the loss, or the model's output."""


def step_of(system: str, work: Workload, onnx_file: Path) -> Step:
    match system:
        case "poptorch":
            return wrapped(work, poptorch.Options())
        case "poptorch-bf16":
            options = poptorch.Options()
            options._Popart.set("product_precision", "bf16")
            return wrapped(work, options)
        case "eager":
            return in_torch(work, lambda model: model)
        case "eager-bf16":
            return in_torch(work, torch.autocast("cpu", torch.bfloat16))
        case "compile":
            from torch._inductor import config

            config.freezing = work.optimizer is None
            return in_torch(work, torch.compile)
        case "backend":
            return in_torch(work, torch.compile(backend="poptorch"), channels_last=False)
        case "jax":
            import jax_perceptron

            return jax_perceptron.step_of(work)
    arrays = itertools.cycle([batch.numpy() for batch in work.build()[1]])
    run = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}[system](onnx_file)
    return lambda: run(next(arrays))


def wrapped(work: Workload, options: poptorch.Options) -> Step:
    model, batches, labels = work.build()
    xs = itertools.cycle(batches)
    if labels is None:
        runner = poptorch.inferenceModel(model, options)
        return lambda: runner(next(xs))
    trainer = poptorch.trainingModel(WithLoss(model), options, work.torch_optimizer(model))
    return lambda: trainer(next(xs), labels)


def in_torch(work: Workload, prepare: Callable[[Any], Any], channels_last: bool = True) -> Step:
    model, batches, labels = work.build()
    if channels_last and batches[0].dim() == 4:
        batches = [batch.contiguous(memory_format=torch.channels_last) for batch in batches]
        for weight in (each for each in model.parameters() if each.dim() == 4):
            weight.data = weight.data.to(memory_format=torch.channels_last)
    xs, forward = itertools.cycle(batches), prepare(model if labels is None else WithLoss(model))
    if labels is None:
        torch.set_grad_enabled(False)
        return lambda: forward(next(xs)).float()
    optimizer = work.torch_optimizer(model)

    def step() -> Any:
        loss = forward(next(xs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def in_onnxruntime(file: Path) -> Callable[[Any], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def in_openvino(file: Path) -> Callable[[Any], Any]:
    # Should its telemetry be installed, it is not to be found.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    # It would otherwise compute in bf16 where it can.
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.compile_model(file, "CPU", hints | {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    request = model.create_infer_request()
    return lambda x: request.infer([x])[0]


def is_perceptron(model: nn.Module) -> bool:
    return all(isinstance(layer, nn.Sequential | nn.Linear | nn.ReLU) for layer in model.modules())


def keep_freed_memory() -> None:
    """Stops glibc returning large blocks to the kernel, as a tuned deployment's allocator would."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
