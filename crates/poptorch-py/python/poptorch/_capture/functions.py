"""PyTorch's Python functions that never reach the dispatcher, or reach it too late."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .._active import tracer
from ..poptorch_core import Error
from .callers import running_frame
from .traced import Traced, read_only

F = TypeVar("F", bound=Callable[..., Any])

_IPU = torch.device("ipu", 0)
_CPU = torch.device("cpu")
_HANDLERS: dict[object, Callable[..., Any]] = {}


class Interceptor(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_host(kwargs["device"])}
        # By name, to cover the methods, the functions and the operators.
        name = getattr(func, "__name__", "")
        if "as_strided" in name or "storage_offset" in name:
            tracer().has_seen_offsets = True
        handler = _HANDLERS.get(func)
        if handler is None and isinstance(func, torch._ops.HigherOrderOperator):
            problem = f"{func} is not implemented; `poptorch.for_loop` and `poptorch.cond` are"
            tracer().refuse(problem)
            raise Error(problem)
        return func(*args, **kwargs) if handler is None else handler(func, *args, **kwargs)


def intercepts(*functions: object) -> Callable[[F], F]:
    """Replaces PyTorch's `functions` during a capture. The handler is given the function, then its arguments."""

    def enter(handler: F) -> F:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return enter


def _getter(name: str) -> object:
    return getattr(torch.Tensor, name).__get__


def _on_host(device: Any) -> Any:
    return _CPU if isinstance(device, str | torch.device) and str(device).startswith("ipu") else device


@intercepts(_getter("device"))
def _device(func: Any, x: torch.Tensor) -> Any:
    # A packed sequence insists that its batch sizes, which are constants, are on the host.
    is_packing = running_frame("torch.nn.utils.rnn", "_packed_sequence_init_args") is not None
    return _IPU if tracer().has_poptorch_types and not is_packing else func(x)


@intercepts(_getter("is_ipu"))
def _is_ipu(_: Any, x: torch.Tensor) -> bool:
    return tracer().has_poptorch_types


@intercepts(_getter("requires_grad"))
def _requires_grad(func: Any, x: torch.Tensor) -> bool:
    """A `Function` may go by this to leave a gradient out."""
    flag = tracer().flags.get(x)
    return bool(func(x) if flag is None else flag) or (isinstance(x, Traced) and tracer().read(x).varies)


@intercepts(torch.Tensor.requires_grad_, vars(torch._C.TensorBase)["requires_grad"].__set__)
def _set_requires_grad(func: Any, x: torch.Tensor, requires_grad: bool = True) -> torch.Tensor | None:
    with tracer().paused():
        # For PyTorch's own checks.
        func(torch.empty(0, dtype=x.dtype, device=_CPU), requires_grad)
    tracer().set_requires_grad(x, requires_grad)
    return x if func is torch.Tensor.requires_grad_ else None


@intercepts(torch.Tensor.retain_grad)
def _retain_grad(*_: Any) -> None:
    raise Error(
        "`retain_grad` cannot be used in a compiled model, whose tensors have no `grad`; "
        'give `Options.anchorTensor` "Gradient___" and a name from `getTensorNames()`'
    )


@intercepts(torch.Tensor.to)
def _to(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = func(x, *map(_on_host, args), **kwargs)
    # `module.to(input)` changes nothing in a `float64` module, though the input says here that it is `float32`.
    is_same_in_graph = x.dtype != result.dtype == tracer().device_type(x.dtype)
    return x if is_same_in_graph and running_frame("torch.nn.modules.module", "_apply") else result


@intercepts(vars(torch._C.TensorBase)["ipu"])
def _ipu(_: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return x


@intercepts(_getter("data"))
def _data(_: Any, x: torch.Tensor) -> torch.Tensor:
    return x.detach()


@intercepts(vars(torch._C.TensorBase)["data"].__set__)
def _set_data(_: Any, x: torch.Tensor, new: torch.Tensor) -> None:
    if not isinstance(new, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(new).__name__}")
    tracer().rebind(x, new)


@intercepts(*(getattr(torch.Tensor, name) for name in ["tolist", "__float__", "__int__", "__index__"]))
def _read(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    elements = tracer().elements_of(tracer().read(x))
    with tracer().paused():
        return func(elements, *args, **kwargs)


@intercepts(torch.Tensor.numpy, torch.Tensor.__array__)
def _numpy(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return read_only(_read(func, x, *args, **kwargs))


@intercepts(torch.Tensor.__repr__, torch.Tensor.__format__)
def _describe(_: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    return repr(tracer().wrap(tracer().read(x)))


@intercepts(torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad, torch.Tensor.register_hook)
def _autograd(func: Any, *args: Any, **kwargs: Any) -> None:
    if not tracer().has_poptorch_types:
        raise not_in_backend(func.__name__)
    raise Error(f"`{func.__name__}` cannot be called explicitly in a model: `trainingModel` makes the backward pass")


def not_in_backend(name: str) -> Error:
    """The refusal, under `torch.compile`, of what eager PyTorch can run between two graphs."""
    return Error(
        f"Unsupported ops found: the poptorch backend has no `{name}` (at {tracer().origin()}); "
        "run that part under `torch.compiler.disable`"
    )


@intercepts(torch.tensor, torch.as_tensor, torch.asarray)
def _tensor(func: Any, *args: Any, **kwargs: Any) -> Any:
    data = args[0] if args else kwargs.get("data")
    if not (isinstance(data, list | tuple) and _holds_tensor(data)):
        return func(*args, **kwargs)
    return _stacked(data).detach().to(args[1] if len(args) > 1 else kwargs.get("dtype"))


@intercepts(torch.Tensor.new_tensor)
def _new_tensor(_: Any, x: torch.Tensor, data: Any, **kwargs: Any) -> Any:
    return _tensor(torch.tensor, data, **{"dtype": x.dtype} | kwargs)


def _holds_tensor(data: Any) -> bool:
    return any(map(_holds_tensor, data)) if isinstance(data, list | tuple) else isinstance(data, torch.Tensor)


def _stacked(data: Any) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(each) for each in data])
    return data.reshape(()) if isinstance(data, torch.Tensor) else torch.tensor(data)
