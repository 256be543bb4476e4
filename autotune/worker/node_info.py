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
from autotune.core.spec import NodeFacts, TrialSpec
from autotune.worker import environment
from autotune.worker.folder import free_gb
from autotune.worker.placement import Placement

_ABSOLUTE_PATH = re.compile(r"/[^{}*?:,\n]+")
_CANN_HOMES = ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH")
_USUAL_CANN = (Path("/usr/local/Ascend/cann"), Path("/usr/local/Ascend/ascend-toolkit/latest"))


def inspect_node(spec: TrialSpec | None, place: Placement = Placement()) -> NodeFacts:  # noqa: B008 (it is frozen)
    """The resources are the engine's to fill in: it knows which were declared."""
    env = {**environment.inherited(place), **(spec.env if spec else {})}
    versions = {"autotune": autotune.__version__, "machine": platform.machine(), **chip_of(env), **_cann(env)}
    argv, workdir = (spec.argv, spec.workdir) if spec else ((), Path())
    versions |= trainer_versions(argv, workdir, env) | (_revision(workdir, env) if spec else {})
    problems = start_problems(spec, place) if spec else ()
    return NodeFacts(place.node, {}, versions, problems, tuple(_warnings(spec, env, versions)))


def start_problems(spec: TrialSpec, place: Placement = Placement()) -> tuple[str, ...]:  # noqa: B008 (it is frozen)
    """Why the trial's commands cannot start on this node."""
    own = environment.inherited(place)
    paths = os.pathsep.join(filter(None, (spec.env.get("PYTHONPATH"), own.get("PYTHONPATH"))))  # as in a trial
    env = {**own, **spec.env, "PYTHONPATH": paths}
    return tuple(redact(problem, secrets_in(env)) for problem in dict.fromkeys(_problems(spec, env)))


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


def _problems(spec: TrialSpec, env: Mapping[str, str]) -> Iterator[str]:
    if not spec.workdir.is_dir():
        yield f"trial.workdir, {spec.workdir}, is not a folder here"
        return
    commands = {"trial.command": spec.argv, "trial.evaluate.command": spec.evaluation.argv if spec.evaluation else ()}
    to_come = [spec.folder / name for name in spec.files]
    for key, argv in commands.items():
        yield from (f"{key} {problem}" for problem in (start.missing(argv, env, spec.workdir, to_come) if argv else ()))
    nearest = next(folder for folder in (spec.folder, *spec.folder.parents) if folder.exists())
    if not os.access(nearest, os.W_OK):
        yield f"the trial's folder cannot be made: {nearest} is not writable"


def _warnings(spec: TrialSpec | None, env: Mapping[str, str], versions: Mapping[str, str]) -> Iterator[str]:
    raylet = environment.raylet_pid()
    if raylet and os.geteuid() and os.nice(0) > os.getpriority(os.PRIO_PROCESS, raylet):
        yield f"trainers will run at nice {os.nice(0)}: set RAY_worker_niceness=0 before Ray starts on this node"
    if "CANN" in versions and not any(map(env.get, _CANN_HOMES)):
        yield "CANN is installed but not in the environment: source its set_env.sh before Ray or autotune starts"
    if spec and spec.min_free_gb and (free := free_gb(spec.folder)) < spec.min_free_gb:
        yield f"trials will pause: {free:.1f} GB are free, and budget.min_free_gb is {spec.min_free_gb:g}"
    # A warning only: it may be an output, which the trainer makes.
    words = (word.rpartition("=")[2] for word in (spec.argv[1:] if spec else ()))
    for path in (Path(word) for word in words if _ABSOLUTE_PATH.fullmatch(word)):
        if spec and not path.is_relative_to(spec.folder) and not os.path.exists(path):  # noqa: PTH110 (never raises)
            yield redact(f"trial.command names {path}, which does not exist here", secrets_in(env))
