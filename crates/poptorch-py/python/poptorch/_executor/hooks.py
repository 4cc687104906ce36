"""Functions that are called around every compilation."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.hooks import RemovableHandle

Hook = Callable[[], object]

_BEFORE: OrderedDict[int, Hook] = OrderedDict()
_AFTER: OrderedDict[int, Hook] = OrderedDict()


def registerPreCompileHook(hook: Hook) -> RemovableHandle:
    """Calls `hook` before any model is compiled, until the handle's `remove` is called."""
    return _register(_BEFORE, hook)


def registerPostCompileHook(hook: Hook) -> RemovableHandle:
    """Calls `hook` after any model has been compiled, until the handle's `remove` is called."""
    return _register(_AFTER, hook)


@contextmanager
def around_compilation() -> Iterator[None]:
    for hook in list(_BEFORE.values()):
        hook()
    yield
    for hook in list(_AFTER.values()):
        hook()


def _register(hooks: OrderedDict[int, Hook], hook: Hook) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"a compile hook must be callable, and {hook!r} is not")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
