"""What the user told `autotune init`. All that is left out is worked out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Wishes:
    config: Path | None = None
    logs: Sequence[Path] = ()
    reference_config: Path | None = None
    reference_devices: int | None = None
    metric: str | None = None
    mode: str | None = None
    take: str = "last"
    values: Sequence[float] = ()
    tolerance: str | None = None
    stack: str | None = None
    command: str | None = None
    workdir: Path | None = None
    resources: Mapping[str, float] | None = None
    name: str | None = None
