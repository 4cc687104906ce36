"""Code that the compiler does not look into: Python functions, and the ops of its registry."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _core
from .._active import ACTIVE, tracer
from .._aten.value import Value
from ..poptorch_core import Error
from .common import apply_custom, check_integers, check_tensors, compiled
from .control import Guarded


class CPU:
    """Makes a compiled model call `layer_to_call` in Python, each time that it runs. `ID` names it in messages.

    While the model is compiled it is called once on zeros, to learn the types and shapes of its results, which must
    never change. It has no gradient.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        if not callable(layer_to_call) or not isinstance(ID, str):
            raise Error("poptorch.CPU takes a module or a function, and then a string to name it")
        self._layer_to_call, self._ID = layer_to_call, ID

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        active = ACTIVE.get()
        if active is None:
            return self._layer_to_call(*args, **kwargs)
        if any(isinstance(region, Guarded) for region in active.region.within()):
            raise Error(
                f"the host function `{self._ID}` is in a poptorch.cond that is trained or changes an outer tensor, "
                "so it would be called even if its branch is not taken; move it out"
            )
        leaves, structure = pytree.tree_flatten((args, kwargs))
        values = {at: active.operand(x) for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        call = _HostCall(self, [None if at in values else x for at, x in enumerate(leaves)], structure, list(values))
        results, result_structure = call.learn(list(values.values()))

        active.begin_operator()
        name = next(each for each in _names(self._ID) if each not in active.host_functions)
        active.host_functions.add(name)
        ids = iter(_core.host_call(active.builder, name, call, [x.id for x in values.values()], call.types))
        varies = any(x.varies for x in values.values())
        outputs = [active.wrap(Value(next(ids), varies)) if isinstance(x, torch.Tensor) else x for x in results]
        return pytree.tree_unflatten(outputs, result_structure)


class _HostCall:
    """One use of a `CPU`, as a function from a list of tensors to another."""

    def __init__(self, cpu: CPU, leaves: list[Any], structure: pytree.TreeSpec, positions: list[int]) -> None:
        self._cpu, self._leaves, self._structure, self._positions = cpu, leaves, structure, positions
        self.types: list[tuple[torch.dtype, tuple[int, ...]]] = []

    def learn(self, inputs: list[Value]) -> tuple[list[Any], pytree.TreeSpec]:
        with tracer().paused():
            token = ACTIVE.set(None)
            try:
                results, structure = pytree.tree_flatten(
                    self._run([torch.zeros(x.shape, dtype=x.dtype) for x in inputs])
                )
            finally:
                ACTIVE.reset(token)
            self.types = _types(results)
        return results, structure

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results = [x for x in pytree.tree_leaves(self._run(inputs)) if isinstance(x, torch.Tensor)]
        if _types(results) != self.types:
            raise Error(
                f"the host function `{self._cpu._ID}` gave {_types(results)}, but {self.types} when the model was "
                "compiled; it must always give the same types and shapes"
            )
        return [x.detach().cpu().resolve_neg().contiguous() for x in results]

    def _run(self, inputs: list[torch.Tensor]) -> Any:
        given = dict(zip(self._positions, inputs, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(at, x) for at, x in enumerate(self._leaves)], self._structure)
        with torch.no_grad():
            return self._cpu._layer_to_call(*args, **kwargs)


def _types(leaves: list[Any]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    return [(x.dtype, tuple(x.shape)) for x in leaves if isinstance(x, torch.Tensor)]


def _names(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in count(2))


def custom_op(
    inputs: Sequence[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[torch.Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[torch.Tensor]:
    """Applies an op of the compiler's registry, whose results must have the shapes of `example_outputs`."""
    for key, tensors in {"inputs": inputs, "example_outputs": example_outputs}.items():
        if not isinstance(tensors, list | tuple):
            raise Error(f"`{key}` of poptorch.custom_op must be a list of tensors, not {type(tensors).__name__}")
        for each in tensors:
            check_tensors("custom_op", **{key: each})
    check_integers("custom_op", domain_version=domain_version)
    if not (isinstance(name, str) and isinstance(domain, str) and 0 <= domain_version < 2**32):
        raise Error("poptorch.custom_op takes strings as its name and domain, and a version from 0 up")
    if attributes is not None and not isinstance(attributes, Mapping):
        raise ValueError(f"`attributes` must be a dictionary, not {type(attributes).__name__}")
    for key, value in (attributes or {}).items():
        _check_attribute(key, value)
    shapes = [list(x.shape) for x in example_outputs]

    def apply(*tensors: torch.Tensor) -> list[torch.Tensor]:
        try:
            results = apply_custom((domain, name, domain_version), tensors, attributes or {})
        except Error as error:
            if "is registered" not in error.message:
                raise
            cure = (
                "PopART's C++ ops cannot be loaded: use PyTorch's operators, a torch.autograd.Function or poptorch.CPU"
            )
            raise Error(f"{error.message}. {cure}") from None
        if (found := [list(x.shape) for x in results]) != shapes:
            raise Error(f"the custom op `{name}` gives the shapes {found}, but `example_outputs` has {shapes}")
        return results

    return compiled(apply, *inputs)


def _check_attribute(key: object, value: object) -> None:
    if not isinstance(key, str) or not key.isascii():
        raise ValueError(f"the names of attributes must be ASCII strings, not {key!r}")
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(all(isinstance(item, kind) for item in items) for kind in (int, float, str)):
        raise ValueError(f"attribute `{key}` must be a float, an int, a string, or a list of one of those types")
    if not all(item.isascii() for item in items if isinstance(item, str)):
        raise ValueError(f"attribute `{key}` must be ASCII")
    if not all(-(2**63) <= item < 2**63 for item in items if isinstance(item, int)):
        raise ValueError(f"attribute `{key}` must fit into 64 bits")
