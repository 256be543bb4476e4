"""The amp level and the pins, applied together: MindSpore drops without a word a pin made at the wrong moment."""

from __future__ import annotations

from typing import Any, Callable, Iterator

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
    dtype, pinned_ids = dtype_of(settings), {id(cell) for cell in pinned}
    if settings.level in WHOLE_TREE:
        # Not `auto_mixed_precision`, whose wrappers would still round after each norm inside a pinned block.
        _keep_fp32(network.to_float(dtype), pinned_ids, kept_classes(settings.level), dtype)
    elif settings.level == "O1":
        # Nor here: it rewrites classes, and then a pin on one cell leaks to others of its kind.
        network = _narrowed(network, pinned_ids, tuple(amp.get_white_list()), dtype)
    else:
        for cell in pinned:
            cell.to_float(ms.float32)
        options = {} if dtype == ms.float16 else {"dtype": dtype}  # older releases have no such argument
        network = amp.auto_mixed_precision(network, settings.level, **options)
    return Output32(network)


def kept_classes(level: str) -> tuple[type, ...]:
    return tuple(amp.get_black_list()) if level == "O2" else ()


def _keep_fp32(cell: Any, pinned: set[int], kept: tuple[type, ...], dtype: Any) -> Any:
    if id(cell) in pinned or isinstance(cell, kept):
        return Pinned(cell, dtype)
    return _with_children(cell, lambda child: _keep_fp32(child, pinned, kept, dtype))


def _narrowed(cell: Any, pinned: set[int], listed: tuple[type, ...], dtype: Any) -> Any:
    if id(cell) in pinned or getattr(cell, "fp32", False):
        return cell
    if issubclass(type(cell), listed):
        return Output32(cell.to_float(dtype))
    _with_children(cell, lambda child: _narrowed(child, pinned, listed, dtype))
    for name, operator in list(vars(cell).items()):
        if isinstance(operator, listed):
            delattr(cell, name)
            setattr(cell, name, Output32(Operator(operator).to_float(dtype)))
    return cell


def _with_children(parent: Any, change: Callable[[Any], Any]) -> Any:
    for name, child in list(parent._cells.items()):
        if child is not None and child is not parent and not isinstance(child, Wrapper):  # a shared cell comes twice
            parent._cells[name] = change(child)
    if isinstance(parent, nn.SequentialCell):
        parent.cell_list = list(parent._cells.values())
    return parent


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


class Pinned(Wrapper):
    def __init__(self, cell: Any, dtype: Any) -> None:
        super().__init__(cell.to_float(ms.float32))
        self._handed_dtype = dtype

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return hand_back(self._backbone(*args, **kwargs), self._handed_dtype)


class Output32(Wrapper):
    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return ops.functional.mixed_precision_cast(ms.float32, self._backbone(*args, **kwargs))


class Operator(nn.Cell):  # type: ignore[misc]
    """Only a cell can be given a precision."""

    def __init__(self, operator: Any) -> None:
        super().__init__(auto_prefix=False)
        self.operator = operator

    def construct(self, *args: Any) -> Any:
        return self.operator(*args)
