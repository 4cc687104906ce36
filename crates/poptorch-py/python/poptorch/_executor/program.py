"""A model that is compiled for one set of arguments."""

import re
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import _core, _environment
from .._logging import logger
from .._memory import check_dense, check_unshared
from ..options import Options
from ..poptorch_core import Error
from .anchors import Anchors
from .arguments import Arguments
from .batching import Batching
from .capture import Recipe, capture


def _refuse_backward(*args: object, **kwargs: object) -> None:
    raise Error(
        "backward() cannot be called explicitly on an output of a compiled model: "
        "a call of a `trainingModel` makes the backward pass and the update itself"
    )


# Attributes, not a subclass, so that an output is a plain tensor. The second keeps both out of its pickles.
_OUTPUT_ATTRIBUTES = {"backward": _refuse_backward, "__getstate__": types.NoneType}


class Program:
    def __init__(
        self,
        recipe: Recipe,
        arguments: Arguments,
        options: _core.Options,
        optimizer: _core.Optimizer | None,
        executable: str | None = None,
        *,
        is_first: bool,
    ) -> None:
        self.arguments = arguments
        self._batching = Batching.of(recipe.options)
        self._warned: set[str] = set()
        with _progress(recipe.options):
            found = capture(recipe, arguments, is_first=is_first)
            self._anchors = Anchors(recipe, found.changed_state)
            self._has_anchors, anchors = bool(recipe.options._anchors), self._anchors.native
            self._changed_inputs = list(found.changed_inputs.values())
            self._build, self._result_count = found.results.build, found.result_count
            self.session = _core.Session(
                found.graph,
                options,
                optimizer,
                self._blanks(),
                list(found.changed_inputs),
                anchors,
                executable,
                recipe.group,
                _profile_folder(recipe),
            )
        #: The weights and buffers that a run changes.
        self.changed_state = found.changed_state
        #: Present if the caller's tensors can go to the session as they are.
        self.shortcut = None if self._changed_inputs else arguments.shortcut
        #: The anchors of its last run, or `None` before the first.
        self.anchored: dict[str, torch.Tensor] | None = None
        self._write_reports(recipe)

    def prepare(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The caller's tensors as the session takes them."""
        names = [name for name, _, _ in self.arguments.tensors]
        inputs = tuple(map(self._plain, names, tensors))
        if self._changed_inputs:
            changed = [names[at] for at in self._changed_inputs]
            check_unshared(dict(zip(names, tensors, strict=True)), changed, "pass a clone")
        return inputs

    def finish(self, outputs: list[torch.Tensor], tensors: Sequence[torch.Tensor]) -> Any:
        """What the model returns. The inputs that it changed are written back to the caller's `tensors`."""
        count = self._result_count
        self.anchored = {}
        if self._has_anchors or self._changed_inputs:
            for at, new in zip(self._changed_inputs, outputs[count:], strict=False):
                with torch.inference_mode(tensors[at].is_inference()):
                    tensors[at].detach().copy_(self._batching.as_input(new, tensors[at].shape))
            self.anchored = self._anchors.collect(outputs[count + len(self._changed_inputs) :], self.session)
        for output in outputs:
            output.__dict__ = _OUTPUT_ATTRIBUTES.copy()
        return self._build(outputs)

    def _plain(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        check_dense(f"the input {name}", tensor)
        if tensor.requires_grad:
            self._warn_once(
                f"the input {name} has requires_grad=True, but no gradient flows back to it; it is detached"
            )
        if tensor.requires_grad or type(tensor) is not torch.Tensor:
            tensor = tensor.detach().as_subclass(torch.Tensor)
        if not tensor.is_contiguous():
            self._warn_once(f"the input {name} is not contiguous, so it is copied in each call")
            tensor = tensor.contiguous()
        return tensor.resolve_neg() if tensor.is_neg() else tensor

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _blanks(self) -> list[torch.Tensor]:
        """Inputs of the right types, whose elements are never read."""
        return [torch.empty(shape, dtype=dtype, device="cpu") for _, dtype, shape in self.arguments.tensors]

    def _write_reports(self, recipe: Recipe) -> None:
        if path := _environment.export_file():
            self.session.export(str(path))
        if folder := _profile_folder(recipe):
            schedule = self.session.schedule(self._blanks())
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "schedule.txt").write_text(schedule, encoding="utf-8")
            except OSError as problem:
                raise Error(f"cannot write the profile: {problem}; give `enableProfiling` another folder") from None


def _profile_folder(recipe: Recipe) -> Path | None:
    folder = recipe.options._profile_dir
    model_name = recipe.options.model_name or ("inference" if recipe.trained is None else "training")
    # A name such as "/models/bert" or ".." must not lead out of the folder.
    return folder / re.sub(r"^\.|[^\w.-]", "_", model_name) if folder else None


@contextmanager
def _progress(options: Options) -> Iterator[None]:
    """Compiling takes seconds at most, so one line on a terminal stands for the bar."""
    message = "Graph compilation..."
    terminal = sys.stderr if options._shows_progress and sys.stderr is not None and sys.stderr.isatty() else None
    if terminal:
        print(message, end="\r", file=terminal, flush=True)
    try:
        yield
    finally:
        if terminal:
            print(" " * len(message), end="\r", file=terminal, flush=True)
