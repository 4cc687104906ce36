"""Which of an optimizer's attributes may change after compiling."""

from collections.abc import Iterable


class VariableAttributes:
    """Tells the attributes that `setOptimizer` may change from those that are compiled in.

    A constant costs less: a weight decay or a momentum that is always 0 is left out. Mark them before compiling.
    """

    def __init__(self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]) -> None:
        self._variable = set(variable_attributes)
        self._allowed = tuple(allowed_attributes)

    def isConstant(self, attr: str) -> bool:
        """Whether the attribute is compiled in."""
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        """Has the attribute compiled in."""
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        """Lets the attribute change after compiling."""
        self._variable.add(self._known(attr))

    def _known(self, attr: str) -> str:
        if attr not in self._allowed:
            raise AssertionError(f"Unknown attribute {attr!r}: this optimizer has {', '.join(self._allowed)}")
        return attr
