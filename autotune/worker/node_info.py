"""What this node has, and whether a target's command can run on it. It uses no card and imports no framework."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import autotune
from autotune.commands import start
from autotune.core.programs import output_of, trainer_versions
from autotune.core.secrets import redact, secrets_in
from autotune.core.spec import LaunchSpec, NodeFacts
from autotune.worker import environment, orphans
from autotune.worker.folder import free_gb
from autotune.worker.placement import Placement

_ABSOLUTE_PATH = re.compile(r"/[^{}*?:,\n]+")
_CANN_HOMES = ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH")
_USUAL_CANN = (Path("/usr/local/Ascend/cann"), Path("/usr/local/Ascend/ascend-toolkit/latest"))


def inspect_node(launch: LaunchSpec | None, place: Placement = Placement()) -> NodeFacts:  # noqa: B008 (it is frozen)
    """Leaves the resources empty, since only the engine knows which were declared."""
    env = {**environment.inherited(place), **(launch.env if launch else {})}
    versions = {"autotune": autotune.__version__, "machine": platform.machine(), **chip_of(env), **_cann(env)}
    argv, workdir = (launch.argv, launch.workdir) if launch else ((), Path())
    versions |= trainer_versions(argv, workdir, env) | (_revision(workdir, env) if launch else {})
    problems = start_problems(launch, place) if launch else ()
    return NodeFacts(place.node, {}, versions, problems, tuple(_warnings(launch, env, versions)))


def start_problems(launch: LaunchSpec, place: Placement = Placement()) -> tuple[str, ...]:  # noqa: B008 (it is frozen)
    """Why the trial's commands cannot start on this node."""
    own = environment.inherited(place)
    env = {**own, **launch.env, **environment.python_path(launch.env, own)}
    return tuple(redact(problem, secrets_in(env)) for problem in dict.fromkeys(_problems(launch, env)))


def chip_of(env: Mapping[str, str]) -> dict[str, str]:
    table = output_of(["npu-smi", "info"], env)
    if names := re.findall(r"^\|\s*\d+\s+(\w*[39]\d0\w*)\s*\|", table, re.MULTILINE):
        driver = re.search(r"Version:\s*(\S+)", table)
        return {"chip": ", ".join(sorted(set(names)))} | ({"driver": driver[1]} if driver else {})
    rows = output_of(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], env).splitlines()
    name, _, driver_version = rows[0].rpartition(", ") if rows else ("", "", "")
    return {"chip": name, "driver": driver_version} if name else {}


def _cann(env: Mapping[str, str]) -> dict[str, str]:
    for home in (*(Path(env[name]) for name in _CANN_HOMES if env.get(name)), *_USUAL_CANN):
        for path in (*sorted(home.glob("*-linux/ascend_toolkit_install.info")), home / "compiler" / "version.info"):
            text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
            if version := re.search(r"^version=(\S+)", text, re.MULTILINE | re.IGNORECASE):
                return {"CANN": version[1]}
    return {}


def _revision(workdir: Path, env: Mapping[str, str]) -> dict[str, str]:
    git = ["git", "--no-optional-locks", "-C", str(workdir)]  # else `status` rewrites the user's index
    revision = output_of([*git, "rev-parse", "--short=12", "HEAD"], env)
    if not revision:
        return {}
    edited = output_of([*git, "status", "--porcelain", "--untracked-files=no"], env)
    return {"git": f"{revision}-dirty" if edited else revision}


def _problems(launch: LaunchSpec, env: Mapping[str, str]) -> Iterator[str]:
    if not launch.workdir.is_dir():
        yield f"trial.workdir, {launch.workdir}, is not a folder here"
        return
    commands = {"trial.command": launch.argv}
    if launch.evaluation:
        commands["trial.evaluate.command"] = launch.evaluation.argv
    to_come = [launch.folder / name for name in launch.files]
    for key, argv in commands.items():
        yield from (f"{key} {problem}" for problem in start.missing(argv, env, launch.workdir, to_come))
    nearest = next(folder for folder in (launch.folder, *launch.folder.parents) if folder.exists())
    if not os.access(nearest, os.W_OK):
        yield f"the trial's folder cannot be made: {nearest} is not writable"


def _warnings(launch: LaunchSpec | None, env: Mapping[str, str], versions: Mapping[str, str]) -> Iterator[str]:
    raylet = orphans.raylet_pid()
    if raylet and os.geteuid() and os.nice(0) > os.getpriority(os.PRIO_PROCESS, raylet):
        yield f"trainers will run at nice {os.nice(0)}: set RAY_worker_niceness=0 before Ray starts on this node"
    if "CANN" in versions and not any(map(env.get, _CANN_HOMES)):
        yield "CANN is installed but not in the environment: source its set_env.sh before Ray or autotune starts"
    if launch and launch.min_free_gb and (free := free_gb(launch.folder)) < launch.min_free_gb:
        yield f"trials will pause: {free:.1f} GB are free, and budget.min_free_gb is {launch.min_free_gb:g}"
    # A missing path is only a warning, since it may be an output that the trainer makes.
    words = (word.rpartition("=")[2] for word in (launch.argv[1:] if launch else ()))
    for path in (Path(word) for word in words if _ABSOLUTE_PATH.fullmatch(word)):
        if launch and not path.is_relative_to(launch.folder) and not os.path.exists(path):  # noqa: PTH110 (never raises)
            yield redact(f"trial.command names {path}, which does not exist here", secrets_in(env))
