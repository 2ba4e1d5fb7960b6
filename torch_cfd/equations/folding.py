"""A term's symbols, with the large ones stored for non-negative modes only. In 3-D they outweigh several states."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cfd.derivatives import is_tracked

LEAST_BYTES = 8 * 1024**2
"""A smaller symbol is stored as it is."""


class _Folded(NamedTuple):
    """The `values` of a symbol, which is even (+1) or odd (−1) along each axis that has a sign in `signs`."""

    values: Tensor
    signs: dict[int, int]


class SymbolList(Sequence[Tensor]):
    """Gives back exactly the real `symbols` that it was given, each (*modes) or broadcastable to that."""

    def __init__(self, symbols: Iterable[Tensor] = ()) -> None:
        self._items = [_folded(symbol) for symbol in symbols]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        symbol, signs = self._items[index]
        for axis, sign in signs.items():
            symbol = torch.cat([symbol, _mirror_image(symbol, axis, sign)], axis)
        return symbol

    def __add__(self, other: "SymbolList") -> "SymbolList":
        joined = SymbolList()
        joined._items = self._items + other._items
        return joined

    def place_of(self, symbol: Tensor) -> int:
        """The index of a `symbol`. A copy is appended, unless it is a constant or large one that is here already."""
        item = _folded(symbol)
        may_be_shared = (item.signs or not symbol.ndim) and not is_tracked(symbol)
        for index, (values, signs) in enumerate(self._items if may_be_shared else ()):
            if signs == item.signs and not is_tracked(values) and torch.equal(values, item.values):
                return index
        self._items.append(item if item.signs else _Folded(symbol.clone(), {}))
        return len(self._items) - 1

    @property
    def stored(self) -> list[Tensor]:
        """Each symbol's stored part. It has the symbol's dimensions, its largest size and any derivative."""
        return [item.values for item in self._items]


def _folded(symbol: Tensor) -> _Folded:
    if symbol.nbytes < LEAST_BYTES or is_tracked(symbol):
        return _Folded(symbol, {})
    signs = {}
    for axis, size in enumerate(symbol.shape[:-1]):
        if size == 1 or size % 2 == 0:
            continue
        kept, negative = symbol.tensor_split([size // 2 + 1], axis)
        sign = next((sign for sign in (1, -1) if torch.equal(negative, _mirror_image(kept, axis, sign))), None)
        if sign is not None:
            signs[axis] = sign
            symbol = kept
    return _Folded(symbol.clone() if signs else symbol, signs)


def _mirror_image(kept: Tensor, axis: int, sign: int) -> Tensor:
    """The modes −K…−1 along an `axis`, from the modes 0…K."""
    return kept.narrow(axis, 1, kept.shape[axis] - 1).flip(axis).mul_(sign)
