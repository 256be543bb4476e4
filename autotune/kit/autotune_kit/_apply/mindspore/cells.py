"""A network's cells by the paths that its author gave them, whatever mixed precision has wrapped around them."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, NamedTuple

from mindspore import amp, nn
from mindspore.common.dtype import bfloat16, float16

Networks = Mapping[str, Any]  # outermost cells, by the prefix of their paths; the main one has none


class CellPlace(NamedTuple):
    path: str
    parent: Any
    name: str
    cell: Any  # with its wrappers

    def replace(self, cell: Any) -> None:
        """Puts another cell in this place. `setattr` is avoided, as it would rename the weights."""
        self.parent._cells[self.name] = cell
        if isinstance(self.parent, nn.SequentialCell):
            self.parent.cell_list = list(self.parent._cells.values())


class CellWrapper(nn.Cell):  # type: ignore[misc]
    def __init__(self, cell: Any) -> None:
        super().__init__(auto_prefix=False)  # The weights keep their names, so checkpoints still load.
        self._backbone = cell
        if hasattr(self, "_get_attr_from_cell"):
            self._get_attr_from_cell(cell)  # This copies its jit config.
        self._is_whole = True

    def __getattr__(self, name: str) -> Any:
        """A parent may read a wrapped cell's attributes, as for tied weights."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_is_whole" not in vars(self):
                raise
            return getattr(self._backbone, name)


def unwrapped(cell: Any) -> Any:
    """Returns the cell inside our wrappers, MindSpore's, and the copies of those that training repos keep."""
    while isinstance(cell, CellWrapper) or type(cell).__name__.lstrip("_").startswith("OutputTo"):
        (cell,) = cell._cells.values()
    return cell


def is_with_loss(cell: Any) -> bool:
    """Whether it is `nn.WithLossCell`, or a class that is modelled on it."""
    return set(cell._cells) == {"_backbone", "_loss_fn"}


def places_in(cell: Any, path: str = "") -> Iterator[CellPlace]:
    """Yields the cells within, parents first. Unlike `cells_and_names`, it yields every place of a shared cell."""
    parent = unwrapped(cell)
    for name, child in list(parent._cells.items()):
        if child is None or child is parent:
            continue
        if name == "_backbone" and is_with_loss(parent):
            yield from places_in(child, path)
        else:
            place = CellPlace(f"{path}.{name}" if path else name, parent, name, child)
            yield place
            yield from places_in(child, place.path)


def cells_of(networks: Networks) -> dict[str, Any]:
    """Returns every cell by its path, with its wrappers still around it."""
    cells = dict(networks)
    for prefix, network in networks.items():
        cells.update((place.path, place.cell) for place in places_in(network, prefix))
    return cells


def half_dtype(cell: Any) -> Any:
    """Returns the 16-bit dtype that `to_float` gave the cell, if any."""
    return float16 if vars(cell).get("fp16") else bfloat16 if vars(cell).get("bf16") else None


def is_rewritten(cell: Any) -> bool:
    """At O1 MindSpore gives each cell a subclass that has the casts in its source."""
    return bool(re.fullmatch(rf"{type(cell).__bases__[0].__name__}Opt(_\d+)?", type(cell).__name__))


def level_of(networks: Networks) -> str:
    """Returns the amp level that the cells show. Cells that were cast by hand count as the nearest level."""
    cells = [cell for network in networks.values() for _, cell in network.cells_and_names()]
    if any(vars(cell).get("amp_strategy") for cell in cells):
        return "auto"
    halves = [cell for cell in cells if half_dtype(cell)]
    if all(isinstance(cell, tuple(amp.get_white_list())) for cell in halves):
        return "O1" if halves or any(map(is_rewritten, cells)) else "O0"
    return "O3" if any(isinstance(cell, tuple(amp.get_black_list())) for cell in halves) else "O2"
