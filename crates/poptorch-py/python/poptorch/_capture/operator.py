"""What an operator's schema says: its names, its arguments, and the forms of it that change nothing."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from .._aten.table import BORROWED, ENTRIES, Entry, Unsupported

T = TypeVar("T")

#: Keyword arguments that change no element of a result.
_IMMATERIAL = {"device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "layout", "generator"}


class Operator:
    """One overload."""

    def __init__(self, func: OpOverload) -> None:
        self.func, self.arguments = func, func._schema.arguments
        self.name = func._schema.name.removeprefix("aten::")
        self.full_name = f"{self.name}.{func._overloadname}"
        self.outs = [each.name for each in self.arguments if each.is_out]
        self.is_in_place = self.name.endswith("_") and not self.name.endswith("__")
        self.changes_layout = torch.Tag.inplace_view in func.tags or self.name == "detach_"
        self.is_composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)

    def among(self, table: Mapping[str, T]) -> T | None:
        return table.get(self.full_name, table.get(self.name))

    @cached_property
    def entry(self) -> Entry | None:
        if self.outs:
            return None
        if ENTRIES.get(self.full_name) is None and {self.name, self.full_name} & BORROWED:
            from torch._decomp import decomposition_table

            if self.func in decomposition_table:
                return Entry(decomposition_table[self.func], is_decomposition=True, takes_dtype=True)
        return self.among(ENTRIES)

    @cached_property
    def functional_form(self) -> OpOverload | None:
        """For an in-place or `out=` operator, the one that returns what this writes."""
        stem = self.func._opname.removesuffix("_")
        wanted = [str(each.type) for each in self.arguments if not each.is_out]
        for name in (f"{stem}_functional", stem):
            packet = getattr(getattr(torch.ops, self.func.namespace), name, None)
            for other in [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]:
                arguments = other._schema.arguments
                # A factory's `out=` form has none of the arguments that say what kind of tensor to make.
                rest = {each.name for each in arguments[len(wanted) :]}
                is_same = [str(each.type) for each in arguments[: len(wanted)]] == wanted
                if is_same and rest <= {"dtype", *_IMMATERIAL} and not other._schema.is_mutable:
                    return other  # type: ignore[no-any-return]
        return None

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any], takes_dtype: bool) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as the table's functions take them."""
        positional, keywords = list(args), {}
        for each in self.arguments[len(args) :]:
            given = kwargs.get(each.name, each.default_value)
            if not each.kwarg_only:
                positional.append(given)
            elif each.name == "generator" and given is not None:
                raise Unsupported("cannot draw from a `torch.Generator`; leave it out, and set `Options.randomSeed`")
            elif each.name == "layout" and kwargs.get("layout") not in (None, torch.strided):
                raise Unsupported("makes only dense tensors")
            elif each.name not in _IMMATERIAL and (takes_dtype or each.name != "dtype"):
                keywords[each.name] = given
        return positional, keywords


operator_for = cache(Operator)
