"""What this node has, and whether a target's command can run on it. It uses no card and imports no framework."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import autotune
from autotune.values.placeholders import PLACEHOLDER
from autotune.values.spec import NodeFacts, TrialSpec
from autotune.worker import environment
from autotune.worker.folder import free_gb
from autotune.worker.placement import Placement
from autotune.worker.secrets import redact

_PATIENCE_SECONDS = 20
_PYTHON = re.compile(r"python[\d.]*")
_SCRIPT = re.compile(r"[^\s=-][^\s=]*\.(?:py|sh)")
_ABSOLUTE_PATH = re.compile(r"/[^{}*?:,\n]+")
_CANN_HOMES = ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH")
_USUAL_CANN = Path("/usr/local/Ascend/ascend-toolkit/latest")

# Run by the trainer's interpreter, which may be too old for importlib.metadata.
_LIST_PACKAGES = r"""
import json, os, re, sys
found = {"python": "%d.%d.%d" % sys.version_info[:3]}
names = "mindspore|mindspore_ascend|mindspore_gpu|mindformers|torch|torch_npu|transformers|deepspeed"
wanted = r"(%s)-([^-]+?)(-py.*)?\.(dist|egg)-info$" % names
for folder in filter(os.path.isdir, sys.path):
    for match in filter(None, map(re.compile(wanted).match, sorted(os.listdir(folder)))):
        found.setdefault(match.group(1), match.group(2))
print(json.dumps(found))
"""


def inspect_node(spec: TrialSpec | None, place: Placement = Placement()) -> NodeFacts:  # noqa: B008 (it is frozen)
    """The resources are the engine's to fill in: it knows which were declared."""
    env = {**environment.inherited(place), **(spec.env if spec else {})}
    versions = {"autotune": autotune.__version__, "machine": platform.machine(), **_chip(env), **_cann(env)}
    versions |= _frameworks(spec, env) | (_revision(spec.workdir, env) if spec else {})
    problems = tuple(redact(problem, env) for problem in dict.fromkeys(_problems(spec, env))) if spec else ()
    return NodeFacts(place.node, {}, versions, problems, tuple(_warnings(spec, env, versions)))


def _output(argv: Sequence[str], env: Mapping[str, str]) -> str:
    """Nothing, if the program is missing or fails."""
    try:
        return subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=True,
        ).stdout.strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""


def _chip(env: Mapping[str, str]) -> dict[str, str]:
    table = _output(["npu-smi", "info"], env)
    if names := re.findall(r"^\|\s*\d+\s+(\w*[39]\d0\w*)\s*\|", table, re.MULTILINE):
        driver = re.search(r"Version:\s*(\S+)", table)
        return {"chip": ", ".join(sorted(set(names)))} | ({"driver": driver[1]} if driver else {})
    rows = _output(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], env).splitlines()
    name, _, driver_version = rows[0].rpartition(", ") if rows else ("", "", "")
    return {"chip": name, "driver": driver_version} if name else {}


def _cann(env: Mapping[str, str]) -> dict[str, str]:
    for home in (*(Path(env[name]) for name in _CANN_HOMES if env.get(name)), _USUAL_CANN):
        for path in (*sorted(home.glob("*-linux/ascend_toolkit_install.info")), home / "compiler" / "version.info"):
            text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
            if version := re.search(r"^version=(\S+)", text, re.MULTILINE | re.IGNORECASE):
                return {"CANN": version[1]}
    return {}


def _program(word: str, workdir: Path, env: Mapping[str, str]) -> str | None:
    folders = (str(workdir / folder) for folder in os.get_exec_path(env))
    return shutil.which(str(workdir / word) if "/" in word else word, path=os.pathsep.join(folders))


def _frameworks(spec: TrialSpec | None, env: Mapping[str, str]) -> dict[str, str]:
    """As the trainer's interpreter has them, which need not be ours."""
    argv, workdir = (spec.argv, spec.workdir) if spec else ((), Path())
    named = [word for word in argv if _PYTHON.fullmatch(Path(word).name)]
    beside_launcher = [str(Path(word).with_name("python")) for word in argv[:1] if "/" in word and Path(word).name]
    python = next(
        filter(None, (_program(word, workdir, env) for word in (*named, *beside_launcher, "python", "python3"))), None
    )
    listed = _output([python, "-c", _LIST_PACKAGES], env).rpartition("\n")[2] if python else ""
    return dict(json.loads(listed)) if listed.startswith('{"python"') else {}


def _revision(workdir: Path, env: Mapping[str, str]) -> dict[str, str]:
    git = ["git", "--no-optional-locks", "-C", str(workdir)]  # else `status` rewrites the user's index
    revision = _output([*git, "rev-parse", "--short=12", "HEAD"], env)
    if not revision:
        return {}
    edited = _output([*git, "status", "--porcelain", "--untracked-files=no"], env)
    return {"git": f"{revision}-dirty" if edited else revision}


def _problems(spec: TrialSpec, env: Mapping[str, str]) -> Iterator[str]:
    if not spec.workdir.is_dir():
        yield f"trial.workdir, {spec.workdir}, is not a folder here"
        return
    commands = {"trial.command": spec.argv, "trial.evaluate.command": spec.evaluation.argv if spec.evaluation else ()}
    for key, argv in commands.items():
        if argv and not PLACEHOLDER.search(argv[0]) and not _program(argv[0], spec.workdir, env):
            yield f"{key} runs {argv[0]}, which is not an executable file here" + (
                "" if "/" in argv[0] else ", on PATH"
            )
        # Only the first script: a later one may be found from wherever that one goes.
        script = next(filter(_SCRIPT.fullmatch, takewhile(lambda word: word not in ("-m", "-c"), argv)), None)
        found = script and ((spec.workdir / script).exists() or _program(script, spec.workdir, env))
        if script and script != argv[0] and not found and not PLACEHOLDER.search(script) and _runs_here(argv):
            yield f"{key} names {script}, which is not in {spec.workdir}"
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
            yield redact(f"trial.command names {path}, which does not exist here", env)


def _runs_here(argv: Sequence[str]) -> bool:
    """False for a wrapper such as `docker run`, or mpirun with `-wdir`, whose paths start elsewhere."""
    if any(word.partition("=")[0] in ("-wdir", "--wdir", "-wd") for word in argv):
        return False
    launchers = ("bash", "sh", "msrun", "torchrun", "mpirun", "mpiexec", "deepspeed", "accelerate")
    name = Path(argv[0]).name
    return name in launchers or bool(_PYTHON.fullmatch(name))
