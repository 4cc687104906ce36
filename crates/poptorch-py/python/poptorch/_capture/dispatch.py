"""Turns each call of an ATen operator into ops of the graph."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .._aten.numerics import typed, working_type
from .._aten.table import INVERSES, LOSSES, Entry, Unsupported
from .._aten.value import Value, full
from ..poptorch_core import UnrecoverableError
from .alias import View
from .layout import Layout, results_of
from .operator import Operator, operator_for
from .traced import Traced

if TYPE_CHECKING:
    from .tracer import Tracer

Layouts = tuple[Layout | None, ...]

REAL_PARTS = "keep the real and imaginary parts in tensors of their own"

#: PopTorch's tensors have no 64-bit integers, so it takes these where PyTorch insists on the wider type.
_WIDER = {torch.int32: torch.int64, torch.float16: torch.float32}


class Dispatcher(TorchDispatchMode):
    """Sees every operator, before PyTorch takes it apart, as the tracer switches autograd's keys off."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer
        self._depth = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or else the first operator would import all of `torch._dynamo`.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        operator, is_outermost = operator_for(func), self._depth == 0
        with torch._C.DisableTorchFunction():
            if is_outermost:
                self._tracer.begin_operator()
            self._depth += 1
            try:
                result = self._apply(operator, args, kwargs)
            except Unsupported as problem:
                if not is_outermost:
                    raise Unsupported(f"needs {func}, which {problem}") from None
                self._tracer.refuse(f"{func} {problem}")
                return self._stand_in(operator, args, kwargs)
            finally:
                self._depth -= 1
            if operator.name in LOSSES:
                self._tracer.mark_loss(result[0] if isinstance(result, tuple) else result)
            return result

    def _apply(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _is_complex([*args, *kwargs.values()]):
            raise Unsupported(f"is not implemented for complex numbers; {REAL_PARTS}")
        if operator.entry is not None:
            return self._apply_entry(operator, operator.entry, args, kwargs)
        if (operator.is_in_place or operator.outs) and operator.functional_form is not None:
            return self._apply_and_write(operator, operator.functional_form, args, kwargs)
        if operator.is_composite:
            with self:
                return operator.func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        raise Unsupported("is not implemented")

    def _apply_entry(self, operator: Operator, entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layouts = None
        if entry.is_checked:
            args, layouts = self._checked(operator, args, kwargs)
        positional, keywords = operator.bind(args, kwargs, entry.takes_dtype)
        if entry.is_decomposition:
            with self:
                results = entry.function(*positional, **keywords)
                return results if layouts is None else self._conformed(operator, results, layouts)
        if operator.func.is_view:
            assert layouts is not None and layouts[0] is not None
            return self._view(operator, entry, positional, keywords, layouts[0])

        operands = _map_tensors(self._tracer.operand, positional)
        if entry.promote:
            dtype = self._common_type(positional[: entry.promote], layouts)
            operands[: entry.promote] = [_promoted(operand, dtype) for operand in operands[: entry.promote]]
        settings = {key: _map_tensors(self._tracer.operand, setting) for key, setting in keywords.items()}
        self._tracer.expected = layouts or ()
        results = entry.function(*operands, **settings)
        if operator.is_in_place:
            return self._tracer.write(args[0], results)
        return _map_results(lambda result, layout: self._wrap(operator, result, layout), results, layouts)

    def _checked(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Layouts]:
        """The results' layouts, and the arguments for which PyTorch gives them."""
        try:
            return args, self._layouts(operator, args, kwargs)
        except (RuntimeError, AssertionError, TypeError, IndexError, ValueError):
            for other in self._other_readings(operator, args):
                try:
                    return other, self._layouts(operator, other, kwargs)
                except (RuntimeError, AssertionError, TypeError, IndexError, ValueError):
                    continue
            raise

    def _other_readings(self, operator: Operator, args: Sequence[Any]) -> list[Any]:
        tracer = self._tracer

        def widening(narrow: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
            return lambda x: tracer.wrap(tracer.read(x).to(_WIDER[narrow])) if x.dtype == narrow else x

        if operator.full_name == "view.default":
            # Eager PyTorch may give a tensor other strides than it has here, and so allow a view.
            alias = tracer.alias_of(args[0])
            same = View(lambda x: x, lambda new, _: new)
            return [[tracer.tensor_for(alias.viewed(same, Layout.dense(*alias.layout[:2]))), *args[1:]]]
        if not tracer.has_poptorch_types or operator.func.is_view or operator.func._schema.is_mutable:
            return []
        # The first operand is data, which may stay narrow where the indices may not.
        at = next((at for at, each in enumerate(operator.arguments) if each.name == "index"), 1)
        indices_only = [*args[:at], *_map_tensors(widening(torch.int32), args[at : at + 1]), *args[at + 1 :]]
        return [indices_only, *(_map_tensors(widening(narrow), args) for narrow in _WIDER)]

    def _layouts(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Layouts:
        tracer = self._tracer
        # One that is refused may fail on zeros, as an inverse does.
        found = results_of(operator.func, args, kwargs, lambda x: tracer.alias_of(x).layout, operator.entry is not None)
        return tuple(layout and layout._replace(dtype=tracer.device_type(layout.dtype)) for layout in found)

    def _common_type(self, operands: Sequence[Any], layouts: Layouts | None) -> torch.dtype:
        dtype = layouts[0].dtype if layouts and layouts[0] else torch.bool
        if dtype == torch.bool:
            given = [each for each in operands if each is not None]
            typed = _map_tensors(lambda x: self._tracer.alias_of(x).layout.on_meta_device(), given)
            common = reduce(torch.promote_types, [torch.result_type(typed[0], each) for each in typed[1:] or typed])
            return self._tracer.device_type(common)
        return working_type(dtype)

    def _wrap(self, operator: Operator, result: Any, layout: Layout | None) -> Any:
        if not isinstance(result, Value):
            return result
        if layout is None:
            return self._tracer.wrap(result)
        _check_shape(operator, result.shape, layout)
        return self._tracer.wrap(result.to(layout.dtype), layout)

    def _conformed(self, operator: Operator, results: Any, layouts: Layouts) -> Any:
        """A decomposition's results as tensors of their own with PyTorch's strides, unless they are views."""
        if operator.func.is_view or operator.func._schema.is_mutable:
            return results

        def conform(result: Any, layout: Layout | None) -> Any:
            return self._wrap(operator, _map_tensors(self._tracer.operand, result), layout)

        return _map_results(conform, results, layouts)

    def _view(
        self, operator: Operator, entry: Entry, args: list[Any], keywords: dict[str, Any], layout: Layout
    ) -> torch.Tensor:
        tracer, rest, invert = self._tracer, args[1:], operator.among(INVERSES)

        def read(base: Value) -> Value:
            outer, tracer.expected = tracer.expected, (layout,)
            result: Value = entry.function(base, *rest, **keywords)
            tracer.expected = outer
            _check_shape(operator, result.shape, layout)
            return result

        base = tracer.alias_of(args[0])
        if not torch.is_grad_enabled():
            base = base.viewed(tracer.detached, base.layout)
        write = None if invert is None else lambda new, old: invert(new, old, *rest, **keywords)
        return tracer.tensor_for(base.viewed(View(read, write), layout))

    def _apply_and_write(
        self, operator: Operator, form: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        targets = [kwargs[name] for name in operator.outs] or [args[0]]
        settings = {key: setting for key, setting in kwargs.items() if key not in operator.outs}
        if operator.outs and len(form._schema.arguments) > len(operator.arguments) - len(operator.outs):
            settings |= {"dtype": targets[0].dtype} if any(x.name == "dtype" for x in form._schema.arguments) else {}
        if not all(isinstance(target, torch.Tensor) for target in targets):
            raise Unsupported("cannot change a list of tensors; change each by itself")
        # The dispatcher leaves out arguments that are at their defaults, which the other form may not have.
        omitted = [each for each in operator.arguments[len(args) :] if not each.kwarg_only]
        args = [*args, *(settings.pop(each.name, each.default_value) for each in omitted)]
        results = self._apply(operator_for(form), args, settings)
        for target, result in zip(targets, results if isinstance(results, tuple) else [results], strict=True):
            if operator.changes_layout or (operator.outs and target.shape != result.shape):
                if not isinstance(target, Traced):
                    raise Unsupported("cannot reshape a parameter or a buffer in place; assign the result to a name")
                target.become(self._tracer.alias_of(result if operator.changes_layout else self._cast(result, target)))
            elif target.shape != result.shape:
                raise RuntimeError(
                    f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(result.shape)}"
                )
            else:
                self._tracer.write(target, self._tracer.read(self._cast(result, target)))
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _cast(self, result: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        dtype = self._tracer.alias_of(target).layout.dtype
        if not torch.can_cast(result.dtype, dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {dtype}")
        return result if result.dtype == dtype else self._tracer.wrap(self._tracer.read(result).to(dtype))

    def _stand_in(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Results of the right shapes, so that the capture goes on and finds the other unsupported operators."""
        if operator.is_in_place:
            return args[0]
        tracer = self._tracer
        layouts = self._layouts(operator, args, kwargs)
        results = [each and tracer.wrap(full(each.shape, 0, each.dtype.to_real()), each) for each in layouts]
        returns = [str(each.type) for each in operator.func._schema.returns]
        return results if returns == ["List[Tensor]"] else results[0] if len(returns) == 1 else tuple(results) or None


def _is_complex(arg: Any) -> bool:
    if isinstance(arg, list | tuple):
        return any(map(_is_complex, arg))
    dtype = arg.dtype if isinstance(arg, torch.Tensor) else arg
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(arg, complex)


def _map_tensors(function: Callable[[torch.Tensor], Any], arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [_map_tensors(function, each) for each in arg]
    return function(arg) if isinstance(arg, torch.Tensor) else arg


def _map_results(function: Callable[[Any, Layout | None], Any], results: Any, layouts: Layouts | None) -> Any:
    if not isinstance(results, list | tuple):
        return function(results, layouts[0] if layouts else None)
    mapped = [function(*pair) for pair in zip(results, layouts or [None] * len(results), strict=True)]
    return mapped if isinstance(results, list) else tuple(mapped)


def _promoted(operand: Any, dtype: torch.dtype) -> Value | None:
    if operand is None:
        return None
    return typed(operand, dtype)


def _check_shape(operator: Operator, shape: tuple[int, ...], layout: Layout) -> None:
    if shape != layout.shape:
        problem = f"{operator.func} gave shape {list(shape)} where PyTorch gives {list(layout.shape)}"
        raise UnrecoverableError(f"poptorch has a bug; please report it: {problem}")
