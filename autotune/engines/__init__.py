"""Where trials run: on Ray, embedded or joined, or on this machine alone.

An engine places, starts and ends trials. It knows nothing of the search or the study, and never retries.
Ray is imported only under `ray/`, which runs in processes of its own and never in the driver's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from autotune.core.errors import BadInputError
from autotune.engines.devices import this_machine
from autotune.engines.engine import Engine
from autotune.engines.local import LocalEngine

__all__ = ["Engine", "open_engine", "require_valid_choice"]


def require_valid_choice(kind: str, address: str | None, resources: Mapping[str, float] | None) -> None:
    if kind not in ("ray", "local"):
        raise BadInputError(f"--engine {kind}: choose ray or local.")
    if address and kind == "local":
        raise BadInputError("--address joins a Ray cluster, and --engine local uses none: leave one of them out.")
    if address and resources:
        raise BadInputError(
            "--resources declares this machine's devices, but with --address each node declares its own "
            "when Ray starts there: leave one of them out."
        )


def open_engine(
    kind: Literal["ray", "local"] = "ray", *, address: str | None = None, resources: Mapping[str, float] | None = None
) -> Engine:
    """A context manager: leaving it ends every trial and waits."""
    require_valid_choice(kind, address, resources)
    if kind == "local":
        return LocalEngine(this_machine(resources))
    from autotune.engines.ray.engine import RayEngine

    return RayEngine(address or this_machine(resources))
