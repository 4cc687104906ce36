"""The three ways to make an executor."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import optim
from .._logging import logger
from ..enums import ConnectionType
from ..options import Options
from ..poptorch_core import Error
from . import saving
from .executor import PoplarExecutor

#: By the `id` of its module, which it keeps alive.
_TRAINERS: weakref.WeakValueDictionary[int, PoplarExecutor] = weakref.WeakValueDictionary()


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> PoplarExecutor:
    """Wraps a module, or any function of tensors, to be compiled when it is first called.

    It does not call `eval()`.
    """
    model, options = _unwrapped(model), _checked(options)
    if not callable(model):
        raise AssertionError(f"the model must be a module or a function, not {type(model)}")
    if options.Training.gradient_accumulation != 1:
        raise Error("inference has no gradients to accumulate; set gradientAccumulation to 1")
    return PoplarExecutor(model, options)


def trainingModel(
    model: nn.Module | PoplarExecutor, options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    """Wraps a module whose `forward` computes a loss, so that each call also trains it.

    The default optimizer is SGD with a learning rate of 0.01. It does not call `train()`.
    """
    module, options = _unwrapped(model), _checked(options)
    if not isinstance(module, nn.Module):
        raise AssertionError(f"the model must be a torch.nn.Module, not {type(module)}")
    earlier = _TRAINERS.get(id(module))
    if earlier is not None and earlier._claims_module:
        raise RuntimeError("the model has already been wrapped for training; call `destroy()` on that executor first")
    if optimizer is None:
        optimizer = optim.SGD(module.parameters(), lr=0.01)
    trainer = _TRAINERS[id(module)] = PoplarExecutor(module, options, optimizer)
    return trainer


def load(filename: saving.Filename, edit_opts_fn: Callable[[Options], object] | None = None) -> PoplarExecutor:
    """The compiled executor that `save` wrote, with a module of its own. `edit_opts_fn` may change its options.

    The file is unpickled, so it must be trusted.
    """
    path = saving.path_of(filename)
    saved = saving.read(path)
    if saved.model is None:
        raise AssertionError(f"{path} was made with export_model=False; wrap the model, and call `loadExecutable`")
    options = saved.options.clone()
    if options.connection_type == ConnectionType.Never:
        options._set(connection_type=None, ipu_version=None)
    # The file has the place of the process that saved it.
    options.Distributed._ask_launcher()
    if edit_opts_fn is not None:
        edit_opts_fn(options)
    executor = (
        trainingModel(saved.model, options, saved.optimizer)
        if saved.is_training
        else inferenceModel(saved.model, options)
    )
    try:
        executor._restore(saved, path)
    except Error as problem:
        if problem.type != "executable_mismatch":
            raise
        # The options were edited, or another release captures the model differently. The file has all that is needed.
        logger.info("the model is compiled again, as %s", problem)
        executor._restore(saved, None)
    return executor


def _unwrapped(model: Any) -> Any:
    return model.model if isinstance(model, PoplarExecutor) else model


def _checked(options: Options | None) -> Options:
    if options is not None and not isinstance(options, Options):
        raise AssertionError(f"options must be a poptorch.Options, not {type(options)}")
    return Options() if options is None else options
