"""Keeps the module's tensors and the device's copies in step."""

import threading
import weakref
from collections.abc import Collection, Iterable

import torch

from .._capture.tracer import poptorch_type
from .._core import Session
from .._memory import check_dense, unobserved
from ..poptorch_core import Error
from . import watch
from .model import Model, Places

_ALIVE: "weakref.WeakSet[Weights]" = weakref.WeakSet()
_ALIVE_LOCK = threading.RLock()


class Weights:
    """The state of one compiled model. A module that is behind it keeps it alive, though the executor may be gone.

    Nobody waits for another's lock while holding their own, unless their own is not ahead: that rules out deadlock.
    """

    #: How often any of them has gone ahead of its module.
    departures = 0

    def __init__(self, model: Model, session: Session, lock: threading.RLock, departures: int) -> None:
        """`departures` is the count from before the module's tensors were copied to `session`."""
        #: The session that has the state now.
        self.session = session
        #: The names of what a run changes.
        self.changed: set[str] = set()
        #: Whether it has been trained since the module was last brought up to date.
        self.is_ahead = False
        #: The names of the tensors that it shares with a model which has been trained since.
        self.stale: frozenset[str] = frozenset()
        #: The module as it was when its tensors were last taken up.
        self.places = Places(model.module)
        self._model, self._tensors, self._lock = model, model.state(), lock
        self._shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self._types = {name: poptorch_type(each.dtype) for name, each in self._tensors.items()}
        self._watched: list[torch.Tensor] = []
        self._at_detaching: dict[str, torch.Tensor] = {}
        with _ALIVE_LOCK:
            _ALIVE.add(self)
            if departures != Weights.departures:
                # Another thread may have trained them while they were compiled.
                self.stale = frozenset(self._tensors)

    def will_be_trained(self) -> None:
        """Has the module, and the executors that share its tensors, fetch them when they next need them."""
        self._watched = [self._tensors[name] for name in self.changed]
        for tensor in self._watched:
            watch.watch(tensor, self.fetch)
        own = set(map(id, self._tensors.values()))
        with _ALIVE_LOCK:
            Weights.departures += 1
            for other in _ALIVE:
                if other is not self and (shared := other._names_of(own)):
                    other.stale = frozenset([*other.stale, *shared])
        self.is_ahead = True

    def fetch(self) -> bool:
        """Copies what has been trained to the module, and says whether there was any."""
        with self._lock:
            was_ahead = self.is_ahead
            try:
                if was_ahead:
                    self._read(self.changed)
                    self.is_ahead = False
            except Error:
                # It would fail again at every touch of the module.
                self.is_ahead = False
                raise
            finally:
                for tensor in [] if self.is_ahead else self._watched:
                    watch.release(tensor, self.fetch)
            return was_ahead

    def catch_up(self) -> None:
        """Takes the tensors that another executor has trained."""
        stale = self.stale
        if stale and not self.places.are_unchanged():
            self._check_names(self._model.state())
            self.to_device(stale & self._tensors.keys())
        watch.bring_up_to_date([self._tensors.get(name) for name in stale])
        with self._lock:
            if self.stale:
                self._write(stale & self._tensors.keys())
            with _ALIVE_LOCK:
                # It is another object if they have been trained again meanwhile.
                self.stale = frozenset() if self.stale is stale else self.stale

    def to_host(self) -> None:
        self.catch_up()
        with self._lock:
            if not self.places.are_unchanged():
                self.follow_module(copies_buffers=False)
            self._read(self._tensors)
            self.is_ahead = False
            self.fetch()

    def to_device(self, names: Collection[str] | None = None) -> None:
        """Copies the tensors of these `names`, or all, as the module now has them."""
        state, stale = self._model.state(), self.stale
        chosen = list(self._tensors if names is None else names)
        if names is None or not self.places.are_unchanged() or not state.keys() >= set(chosen):
            self.fetch()
            self._check_names(state)
        watch.bring_up_to_date([state.get(name) for name in chosen])
        with self._lock:
            for name in chosen:
                self._check_shape(name, state[name])
            self._take_up({name: state[name] for name in chosen})
            self._write(chosen)
            with _ALIVE_LOCK:
                self.stale = stale.difference(chosen) if self.stale is stale else self.stale

    def follow_module(self, *, copies_buffers: bool) -> None:
        """Takes up the tensors that have replaced others, as a cast's buffers do.

        It refuses a parameter with other values, which must be neither overwritten nor trained unasked.
        """
        self.fetch()
        state = self._model.state()
        self._check_names(state)
        replaced = {name: new for name, new in state.items() if new is not self._tensors[name]}
        watch.bring_up_to_date(replaced.values())
        with self._lock, unobserved():
            for name, new in replaced.items():
                self._check_shape(name, new)
            edited = [name for name, new in replaced.items() if not torch.equal(new, self._tensors[name].to(new.dtype))]
            for name in edited:
                if isinstance(state[name], torch.nn.Parameter):
                    raise Error(
                        f"`{name}` has been replaced since the model was compiled; call `copyWeightsToDevice()` to "
                        "put it in the old one's place, or `destroy()` and wrap the model again"
                    )
            self._take_up(replaced)
            if copies_buffers:
                self._write(edited)

    def will_be_detached(self, *, is_trained: bool) -> None:
        """Notes the module's tensors that lack something of the device's: a buffer's changes, or a float's low bits."""
        self.fetch()
        with unobserved():
            tensors = {name: self._tensors[name].detach() for name in self.changed}
            self._at_detaching = {
                name: each.clone()
                for name, each in tensors.items()
                if not is_trained or each.dtype != self._types[name]
            }

    def was_attached(self) -> None:
        """Copies all to the device, but for those that `will_be_detached` noted and that are still the same."""
        state, noted = self._model.state(), self._at_detaching
        watch.bring_up_to_date(state.values())
        same = {name for name, old in noted.items() if name in state and torch.equal(state[name].detach(), old)}
        self.to_device(self._tensors.keys() - same)
        self._at_detaching = {}

    def optimizer_state(self) -> dict[str, torch.Tensor]:
        with self._lock, unobserved():
            return self.session.optimizer_state()

    def _names_of(self, ids: set[int]) -> list[str]:
        """The names of the tensors with these `ids`, which may have replaced those that it was compiled with."""
        now = {} if self.places.are_unchanged() else self._model.state()
        return [name for name, each in [*self._tensors.items(), *now.items()] if id(each) in ids]

    def _take_up(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = self._tensors | tensors
        if not self.places.are_unchanged():
            state = self._model.state()
            if all(state.get(name) is each for name, each in self._tensors.items()):
                self.places = Places(self._model.module)

    def _check_names(self, state: dict[str, torch.Tensor]) -> None:
        if different := state.keys() ^ self._tensors.keys():
            name = min(different)
            change = "gained" if name in state else "lost"
            raise Error(f"the module has {change} `{name}` since it was compiled; call `destroy()` after such a change")

    def _check_shape(self, name: str, tensor: torch.Tensor) -> None:
        with unobserved():
            check_dense(f"`{name}`", tensor)
            if tensor.shape != self._shapes[name]:
                shapes = f"{list(self._shapes[name])} to {list(tensor.shape)}"
                raise Error(f"`{name}` has changed its shape from {shapes}; call `destroy()` before such a change")

    def _read(self, names: Iterable[str]) -> None:
        wanted = {name: self._tensors[name] for name in names}
        with unobserved():
            # One that has been resized must not cost the others their training.
            tensors = {name: each for name, each in wanted.items() if each.is_cpu and each.shape == self._shapes[name]}
            fits = {name for name, each in tensors.items() if each.dtype == self._types[name] and each.is_contiguous()}
            self.session.read_weights({name: tensors[name] for name in fits})
            # Autograd must know that what it may have saved has changed.
            torch.autograd.graph.increment_version([tensors[name] for name in fits & self.changed])
            for name in tensors.keys() - fits:
                new = torch.empty(self._shapes[name], dtype=self._types[name], device="cpu")
                self.session.read_weights({name: new})
                # A `float64` that has not changed keeps the bits that the device never had.
                if not torch.equal(new, tensors[name].detach().to(new.dtype)):
                    with torch.inference_mode(tensors[name].is_inference()):
                        tensors[name].detach().copy_(new)
            for name in wanted.keys() - tensors.keys():
                self._check_shape(name, wanted[name])

    def _write(self, names: Iterable[str]) -> None:
        with unobserved():
            tensors = {name: self._tensors[name].detach().to(self._types[name]).contiguous() for name in names}
            self.session.write_weights(tensors)


def fetch_all(first: Weights | None) -> None:
    """Brings every module up to date, since a capture may read any tensor. `first` is the caller's own."""
    with _ALIVE_LOCK:
        alive = list(_ALIVE)
    for weights in [first, *alive]:
        if weights is not None and weights.is_ahead:
            weights.fetch()
