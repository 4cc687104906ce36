"""A `torch.autograd.Function`, whose forward and backward are both captured."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx

from .. import _core
from .._active import tracer
from .._aten.value import Value, full
from .alias import Storage
from .region import Body, NotABody


def apply(function: type[Function], args: Sequence[Any], kwargs: dict[str, Any], has_gradient: bool) -> Any:
    """What `function.apply` gives, if it is called where gradients are enabled or not. They are off by now."""
    active = tracer()
    inputs = [active.read(x) if isinstance(x, torch.Tensor) else None for x in [*args, *kwargs.values()]]
    context = _Context(tuple(has_gradient and x is not None and x.varies for x in inputs))
    losses = len(active.losses)
    if function.setup_context is Function.setup_context:
        result = function.forward(context, *args, **kwargs)
    else:
        result = function.forward(*args, **kwargs)
        function.setup_context(context, tuple(args), result)
    # No gradient starts inside the forward.
    del active.losses[losses:]

    outputs = list(result) if isinstance(result, tuple) else [result]
    values = {at: active.read(x).detach() for at, x in enumerate(outputs) if isinstance(x, torch.Tensor)}
    if any(context.needs_input_grad):
        values |= _Backward(function, context, inputs, outputs).attach(values)
    for at, value in values.items():
        alias = active.alias_of(outputs[at])
        is_dirty = _is_among(outputs[at], context.dirty_tensors)
        if is_dirty and any(context.needs_input_grad):
            alias.write(value)
        # Never the tensor itself, which PyTorch would go on to detach or to give a `grad_fn`.
        outputs[at] = active.tensor_for(alias) if is_dirty or value is alias.read() else active.wrap(value)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class _Context(FunctionCtx):
    """The `ctx` of the forward and the backward."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save = self.dirty_tensors = self.non_differentiable = ()
        self.materialize_grads = True
        self.output_grad_dtypes = None
        self.saved_tensors: tuple[torch.Tensor | None, ...] = ()

    @property
    def saved_variables(self) -> tuple[torch.Tensor | None, ...]:
        return self.saved_tensors


class _Backward(Body):
    """It is captured right after its forward, though PyTorch would run it after the whole model."""

    def __init__(
        self, function: type[Function], context: _Context, inputs: list[Value | None], outputs: list[Any]
    ) -> None:
        super().__init__(tracer().region)
        self._function, self._context, self._inputs, self._outputs = function, context, inputs, outputs
        self._saved = [None if x is None else tracer().read(x) for x in context.to_save]
        #: What it reads besides the saved tensors, which PyTorch would read as they are after the whole model.
        self._read: list[Storage] = []
        #: The positions of the outputs that have a gradient.
        self._sources = [
            at
            for at, x in enumerate(outputs)
            if isinstance(x, torch.Tensor) and x.is_floating_point() and not _is_among(x, context.non_differentiable)
        ]

    def attach(self, values: dict[int, Value]) -> dict[int, Value]:
        """The outputs that have a gradient, by position."""
        if not self._sources:
            return {}
        builder, ids = tracer().builder, [values[at].id for at in self._sources]
        wanted = [
            x.id
            for x, needs in zip(self._inputs, self._context.needs_input_grad, strict=True)
            if x is not None and needs
        ]
        try:
            found = _core.with_gradient(builder, wanted, ids, self.builds(self._gradients))
        except (Exception, NotABody) as problem:
            # As in PyTorch, a backward that cannot run matters only if the loss depends on it.
            kind = "" if isinstance(problem, NotABody) else f"{type(problem).__name__}: "
            reason = f"the backward of `{self._function.__name__}` cannot be compiled: {kind}{problem}"
            found = _core.without_gradient(builder, wanted, ids, reason)
        for storage in self._read:
            storage.refusal = storage.refusal or (
                f"a tensor is changed in place, but the backward of `{self._function.__name__}` is still to read it; "
                "change a clone, or give the backward a clone"
            )
        return {at: Value(id, varies=True) for at, id in zip(self._sources, found, strict=True)}

    def seen(self, storage: Storage, value: Value) -> Value:
        self._read.append(storage)
        return value

    def _gradients(self, seeds: list[Value]) -> list[Value | None]:
        active, context, function = tracer(), self._context, self._function
        # Tensors of their own, as a backward may use them as scratch space.
        context.saved_tensors = tuple(None if x is None else active.wrap(x) for x in self._saved)
        given: list[torch.Tensor | None] = [
            active.wrap(full(x.shape, 0, x.dtype))
            if isinstance(x, torch.Tensor) and context.materialize_grads
            else None
            for x in self._outputs
        ]
        for at, seed in zip(self._sources, seeds, strict=True):
            given[at] = active.wrap(seed)
        backward: Callable[..., Any] = function.backward if function.vjp is Function.vjp else function.vjp
        result = backward(context, given) if function.boxed_grads_call else backward(context, *given)

        gradients, count = list(result) if isinstance(result, tuple) else [result], len(self._inputs)
        if len(gradients) < count or any(each is not None for each in gradients[count:]):
            raise RuntimeError(f"it returned an incorrect number of gradients (expected {count}, got {len(gradients)})")
        pairs = zip(self._inputs, context.needs_input_grad, gradients, strict=False)
        return [_fitted(gradient, x) for x, needs, gradient in pairs if x is not None and needs]


def _fitted(gradient: object, x: Value) -> Value | None:
    """As in PyTorch, a gradient is summed over the axes along which its input was broadcast, and takes its type."""
    if gradient is None:
        return None
    if not isinstance(gradient, torch.Tensor):
        raise TypeError(f"a gradient must be a tensor or None, not {type(gradient).__name__}")
    value = tracer().read(gradient).detach()
    padded = (1,) * (value.ndim - x.ndim) + x.shape
    if len(padded) != value.ndim or any(size not in (1, wide) for size, wide in zip(padded, value.shape, strict=True)):
        raise RuntimeError(f"it returned an invalid gradient, of shape {list(value.shape)} for {list(x.shape)}")
    axes = [axis for axis, size in enumerate(padded) if size != value.shape[axis]]
    return value.sum(axes, keep=True).reshape(x.shape).to(x.dtype)


def _is_among(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    return any(tensor is each for each in tensors)
