"""Numbers on their way from the device. Each is handed on once it has arrived, so nothing waits for it."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable

import torch


class Readings:
    def __init__(self) -> None:
        self._pending: deque[tuple[list[Any], dict[str, Any], Callable[..., None]]] = deque()

    def add(self, values: dict[str, Any], deliver: Callable[..., None]) -> None:
        """`deliver` gets the values as keywords, in the order of the calls."""
        events: list[Any] = []
        self._pending.append((events, {name: _on_host(value, events) for name, value in values.items()}, deliver))
        while self._pending and all(event.query() for event in self._pending[0][0]):
            self._deliver()

    def flush(self) -> None:
        while self._pending:
            for event in self._pending[0][0]:
                event.synchronize()
            self._deliver()

    def _deliver(self) -> None:
        _, values, deliver = self._pending.popleft()
        deliver(**{name: None if value is None else float(value) for name, value in values.items()})


def _on_host(value: Any, events: list[Any]) -> Any:
    if not torch.is_tensor(value) or value.device.type not in ("cuda", "npu"):
        return value if value is None else float(value)
    copy = torch.empty_like(value, device="cpu").pin_memory().copy_(value, non_blocking=True)
    events.append(getattr(torch, value.device.type).current_stream(value.device).record_event())
    return copy
