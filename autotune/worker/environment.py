"""The variables that a trainer sees: the node's own, as in a shell there, and the few that we set."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from autotune.values.placeholders import fill
from autotune.values.spec import MASKS, TrialSpec
from autotune.worker.folder import NodeFolder
from autotune.worker.leftovers import environment_of
from autotune.worker.placement import HCCL_PORTS, Placement

KIT = Path(__file__).resolve().parents[1] / "kit"

# MindSpore's cache misses some changes to a script, so a shared one could hand a trial another recipe's graph.
_CACHES = ("MS_COMPILER_CACHE_PATH", "ASCEND_CACHE_PATH", "ACL_OP_COMPILER_CACHE_DIR")
_SET_BY_RAY = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT", "SPT_NOENV")
# Left by whatever started this node. A trainer would take itself for that rank, and keep quiet.
_OUTER_RANK = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def raylet_pid() -> int | None:
    """Inside a Ray worker, the process that stands for its node."""
    pid = os.environ.get("RAY_RAYLET_PID", "")
    return int(pid) if pid.isdigit() else None


def inherited(place: Placement) -> dict[str, str]:
    env = dict(os.environ if place.environ is None else place.environ)
    if place.environ is None and (raylet := raylet_pid()):
        env = {name: value for name, value in env.items() if name not in _SET_BY_RAY}
        env.update((name, value) for name, value in environment_of(raylet).items() if name in _SET_BY_RAY)
    return {
        name: value
        for name, value in env.items()
        if not name.startswith("RAY_") and (name not in _OUTER_RANK or value == "0")
    }


def placeholders(spec: TrialSpec, place: Placement, port: int) -> dict[str, object]:
    folder = NodeFolder(spec.folder)
    return {
        "config": spec.folder / (spec.config_name or ""),
        "dir": folder.path,
        "out": folder.out,
        "devices": max(1, int(spec.request.resources.get(spec.request.device, 1))),
        "port": port,
        "seed": spec.plan.seed or 0,
        "node_rank": place.node_rank,
        "master_addr": place.master_addr,
    }


def variables(spec: TrialSpec, place: Placement, port: int, base: Mapping[str, str]) -> dict[str, str]:
    """What we set on top of `base`. The target's own variables win, except over the cards that were granted."""
    folder = NodeFolder(spec.folder, place.node_rank)
    env = {"PYTHONUNBUFFERED": "1", "HCCL_IF_BASE_PORT": str(port - HCCL_PORTS)}
    if base.get("HCCL_HOST_SOCKET_PORT_RANGE", "auto") != "auto":  # it would override the base port
        env["HCCL_HOST_SOCKET_PORT_RANGE"] = f"{port - HCCL_PORTS}-{port - 1}"
    env.update(dict.fromkeys(_CACHES, str(folder.cache)))
    if spec.request.device == "CPU":
        env.update(dict.fromkeys(MASKS.values(), ""))
    values = placeholders(spec, place, port)
    env.update({name: fill(value, values) for name, value in spec.env.items()})
    if place.cards and spec.request.device in MASKS:
        env[MASKS[spec.request.device]] = ",".join(place.ascending_cards)
    # Extended, never replaced: CANN's Python packages are on the node's.
    paths = (str(KIT), env.get("PYTHONPATH"), base.get("PYTHONPATH"))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "AUTOTUNE_EVENTS": str(folder.events)}
