"""A network's cells by the paths that its author gave them, whatever mixed precision has wrapped around them."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, NamedTuple

import mindspore as ms
from mindspore import nn

Networks = Mapping[str, Any]  # outermost cells, by the prefix of their paths; the main one has none


class Site(NamedTuple):
    path: str
    parent: Any
    name: str
    cell: Any  # with its wrappers

    def replace(self, cell: Any) -> None:
        """Not by `setattr`, which would rename the weights."""
        self.parent._cells[self.name] = cell
        if isinstance(self.parent, nn.SequentialCell):
            self.parent.cell_list = list(self.parent._cells.values())


class Wrapper(nn.Cell):  # type: ignore[misc]
    def __init__(self, cell: Any) -> None:
        super().__init__(auto_prefix=False)  # weights keep their names, and checkpoints still load
        self._backbone = cell
        if hasattr(self, "_get_attr_from_cell"):
            self._get_attr_from_cell(cell)  # its jit config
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
    """Without our wrappers, MindSpore's, or the copies of those that training repos keep."""
    while isinstance(cell, Wrapper) or type(cell).__name__.lstrip("_").startswith("OutputTo"):
        (cell,) = cell._cells.values()
    return cell


def is_with_loss(cell: Any) -> bool:
    """`nn.WithLossCell`, or one of the classes that are written after it."""
    return set(cell._cells) == {"_backbone", "_loss_fn"}


def sites(cell: Any, path: str = "") -> Iterator[Site]:
    """Parents first. Unlike `cells_and_names`, it gives every place of a shared cell."""
    parent = unwrapped(cell)
    for name, child in list(parent._cells.items()):
        if child is None or child is parent:
            continue
        if name == "_backbone" and is_with_loss(parent):
            yield from sites(child, path)
        else:
            site = Site(f"{path}.{name}" if path else name, parent, name, child)
            yield site
            yield from sites(child, site.path)


def cells_of(networks: Networks) -> dict[str, Any]:
    """With their wrappers."""
    cells = dict(networks)
    for prefix, network in networks.items():
        cells.update((site.path, site.cell) for site in sites(network, prefix))
    return cells


def half_dtype(cell: Any) -> Any:
    """The 16-bit dtype that `to_float` gave the cell, if any."""
    return ms.float16 if vars(cell).get("fp16") else ms.bfloat16 if vars(cell).get("bf16") else None


def is_rewritten(cell: Any) -> bool:
    """At O1 MindSpore gives each cell a subclass that has the casts in its source."""
    return bool(re.fullmatch(rf"{type(cell).__bases__[0].__name__}Opt(_\d+)?", type(cell).__name__))


def class_name(cell: Any) -> str:
    cell = unwrapped(cell)
    return str((type(cell).__bases__[0] if is_rewritten(cell) else type(cell)).__name__)
