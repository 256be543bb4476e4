"""Converts a network to an amp level, for a script that leaves this to `prepare`."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._apply.mindspore.cells import CellWrapper, places_in
from autotune_kit._apply.mindspore.module_pins import Fp32Cell


def convert(network: Any, level: str, dtype: Any) -> Any:
    """Converts the network in place, and returns a cell that gives its outputs in fp32."""
    if level == "O0":
        return network
    if level == "O1":  # MindSpore's own O1 needs every cell's source, and writes its copies into the folder.
        return Output32(_narrowed(network, tuple(amp.get_white_list()), dtype))
    if level == "auto":
        options = {} if dtype == ms.float16 else {"dtype": dtype}  # older releases have no such argument
        return Output32(amp.auto_mixed_precision(network, level, **options))
    network.to_float(dtype)
    for place in places_in(network):
        if level == "O2" and issubclass(type(place.cell), tuple(amp.get_black_list())):
            place.replace(Fp32Cell(place.cell.to_float(ms.float32), dtype))
    return Output32(network)


def _narrowed(cell: Any, listed: tuple[type, ...], dtype: Any) -> Any:
    if getattr(cell, "fp32", False) or isinstance(cell, CellWrapper):  # a shared cell comes twice
        return cell
    if issubclass(type(cell), listed):
        return Output32(cell.to_float(dtype))
    for place in [place for place in places_in(cell) if place.parent is cell]:
        place.replace(_narrowed(place.cell, listed, dtype))
    for name, operator in list(vars(cell).items()):
        if isinstance(operator, listed):
            delattr(cell, name)
            setattr(cell, name, Output32(OperatorCell(operator).to_float(dtype)))
    return cell


class Output32(CellWrapper):
    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return ops.functional.mixed_precision_cast(ms.float32, self._backbone(*args, **kwargs))


class OperatorCell(nn.Cell):  # type: ignore[misc]
    """Only a cell can be given a precision."""

    def __init__(self, operator: Any) -> None:
        super().__init__(auto_prefix=False)
        self.operator = operator

    def construct(self, *args: Any) -> Any:
        return self.operator(*args)
