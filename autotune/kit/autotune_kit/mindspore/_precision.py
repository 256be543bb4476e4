"""The amp level, and the pins that follow it: MindSpore drops without a word a pin that is made too early."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._pins import resolve
from autotune_kit.mindspore._cells import Networks, Wrapper, cells_of, half_dtype, is_rewritten, sites, unwrapped

LEVELS = ("O0", "O1", "O2", "O3", "auto")
DTYPES = {"fp16": ms.float16, "bf16": ms.bfloat16}

called_pins: set[str] = set()  # by path: those that have run, or that are part of a compiled graph


def convert(network: Any, level: str, dtype: Any) -> Any:
    """In place. What it returns gives its outputs in fp32."""
    if level == "O0":
        return network
    if level == "O1":  # not MindSpore's own, which needs every cell's source and writes its copies into the folder
        return Output32(_narrowed(network, tuple(amp.get_white_list()), dtype))
    if level == "auto":
        options = {} if dtype == ms.float16 else {"dtype": dtype}  # older releases have no such argument
        return Output32(amp.auto_mixed_precision(network, level, **options))
    network.to_float(dtype)
    for site in sites(network):
        if level == "O2" and issubclass(type(site.cell), tuple(amp.get_black_list())):
            site.replace(Pinned(site.cell.to_float(ms.float32), dtype))
    return Output32(network)


def level_of(networks: Networks) -> str:
    """Cells that were cast by hand count as the level that they come nearest to."""
    cells = [cell for network in networks.values() for _, cell in network.cells_and_names()]
    if any(vars(cell).get("amp_strategy") for cell in cells):
        return "auto"
    halves = [cell for cell in cells if half_dtype(cell)]
    if all(isinstance(cell, (Operator, *amp.get_white_list())) for cell in halves):
        return "O1" if halves or any(map(is_rewritten, cells)) else "O0"
    return "O3" if any(isinstance(cell, tuple(amp.get_black_list())) for cell in halves) else "O2"


def matching(networks: Networks, pins: Sequence[str]) -> dict[str, Any]:
    """The cells that `fp32_ops` stands for, by path. A list of cells is never called, so its members stand for it."""
    cells = {path: unwrapped(cell) for path, cell in cells_of(networks).items()}
    return dict(member for path in resolve(pins, cells) for member in _callable(path, cells[path]))


def pin(networks: Networks, cells: dict[str, Any]) -> None:
    """After the conversion. `cells` are those that `matching` gave."""
    paths = {id(widen(cell)): path for path, cell in cells.items()}
    for network in networks.values():
        if id(unwrapped(network)) in paths:
            called_pins.add(paths[id(unwrapped(network))])  # no parent of its own calls it
        for site in list(sites(network)):
            cell = unwrapped(site.cell)
            if id(cell) in paths:
                site.replace(Pinned(cell, half_dtype(site.parent), paths[id(cell)]))


def widen(cell: Any) -> Any:
    """Undoes any conversion within the cell. Its wrappers go too, as they would still round after each norm."""
    for site in sites(cell):
        site.replace(unwrapped(site.cell))
    for _, inner in cell.cells_and_names():
        if is_rewritten(inner):
            inner.__class__ = type(inner).__bases__[0]
    return cell.to_float(ms.float32)


def _narrowed(cell: Any, listed: tuple[type, ...], dtype: Any) -> Any:
    if getattr(cell, "fp32", False) or isinstance(cell, Wrapper):  # a shared cell comes twice
        return cell
    if issubclass(type(cell), listed):
        return Output32(cell.to_float(dtype))
    for site in [site for site in sites(cell) if site.parent is cell]:
        site.replace(_narrowed(site.cell, listed, dtype))
    for name, operator in list(vars(cell).items()):
        if isinstance(operator, listed):
            delattr(cell, name)
            setattr(cell, name, Output32(Operator(operator).to_float(dtype)))
    return cell


def _callable(path: str, cell: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(cell, (nn.CellList, getattr(nn, "CellDict", nn.CellList))):
        return [(path, cell)]
    return [each for name, child in cell._cells.items() for each in _callable(f"{path}.{name}", unwrapped(child))]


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


_note_call = ops.constexpr(lambda path: called_pins.add(path), name="note_call", reuse_result=False)


class Pinned(Wrapper):
    """An fp32 cell whose parent computes in `dtype`, or in fp32 if that is None."""

    def __init__(self, cell: Any, dtype: Any, path: str = "") -> None:
        super().__init__(cell)
        self._handed_dtype, self._path = dtype, path

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        if self._path:
            _note_call(self._path)
        output = self._backbone(*args, **kwargs)
        return output if self._handed_dtype is None else hand_back(output, self._handed_dtype)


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
