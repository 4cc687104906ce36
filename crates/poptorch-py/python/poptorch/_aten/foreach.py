"""The `_foreach` operators, by which optimizers change lists of tensors. Each element is taken by itself."""

from collections.abc import Callable
from typing import Any

import torch

from .table import decomposition

Function = Callable[..., torch.Tensor]

#: Those that are the tensor's method of the same name.
_METHODS = (
    *("abs", "acos", "add", "asin", "atan", "ceil", "clamp_max", "clamp_min", "cos", "cosh", "div", "erf", "erfc"),
    *("exp", "expm1", "floor", "frac", "lerp", "lgamma", "log", "log10", "log1p", "log2", "mul", "neg", "reciprocal"),
    *("round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh", "trunc"),
)


def _define(name: str, function: Function) -> None:
    @decomposition(f"_foreach_{name}", is_checked=False)
    def for_each(*args: Any, **settings: Any) -> list[torch.Tensor] | None:
        if name.startswith("addc") and isinstance(args[3], torch.Tensor):
            args = *args[:3], args[3].unbind()
        counts = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        if len(counts) != 1 or 0 in counts:
            raise RuntimeError(f"_foreach_{name} takes lists of one length, and not empty, but got {sorted(counts)}")
        columns = [arg if isinstance(arg, list | tuple) else [arg] * max(counts) for arg in args]
        results = [function(*row, **settings) for row in zip(*columns, strict=True)]
        return None if name.endswith("_") else results


def _define_both(name: str, function: Function) -> None:
    """With an in-place form that is made of the other."""

    def in_place(x: torch.Tensor, *args: Any) -> torch.Tensor:
        result = function(x, *args)
        if not torch.can_cast(result.dtype, x.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {x.dtype}")
        return x.copy_(result)

    _define(name, function)
    _define(f"{name}_", in_place)


def _extreme(choose: Function) -> Function:
    return lambda x, y: choose(x, y if torch.is_tensor(y) else torch.scalar_tensor(y, dtype=torch.result_type(x, y)))


def _scaled(add: Function) -> Function:
    def function(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, factor: Any) -> torch.Tensor:
        return add(x, a * factor, b) if torch.is_tensor(factor) else add(x, a, b, value=factor)

    return function


for _name in _METHODS:
    _define(_name, getattr(torch.Tensor, _name))
    _define(f"{_name}_", getattr(torch.Tensor, f"{_name}_"))
_define_both("addcdiv", _scaled(torch.addcdiv))
_define_both("addcmul", _scaled(torch.addcmul))
_define_both("copy", lambda x, source, _: x.clone().copy_(source))
_define_both("maximum", _extreme(torch.maximum))
_define_both("minimum", _extreme(torch.minimum))
_define_both("pow", torch.pow)
_define_both("zero", torch.zeros_like)
_define("clone", torch.clone)
_define("max", torch.max)
_define("mm", torch.mm)
_define("norm", lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype))
_define("powsum", lambda x, order, dtype: x.to(dtype or x.dtype).abs().pow(order).sum())
