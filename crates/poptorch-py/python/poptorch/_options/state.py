"""Everything that one `Options` holds, as plain data that copies and pickles."""

import contextlib
import copy
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from .. import _core
from ..enums import OutputMode

if TYPE_CHECKING:
    from .._placement.strategies import ExecutionStrategy

T = TypeVar("T")


@dataclass
class State:
    #: What the user set, by the keys of the compiler's table.
    table: dict[str, Any] = field(default_factory=dict)
    anchors: dict[str, tuple[str, OutputMode | None, int]] = field(default_factory=dict)
    strategy: "ExecutionStrategy | None" = None
    location_excludes: list[str] = field(default_factory=list)
    profile_dir: str | None = None
    recompiles: bool = False
    has_module_scopes: bool = True
    relaxes_optimizer_checks: bool = False
    shows_progress: bool = True
    is_frozen: bool = False

    def __getstate__(self) -> dict[str, object]:
        # No wrapper has been given the copy.
        return {**vars(self), "is_frozen": False}

    def editable(self) -> Self:
        """Itself, unless it is frozen. Every change goes through here."""
        if self.is_frozen:
            raise AttributeError(
                "Can't modify frozen Options: a model or a DataLoader has been given them; change a clone() instead"
            )
        return self

    def freeze(self) -> None:
        # The user may still hold the dict, and may have put aliases in it.
        self.table = {_core.option_key(key) or key: value for key, value in copy.deepcopy(self.table).items()}
        self.is_frozen = True

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undoes the changes of a body that fails."""
        before = {**vars(copy.deepcopy(self.editable())), "strategy": self.strategy}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def set(self, values: Mapping[str, object]) -> None:
        """Sets all of `values`, or none if the compiler's table refuses one. `None` unsets."""
        table, trial = self.editable().table, _core.Options()
        for key, value in values.items():
            if value is not None:
                forward(trial, key, value)
        for key, value in values.items():
            table.pop(key, None)
            if value is not None:
                table[key] = value


def forward(native: _core.Options, key: str, value: object) -> None:
    """Gives one setting to the compiler's table, which checks it."""
    if isinstance(value, Mapping):
        native.set(key, "")
        for name, entry in value.items():
            native.insert_entry(key, _spell(name), _spell(entry))
    elif isinstance(value, list | tuple | set | frozenset):
        native.set(key, "")
        for item in value:
            native.insert_item(key, _spell(item))
    else:
        native.set(key, _spell(value))


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value.value if isinstance(value, enum.Enum) else value)


class Group:
    """Some of the setters of one `Options`."""

    __slots__ = ("_state",)

    def __init__(self, state: State) -> None:
        self._state = state

    def _set(self, **values: object) -> Self:
        self._state.set(values)
        return self


class Setting(Generic[T]):
    """An attribute that reads back one key of the table."""

    def __init__(self, default: T, convert: Callable[[Any], T], key: str | None = None) -> None:
        self._default, self._convert, self._key = default, convert, key

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, group: None, owner: type) -> Self: ...
    @overload
    def __get__(self, group: Group, owner: type) -> T: ...
    def __get__(self, group: Group | None, owner: type) -> Self | T:
        if group is None:
            return self
        value = group._state.table.get(self._key or self._name)
        return self._default if value is None else self._convert(value)

    def __set__(self, group: Group, value: T) -> None:
        is_default_mode = value is OutputMode.Default
        group._state.set({self._key or self._name: None if is_default_mode else value})


def choice(kind: type[enum.IntEnum]) -> Callable[[Any], Any]:
    """Reads a member of `kind` as the table does: by its number, or by its name in any letter case."""
    by_name = {member.name.lower(): member for member in kind}
    return lambda value: by_name.get(str(value).lower()) if str(value).isalpha() else kind(int(value))
