"""The amp level and the pins. MindSpore drops a pin without a word unless it is made at the right moment."""

from __future__ import annotations

from typing import Any, Iterator

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._pins import resolve
from autotune_kit._settings import Settings

LEVELS = ("O0", "O1", "O2", "O3", "auto")
WHOLE_TREE = ("O2", "O3")  # the levels that cast everything, where the others cast listed operators


def dtype_of(settings: Settings) -> Any:
    return ms.float16 if settings.half.name == "fp16" else ms.bfloat16


def sites(cell: Any, path: str = "") -> Iterator[tuple[str, Any, str, Any]]:
    """Path, parent, name and cell. Unlike `cells_and_names`, it gives every place of a shared cell."""
    for name, child in cell._cells.items():
        if child is not None and child is not cell:
            yield path + name, cell, name, child
            yield from sites(child, f"{path}{name}.")


def cells_of(network: Any) -> dict[str, Any]:
    return {"": network, **{path: cell for path, _, _, cell in sites(network)}}


def pinned_cells(network: Any, settings: Settings) -> list[Any]:
    cells = cells_of(network)
    return [member for path in resolve(settings.pins, cells) for member in _callable(cells[path])]


def convert(network: Any, settings: Settings) -> Any:
    pinned = pinned_cells(network, settings)  # now, as converting renames paths and classes
    if settings.level == "O0" or any(cell is network for cell in pinned):
        return network
    dtype = dtype_of(settings)
    if settings.level in WHOLE_TREE:
        return _cast_tree(network, pinned, settings.level, dtype)
    for cell in pinned:
        cell.to_float(ms.float32)
    options = {} if dtype == ms.float16 else {"dtype": dtype}  # older releases have no such argument
    return Output32(amp.auto_mixed_precision(network, settings.level, **options))


def _cast_tree(network: Any, pinned: list[Any], level: str, dtype: Any) -> Any:
    """What `auto_mixed_precision` does, but its wrappers would still round after each norm inside a pinned block."""
    network.to_float(dtype)
    _keep_fp32(network, {id(cell) for cell in pinned}, kept_classes(level), dtype)
    return Output32(network)


def kept_classes(level: str) -> tuple[type, ...]:
    return tuple(amp.get_black_list()) if level == "O2" else ()


def _keep_fp32(parent: Any, pinned: set[int], kept: tuple[type, ...], dtype: Any) -> None:
    for name, cell in list(parent._cells.items()):
        if cell is None or cell is parent or isinstance(cell, Pinned):
            continue
        if id(cell) in pinned or isinstance(cell, kept):
            parent._cells[name] = Pinned(cell, dtype)
        else:
            _keep_fp32(cell, pinned, kept, dtype)
    if isinstance(parent, nn.SequentialCell):
        parent.cell_list = list(parent._cells.values())


def _callable(cell: Any) -> list[Any]:
    if isinstance(cell, (nn.CellList, getattr(nn, "CellDict", nn.CellList))):
        return [member for child in cell.cells() for member in _callable(child)]
    return [cell]


def hand_back(output: Any, dtype: Any) -> Any:
    """In graph mode a caller's bare MatMul refuses fp32. A scalar, such as a loss, never meets one and stays wide."""
    if isinstance(output, (tuple, list)):
        items: tuple[Any, ...] = ()
        for item in output:
            items += (hand_back(item, dtype),)
        return items if isinstance(output, tuple) else list(items)
    if isinstance(output, ms.Tensor) and output.dtype == ms.float32 and output.ndim > 0:
        return ops.cast(output, dtype)
    return output


class Pinned(nn.Cell):
    def __init__(self, cell: Any, dtype: Any) -> None:
        super().__init__(auto_prefix=False)  # weights keep their names, and checkpoints still load
        self._backbone = cell.to_float(ms.float32)
        self._handed_dtype = dtype

    def __getattr__(self, name: str) -> Any:
        """A parent may read a pinned cell's attributes, as for tied weights."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_handed_dtype" not in self.__dict__:
                raise
            return getattr(self._backbone, name)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return hand_back(self._backbone(*args, **kwargs), self._handed_dtype)


class Output32(nn.Cell):
    def __init__(self, network: Any) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = network
        if hasattr(self, "_get_attr_from_cell"):
            self._get_attr_from_cell(network)  # its jit config

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return ops.functional.mixed_precision_cast(ms.float32, self._backbone(*args, **kwargs))
