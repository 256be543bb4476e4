"""Keeps cells in fp32."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import mindspore as ms
from mindspore import nn

from autotune_kit._apply.entries import matches_module, nearest_names
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.mindspore.attributes import listen_to_pins, noted_pin
from autotune_kit._apply.mindspore.cells import (
    CellWrapper,
    Networks,
    cells_of,
    half_dtype,
    is_rewritten,
    places_in,
    unwrapped,
)
from autotune_kit._apply.mindspore.fp32 import as_half
from autotune_kit._apply.mindspore.gradients import SHARDED, is_sharded, on_first_networks
from autotune_kit._apply.patcher import Patcher


def apply_module_pins(patcher: Patcher, knobs: Knobs) -> None:
    """Cells are pinned where the script first asks for gradients, as a later amp conversion would undo a pin."""

    def pin_networks(networks: Networks) -> None:
        if is_sharded() or not networks:
            patcher.unsupported(["fp32_ops"], SHARDED if networks else "the loss function names no network")
            return
        cells = matching_cells(networks, knobs.module_pins)
        pin_cells(networks, cells)
        patcher.note("pinned", cells)

    listen_to_pins(patcher)
    on_first_networks(patcher, pin_networks)


def matching_cells(networks: Networks, pins: Sequence[str]) -> dict[str, Any]:
    """The outermost cells that the pins name, by path. A list of cells is never called, so its members stand for it."""
    cells = {path: unwrapped(cell) for path, cell in cells_of(networks).items()}
    matched: set[str] = set()
    for pin in pins:
        paths = {path for path, cell in cells.items() if matches_module(pin, path, cell)}
        if not paths:
            nearest = nearest_names(pin, [*cells, *(type(cell).__name__ for cell in cells.values())])
            raise PinError(f"fp32_ops: {pin!r} matches no module. The nearest paths and classes are: {nearest}")
        matched |= paths
    inner = {path for path in matched for outer in matched - {path} if not outer or path.startswith(f"{outer}.")}
    return dict(member for path in cells if path in matched - inner for member in _called_cells(path, cells[path]))


def pin_cells(networks: Networks, cells: dict[str, Any]) -> None:
    """Pins the `cells` that `matching_cells` gave, once the networks are converted."""
    paths = {id(_widened(cell)): path for path, cell in cells.items()}
    for network in networks.values():
        for place in list(places_in(network)):
            cell = unwrapped(place.cell)
            if id(cell) in paths:
                place.replace(Fp32Cell(cell, half_dtype(place.parent), paths[id(cell)]))


class Fp32Cell(CellWrapper):
    """An fp32 cell whose parent computes in `dtype`, or in fp32 if that is None."""

    def __init__(self, cell: Any, dtype: Any, path: str = "") -> None:
        super().__init__(cell)
        self._handed_dtype, self._path = dtype, path

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return noted_pin(self._path, as_half(self._backbone(*args, **kwargs), self._handed_dtype))


def _widened(cell: Any) -> Any:
    """Undoes any conversion within the cell. Its wrappers go too, as they would still round after each norm."""
    for place in places_in(cell):
        place.replace(unwrapped(place.cell))
    for _, inner in cell.cells_and_names():
        if is_rewritten(inner):
            inner.__class__ = type(inner).__bases__[0]
    return cell.to_float(ms.float32)


def _called_cells(path: str, cell: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(cell, (nn.CellList, getattr(nn, "CellDict", nn.CellList))):
        return [(path, cell)]
    return [each for name, child in cell._cells.items() for each in _called_cells(f"{path}.{name}", unwrapped(child))]
