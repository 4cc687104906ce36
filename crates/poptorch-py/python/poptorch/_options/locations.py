"""Where an IPU keeps each class of tensors. None of this changes a result."""

from typing import Self

from .arguments import flag, instance, require, whole
from .state import Group

_IO_TILE_COUNTS = range(32, 193, 2)


class TensorLocationSettings:
    """Where one class of tensors is kept, for the setters of `Options.TensorLocations`."""

    def __init__(self) -> None:
        self._fields: dict[str, int] = {}

    def __repr__(self) -> str:
        return f"TensorLocationSettings({', '.join(f'{name}={value}' for name, value in self._fields.items())})"

    def minElementsForOffChip(self, min_elements: int) -> Self:
        """Keeps smaller tensors on chip."""
        return self._set("minElementsForOffChip", whole(min_elements, "min_elements"))

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        """Keeps smaller tensors whole on every replica."""
        return self._set("minElementsForReplicatedTensorSharding", whole(min_elements, "min_elements"))

    def useOnChipStorage(self, use: bool = True) -> Self:
        """Sets whether the tensors stay in the tiles' memory."""
        return self._set("onChip", flag(use, "use"))

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        """Sets whether each replica keeps only its share of them."""
        return self._set("useReplicatedTensorSharding", flag(use, "use"))

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        """Sets whether they are loaded through the tiles that only move data."""
        return self._set("useIOTilesToLoad", flag(use, "use"))

    def useIOTilesToStore(self, use: bool = True) -> Self:
        """Sets whether they are stored on those tiles."""
        return self._set("useIOTilesToStore", flag(use, "use"))

    def _set(self, name: str, value: int) -> Self:
        self._fields[name] = int(value)
        return self


class TensorLocations(Group):
    """Options about an IPU's memory. On the CPU they have no effect."""

    __slots__ = ()

    def numIOTiles(self, num_tiles: int) -> Self:
        """Sets aside so many tiles of each IPU to move data: an even number from 32 to 192, or 0."""
        tiles = whole(num_tiles, "num_tiles")
        require(tiles == 0 or tiles in _IO_TILE_COUNTS, f"give an even number between 32 and 192, not {tiles} IO tiles")
        return self._set(numIOTiles=tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        """Sets where activations are kept."""
        return self._set(location_activation=_fields(location))

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        """Sets where weights are kept."""
        return self._set(location_weight=_fields(location))

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        """Sets where the optimizer's state is kept."""
        return self._set(location_optimizer=_fields(location))

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        """Sets where accumulated gradients are kept."""
        return self._set(location_accumulator=_fields(location))


def _fields(location: TensorLocationSettings) -> dict[str, int]:
    return dict(instance(location, TensorLocationSettings, "location")._fields)
