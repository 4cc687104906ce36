"""One capture: its builder, and what each tensor holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from .._active import ACTIVE
from .._aten.value import Value, constant, with_gradient_of
from .._core import Builder
from .._memory import unobserved
from ..poptorch_core import Error
from . import subscript as subscript
from .alias import Alias, Storage, View
from .dispatch import REAL_PARTS, Dispatcher
from .freezing import Flags
from .functions import Interceptor
from .layout import Layout
from .origin import Origin, find_origin
from .patches import patched
from .region import Region
from .traced import Traced

_POPTORCH_TYPES = {torch.float64: torch.float32, torch.bfloat16: torch.float32}

_UNREGISTERED = (
    "a tensor that is neither an input, a parameter nor a buffer is changed in place, which would not last "
    "from one call to the next; register it with `register_buffer`, or clone it first"
)


def poptorch_type(dtype: torch.dtype) -> torch.dtype:
    """The type that a wrapped model's tensors of `dtype` have in the graph."""
    return _POPTORCH_TYPES.get(dtype, dtype)


class Tracer:
    """Records the operators that run inside `tracing`, where every other method must be called.

    A real tensor that was not declared as `state` is a constant.
    """

    #: The step to a view through which no gradient flows.
    detached = View(Value.detach, with_gradient_of, is_detached=True)

    def __init__(
        self,
        *,
        is_training: bool,
        has_poptorch_types: bool,
        layer_names: Mapping[int, str] | None = None,
        location_excludes: Sequence[str] = (),
    ) -> None:
        #: Whether gradients will be taken.
        self.is_training = is_training
        #: Whether `float64` and `bfloat16` become `float32`, and tensors say that they are on an IPU.
        self.has_poptorch_types = has_poptorch_types
        self.builder = Builder()
        self.dispatcher = Dispatcher(self)
        #: The results of the operator whose rule is running.
        self.expected: tuple[Layout | None, ...] = ()
        self.losses: list[Value] = []
        #: Whether the model has called `identity_loss`.
        self.has_explicit_loss = False
        #: Whether the graph may depend on where in its memory a tensor starts.
        self.has_seen_offsets = False
        #: The innermost body of a loop, a branch or a backward that is being captured, or else the model.
        self.region = Region()
        #: The names of the open `NameScope`s.
        self.scopes: list[str] = []
        #: The names that host calls have taken.
        self.host_functions: set[str] = set()
        #: The user's line, where Python's stack does not have it.
        self.given_location: tuple[str, int] | None = None
        self.flags = Flags()
        self._layer_names, self._location_excludes = layer_names or {}, location_excludes
        self._identity = object()
        # Each tensor is kept, so that no other takes its id.
        self._real: dict[int, tuple[torch.Tensor, Alias]] = {}
        self._rebound: dict[int, torch.Tensor] = {}
        self._refusals: dict[str, None] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Raises one error for all the unsupported operators, at its end."""
        with ExitStack() as stack:
            stack.enter_context(patched())
            stack.callback(ACTIVE.reset, ACTIVE.set(self))
            # Libraries look at this flag to leave out their checks of a tensor's elements.
            stack.enter_context(torch.compiler._compile_session_context())  # type: ignore[no-untyped-call]
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS))
            stack.enter_context(self.dispatcher)
            stack.enter_context(Interceptor())
            try:
                yield
            except Exception:
                # What stood in for an unsupported operator's result is the likely cause.
                if not self._refusals:
                    raise
        if self._refusals:
            lines = "".join(f"\n  {refusal}" for refusal in self._refusals)
            lines += self.advice_for_dynamic_models() if "shapes are static" in lines else ""
            raise Error(f"Unsupported ops found in the model; replace them, or run them outside it:{lines}")

    def paused(self) -> AbstractContextManager[None]:
        """Lets PyTorch work on real tensors."""
        return unobserved()

    def device_type(self, dtype: torch.dtype) -> torch.dtype:
        """The type that tensors of `dtype` have in the graph."""
        return poptorch_type(dtype) if self.has_poptorch_types else dtype

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int], *, varies: bool = False) -> torch.Tensor:
        """Declares an input, which is given as `dtype`. It `varies` if its gradient will be taken."""
        check_real(f"the input `{name}`", dtype)
        return self.wrap(Value(self.builder.input(name, dtype, shape), varies).to(self.device_type(dtype)))

    def state(self, name: str, tensor: torch.Tensor, *, is_trained: bool) -> Value:
        """Declares a parameter or a buffer, and copies its elements."""
        check_real(f"`{name}`", tensor.dtype)
        with self.paused():
            elements = tensor.detach().to(self.device_type(tensor.dtype)).contiguous()
            value = Value(self.builder.state(name, elements, is_trained), is_trained)
            refusal = f"parameter `{name}` is trained and also changed in place; change a clone, or freeze it"
            self._adopt(tensor, value, refusal if is_trained else None)
        return value

    def alias_of(self, tensor: torch.Tensor) -> Alias:
        alias = self._own_alias(tensor)
        if not isinstance(tensor, Traced):
            self.flags.note_use(tensor)
        return alias.frozen() if self.flags.is_frozen(tensor) else alias

    def set_requires_grad(self, tensor: torch.Tensor, is_on: bool) -> None:
        with self.paused():
            self.flags.set(tensor, is_on, has_gradient=self._own_alias(tensor).read().varies)

    def _own_alias(self, tensor: torch.Tensor) -> Alias:
        if isinstance(tensor, Traced):
            if tensor.capture is not self._identity:
                raise Error("a tensor that was made while another model was compiled has no values; make it again")
            if tensor.alias.region.is_closed:
                raise Error("a tensor that was made in a loop, a branch or a backward is used outside it; return it")
            return tensor.alias
        if id(tensor) not in self._real or self._real[id(tensor)][1].region.is_closed:
            with self.paused():
                self._adopt(tensor, constant(tensor.detach(), self.device_type(tensor.dtype)), _UNREGISTERED)
        return self._real[id(tensor)][1]

    def _adopt(self, tensor: torch.Tensor, value: Value, refusal: str | None) -> None:
        layout = Layout.of(tensor)._replace(dtype=value.dtype)
        self._real[id(tensor)] = tensor, Alias(Storage(value, layout, refusal), layout)

    def substitute(self, real: torch.Tensor, traced: torch.Tensor) -> None:
        """Has the model get `traced` wherever it uses `real`."""
        self._real[id(real)] = real, self.alias_of(traced)

    def has_seen(self, real: torch.Tensor) -> bool:
        return id(real) in self._real

    def tensor_for(self, alias: Alias) -> torch.Tensor:
        return Traced(alias, self._identity)

    def wrap(self, value: Value, layout: Layout | None = None) -> torch.Tensor:
        """A new tensor that holds `value`."""
        value = value.to(self.device_type(value.dtype))
        layout = layout or Layout.dense(value.dtype, value.shape)
        return self.tensor_for(Alias(Storage(value, layout), layout))

    def read(self, tensor: torch.Tensor) -> Value:
        """What `tensor` holds now."""
        return self.alias_of(tensor).read()

    def operand(self, tensor: torch.Tensor) -> Value:
        """What an operator sees of `tensor`, which under `no_grad` has no gradient."""
        return self.read(tensor) if torch.is_grad_enabled() else self.read(tensor).detach()

    def write(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        """Changes `tensor` and its views. Under `no_grad` the gradient flows as if nothing had changed."""
        alias = self.alias_of(tensor)
        value = value.to(alias.layout.dtype)
        alias.write(value if torch.is_grad_enabled() else with_gradient_of(value, alias.read()))
        return tensor

    def rebind(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        """`tensor.data = new`: it takes the memory of `new` and keeps its own gradient. Its views keep the old."""
        if new is tensor:
            return
        old, source = self._own_alias(tensor), self._own_alias(new)
        if old.has_memory_of(source):
            return
        if old.storage.refusal is not None and not old.is_view:
            raise Error(old.storage.refusal)
        if old.region is not self.region:
            self.region.require_inline("it sets the `.data` of a tensor from outside it")
            raise Error("a branch sets the `.data` of a tensor from outside it; change that with `copy_`")
        value, (dtype, shape, *_) = old.read(), source.layout
        fits = shape == value.shape and dtype.is_floating_point
        if (value.varies and not fits) or (not isinstance(tensor, Traced) and source.layout[:2] != old.layout[:2]):
            raise Error(
                f"`.data` of {value.dtype} {list(value.shape)} is set to {dtype} {list(shape)}, which a parameter, a "
                "buffer or a tensor with a gradient cannot become; assign the new tensor to a name"
            )
        if isinstance(tensor, Traced):
            tensor.become(source.with_history(value))
        else:
            self._real[id(tensor)] = tensor, source.with_history(value)
        self._rebound[id(tensor)] = tensor

    def is_rebound(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._rebound

    def new_value(self, tensor: torch.Tensor) -> Value | None:
        """What an input, a parameter or a buffer holds now, if it has been changed in place or rebound."""
        if self.is_rebound(tensor):
            return self._own_alias(tensor).read()
        storage = self._own_alias(tensor).storage
        return None if storage.value is storage.first_value else storage.value

    def elements_of(self, value: Value) -> torch.Tensor:
        """The elements that the model's Python asks for, as `item` or an `if` does."""
        elements = value.known()
        if elements is None:
            origin = self.origin()
            raise Error(
                f"the model reads a tensor's elements in Python at {origin}, but they are not known when it is "
                "compiled; keep to tensor operations, such as `torch.where` or `poptorch.cond`"
                + self.advice_for_dynamic_models(),
                location=str(origin),
            )
        return elements

    def advice_for_dynamic_models(self) -> str:
        """The last line of an error about Python, or a shape, that depends on the data."""
        if not self.has_poptorch_types:
            return ""
        return '\n`torch.compile(model, backend="poptorch")` can run a model whose Python or shapes depend on the data'

    def origin(self) -> Origin:
        if self.given_location is not None:
            return Origin(None, self.given_location)
        return find_origin(self._layer_names, self._location_excludes)

    def begin_operator(self) -> None:
        """Gives the ops that are added next the user's line of source."""
        layer, location = self.origin()
        self.builder.set_origin("/".join(filter(None, [*self.scopes, layer])) or None, location)

    def refuse(self, problem: str) -> None:
        """Notes an unsupported operator, and lets the capture go on."""
        self._refusals[f"{problem} (at {self.origin()})"] = None

    def mark_loss(self, tensor: torch.Tensor) -> None:
        self.losses.append(self.read(tensor))

    def final_losses(self) -> list[Value]:
        """The marked losses that feed no other. One that no weight reaches counts only if all are so."""
        marked = list({loss.id: loss for loss in self.losses}.values())
        marked = [loss for loss in marked if loss.varies] or marked
        others = [[other.id for other in marked if other is not loss] for loss in marked]
        return [loss for loss, rest in zip(marked, others, strict=True) if not self.builder.reach([loss.id], rest)[0]]


def check_real(what: str, dtype: torch.dtype) -> None:
    if dtype.is_complex:
        raise Error(f"{what} is a tensor of {dtype}, which is not supported; {REAL_PARTS}")


def _autograd_keys() -> torch._C.DispatchKeySet:
    key = torch._C.DispatchKey
    keys = torch._C.DispatchKeySet(key.ADInplaceOrView)
    return keys.add(key.AutogradFunctionality).add(key.AutogradOther).add(key.AutogradNestedTensor)


_AUTOGRAD_KEYS = _autograd_keys()
