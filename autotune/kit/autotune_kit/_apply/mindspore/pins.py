"""Keeps cells and operators in fp32, or moves them to the CPU."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import mindspore as ms
from mindspore import mint, nn, ops

from autotune_kit._apply.entries import matches_module, module_pins, nearest_names
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.mindspore.cells import (
    CellWrapper,
    Networks,
    cells_of,
    half_dtype,
    is_rewritten,
    places_in,
    unwrapped,
)
from autotune_kit._apply.mindspore.cpu import OnCpu
from autotune_kit._apply.mindspore.fp32 import as_half, begin_fp32, end_fp32, in_fp32
from autotune_kit._apply.mindspore.hooks import SHARDED, is_sharded, on_first_networks, put
from autotune_kit._apply.patcher import Patcher

_pin_listeners: list[Patcher] = []


def apply_pins(patcher: Patcher, knobs: Knobs) -> None:
    """Cells are pinned where the script first asks for gradients, as a later amp conversion would undo a pin."""

    def pin_networks(networks: Networks) -> None:
        pin_held_operators(patcher, knobs, networks)
        if knobs.module_pins and (is_sharded() or not networks):
            patcher.unsupported(["fp32_ops", "cpu_ops"], SHARDED if networks else "the loss function names no network")
            return
        cells, moved = (matching_cells(networks, pins) for pins in (knobs.module_pins, module_pins(knobs.cpu_ops)))
        pin_cells(networks, cells)
        for path, cell in moved.items():
            put(patcher, cell, "construct", _moved_call(cell.construct, path))
        patcher.note("pinned", {**cells, **moved})
        patcher.note("moved", moved)

    pin_functions(patcher, knobs)
    listen_to_pins(patcher)
    on_first_networks(patcher, pin_networks)


def listen_to_pins(patcher: Patcher) -> None:
    _pin_listeners.append(patcher)
    patcher.undo.callback(_pin_listeners.pop)


@ops.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def _note_pin(pin: str) -> None:
    for patcher in _pin_listeners[-1:]:
        patcher.note("ran", pin)


def noted_pin(pin: str, result: Any) -> Any:
    """Tells a study that a pin gave this result: at each call in PyNative mode, and as a graph is compiled."""
    _note_pin(pin)
    return result


def pin_functions(patcher: Patcher, knobs: Knobs) -> None:
    """A graph has its own table of the tensors' methods, so those are pinned only in PyNative mode."""
    owners = (ops, ops.functional, mint, mint.nn.functional, ms.Tensor)
    for pin in knobs.operator_pins:
        name = pin[len("op:") :]
        if not any(_folded(name) in map(_folded, dir(owner)) for owner in owners):
            raise PinError(f"fp32_ops: {pin!r} names no operator. The nearest are: {nearest_names(name, dir(ops))}")
        for owner in owners:
            if name.islower() and callable(getattr(owner, name, None)):
                put(patcher, owner, name, _pinned_call(getattr(owner, name), pin, knobs))


def pin_held_operators(patcher: Patcher, knobs: Knobs, networks: Networks) -> None:
    """Pins the primitives that cells hold as attributes."""
    pins = {_folded(pin[len("op:") :]): pin for pin in knobs.operator_pins}
    for cell in (cell for network in networks.values() for _, cell in network.cells_and_names()):
        for name, held in list(vars(cell).items()):
            pin = pins.get(_folded(held.name)) if isinstance(held, ops.Primitive) else None
            if pin:
                put(patcher, cell, name, _pinned_call(held, pin, knobs))


def _folded(name: str) -> str:
    """`log_softmax` and `LogSoftmax` are the same operator."""
    return name.replace("_", "").lower()


def _pinned_call(operator: Callable[..., Any], pin: str, knobs: Knobs) -> Callable[..., Any]:
    function = _moved_call(operator, pin) if pin in knobs.cpu_ops else operator

    def pinned(*args: Any, **kwargs: Any) -> Any:
        half = begin_fp32(*args)
        return noted_pin(pin, end_fp32(in_fp32(function, *args, **kwargs), half))

    return pinned


def _moved_call(function: Callable[..., Any], pin: str) -> Callable[..., Any]:
    def moved(*args: Any, **kwargs: Any) -> Any:
        with OnCpu():
            return noted_pin(pin, function(*args, **kwargs))

    return moved


def matching_cells(networks: Networks, pins: Sequence[str]) -> dict[str, Any]:
    """Returns the outermost cells that the pins name, by path. A list is never called, so its members stand for it."""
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
    for place in [place for network in networks.values() for place in places_in(network)]:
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
