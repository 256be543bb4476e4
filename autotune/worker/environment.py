"""How a command is started on a node: with the node's own variables, as in a shell there, and the few that we set."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.core.layout import KIT, TrialFolder
from autotune.core.placeholders import fill
from autotune.core.secrets import secrets_in, shell_word
from autotune.core.spec import EMULATE, MASKS, LaunchSpec
from autotune.worker.orphans import TRIAL_MARKER, environment_of, raylet_pid
from autotune.worker.placement import HCCL_PORTS, Placement
from autotune.worker.supervised import Invocation

_SITECUSTOMIZE_FOLDER = KIT / "autotune_kit" / "_watch" / "site"

# MindSpore's cache misses some changes to a script, so a shared one could hand a trial another recipe's graph.
# CANN's kernel cache is by operator and options, so it is left alone: filling it takes a first-generation 910 long.
GRAPH_CACHE = "MS_COMPILER_CACHE_PATH"
_SET_BY_RAY = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT", "SPT_NOENV")
# Whatever started this node may have left these. A trainer would take itself for that rank, and print nothing.
_OUTER_RANK = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
# These may have been left too, and count the whole node's cards, which a trial's mask renumbers.
_OUTER_CARDS = ("DEVICE_ID", "RANK_SIZE", "RANK_TABLE_FILE")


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


def kit_variables(base: Mapping[str, str], request: Mapping[str, object] | None, events: Path | None) -> dict[str, str]:
    """What lets any trainer import the kit, and write to `events`. With a `request`, attach gets into its process."""
    env = {"AUTOTUNE_EVENTS": str(events)} if events else {}
    paths = [str(KIT), base.get("PYTHONPATH")]  # extended, never replaced: CANN's Python packages are on the node's
    if request is not None:
        env["AUTOTUNE_ATTACH"] = json.dumps(request)
    if request is not None or EMULATE in base:
        paths.insert(0, str(_SITECUSTOMIZE_FOLDER))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def python_path(*environments: Mapping[str, str]) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, (env.get("PYTHONPATH") for env in environments)))}


@dataclass(frozen=True)
class NodeLaunch:
    """A launch on one node, once it has its cards and ports."""

    launch: LaunchSpec
    place: Placement
    port: int
    leases: Sequence[int]  # descriptors, which each command's supervisor holds too
    attach_request: Mapping[str, object] | None = None  # in place of applying `launch.attach`

    @property
    def folder(self) -> TrialFolder:
        return TrialFolder(self.launch.folder, self.place.node_rank)

    @property
    def placeholders(self) -> dict[str, object]:
        launch = self.launch
        return {
            "config": launch.folder / (launch.config_name or ""),
            "dir": launch.folder,
            "out": self.folder.out,
            "devices": max(1, int(launch.request.resources.get(launch.request.device, 1))),
            "port": self.port,
            "seed": launch.seed,
            "node_rank": self.place.node_rank,
            "master_addr": self.place.master_addr,
        }

    def training_command(self) -> Invocation:
        return self.command(self.launch.argv, self.folder.command, self.folder.log)

    def command(self, words: Sequence[str], script: Path, log: Path, **more: object) -> Invocation:
        """Fills the placeholders in `words`, with `more` beside ours, and writes a script that repeats it by hand."""
        launch, base, values = self.launch, inherited(self.place), self.placeholders | more
        argv, ours = [fill(word, values) for word in words], self._variables(base)
        env = {**base, **ours, "PWD": str(launch.workdir)}
        secrets = {**launch.secrets, **secrets_in(os.environ, env)}
        _write_script(script, argv, launch.workdir, ours, secrets, self.folder.cache)
        return Invocation(argv, launch.workdir, env, log, launch.backups, self.leases, launch.secrets)

    def _variables(self, base: Mapping[str, str]) -> dict[str, str]:
        """What we set on top of `base`. The target's own variables win, except over the cards that were granted."""
        device, port, values = self.launch.request.device, self.port, self.placeholders
        env = {"PYTHONUNBUFFERED": "1", "HCCL_IF_BASE_PORT": str(port - HCCL_PORTS)}
        if base.get("HCCL_HOST_SOCKET_PORT_RANGE", "auto") != "auto":  # it would override the base port
            env["HCCL_HOST_SOCKET_PORT_RANGE"] = f"{port - HCCL_PORTS}-{port - 1}"
        env[GRAPH_CACHE] = str(self.folder.cache)
        if device == "CPU":
            env.update(dict.fromkeys(MASKS.values(), ""))
        env.update({name: fill(value, values) for name, value in self.launch.env.items()})
        if self.place.cards and device in MASKS:
            env[MASKS[device]] = ",".join(self.place.ascending_cards)
        if device == "NPU" and values["devices"] == 1:  # on several cards, the launcher numbers its ranks
            env["DEVICE_ID"] = "0"
        knobs = self.launch.attach
        request = self.attach_request or (None if knobs is None else {"knobs": knobs.to_json()})
        return env | kit_variables(env | python_path(env, base), request, self.folder.events)


def _write_script(
    path: Path, argv: Sequence[str], workdir: Path, env: Mapping[str, str], secrets: Mapping[str, str], cache: Path
) -> None:
    """A script that reruns the command by hand. It takes each secret from the variable that `secrets` names."""
    lines = [
        "#!/bin/sh",
        "set -eu",
        f"mkdir -p {shell_word(str(cache), secrets)}",
        f"cd {shell_word(str(workdir), secrets)}",
        "exec env \\",
        f"  {TRIAL_MARKER}=by-hand \\",  # so that the kit ignores an exported recipe, as it did in the trial
        *(f"  {shlex.quote(name)}={shell_word(value, secrets)} \\" for name, value in env.items()),
        # `env` would take a program with "=" in its path for one more variable.
        "  " + " ".join(shell_word(word, secrets) for word in (*(["nice", "-n0"] if "=" in argv[0] else []), *argv)),
    ]
    path.write_bytes(os.fsencode("\n".join(lines) + "\n"))
    path.chmod(0o755)
