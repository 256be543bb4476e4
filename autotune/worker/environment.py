"""The variables that a trainer sees: the node's own, as in a shell there, and the few that we set."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from autotune.core.layout import KIT
from autotune.core.placeholders import fill
from autotune.core.spec import EMULATE, MASKS, LaunchSpec
from autotune.worker.folder import NodeFolder
from autotune.worker.orphans import environment_of
from autotune.worker.placement import HCCL_PORTS, Placement

_SITECUSTOMIZE_FOLDER = KIT / "autotune_kit" / "_watch" / "site"

# MindSpore's cache misses some changes to a script, so a shared one could hand a trial another recipe's graph.
# CANN's kernel cache is by operator and options, so it is left alone: filling it takes a first-generation 910 long.
_GRAPH_CACHE = "MS_COMPILER_CACHE_PATH"
_SET_BY_RAY = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT", "SPT_NOENV")
# Left by whatever started this node. A trainer would take itself for that rank, and keep quiet.
_OUTER_RANK = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
# Likewise, but these count the whole node's cards, which a trial's mask renumbers.
_OUTER_CARDS = ("DEVICE_ID", "RANK_SIZE", "RANK_TABLE_FILE")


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
        if not name.startswith("RAY_")
        and name not in (*_OUTER_CARDS, EMULATE)
        and (name not in _OUTER_RANK or value == "0")
    }


def placeholders(launch: LaunchSpec, place: Placement, port: int) -> dict[str, object]:
    folder = NodeFolder(launch.folder)
    return {
        "config": launch.folder / (launch.config_name or ""),
        "dir": folder.path,
        "out": folder.out,
        "devices": max(1, int(launch.request.resources.get(launch.request.device, 1))),
        "port": port,
        "seed": launch.seed,
        "node_rank": place.node_rank,
        "master_addr": place.master_addr,
    }


def variables(launch: LaunchSpec, place: Placement, port: int, base: Mapping[str, str]) -> dict[str, str]:
    """What we set on top of `base`. The target's own variables win, except over the cards that were granted."""
    folder = NodeFolder(launch.folder, place.node_rank)
    env = {"PYTHONUNBUFFERED": "1", "HCCL_IF_BASE_PORT": str(port - HCCL_PORTS)}
    if base.get("HCCL_HOST_SOCKET_PORT_RANGE", "auto") != "auto":  # it would override the base port
        env["HCCL_HOST_SOCKET_PORT_RANGE"] = f"{port - HCCL_PORTS}-{port - 1}"
    env |= cache_variables(folder)
    if launch.request.device == "CPU":
        env.update(dict.fromkeys(MASKS.values(), ""))
    values = placeholders(launch, place, port)
    env.update({name: fill(value, values) for name, value in launch.env.items()})
    if place.cards and launch.request.device in MASKS:
        env[MASKS[launch.request.device]] = ",".join(place.ascending_cards)
    if launch.request.device == "NPU" and values["devices"] == 1:  # on several cards, the launcher numbers its ranks
        env["DEVICE_ID"] = "0"
    paths = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), base.get("PYTHONPATH"))))
    request = launch.replay if launch.attach is None else {"knobs": launch.attach.to_json()}
    return env | kit_variables({**env, "PYTHONPATH": paths}, request, folder.events)


def cache_variables(folder: NodeFolder) -> dict[str, str]:
    return {_GRAPH_CACHE: str(folder.cache)}


def kit_variables(base: Mapping[str, str], request: Mapping[str, object] | None, events: Path | None) -> dict[str, str]:
    """What lets any trainer import the kit, and write to `events`. With a `request`, attach gets into its process."""
    env = {"AUTOTUNE_EVENTS": str(events)} if events else {}
    paths = [str(KIT), base.get("PYTHONPATH")]  # extended, never replaced: CANN's Python packages are on the node's
    if request is not None:
        env["AUTOTUNE_ATTACH"] = json.dumps(request)
    if request is not None or EMULATE in base:
        paths.insert(0, str(_SITECUSTOMIZE_FOLDER))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
