"""Builders for specs around small real trainers, and a view of the processes that they leave."""

import os
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import psutil

from autotune.core.events import LogPatterns
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.spec import LaunchSpec, ReadSpec, TrialSpec
from autotune.core.trial import Plan, Purpose
from autotune.worker import Placement, run_trial
from tests.support.project import is_alive

PATTERNS = LogPatterns(step=r"step (\d+)", loss=r"loss (\S+)", metric=r"accuracy (\S+)")
PLAN = Plan(Recipe({}), 7, Purpose.BASELINE, "a test")

PRELUDE = """
import os, sys, time
def train(last=20, accuracy=0.9, first=1, pause=0, file=None):
    for step in range(first, last + 1):
        print(f"step {step} loss {2 / step**0.5:.4f}", file=file, flush=bool(file))
        time.sleep(pause)
    if accuracy is not None:
        print("accuracy", accuracy, file=file, flush=bool(file))
def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""

# Five ranks, each harder to end than the last. Each leaves a file named after its process id.
STUBBORN_RANKS = """
import signal
os.makedirs("pids", exist_ok=True)
for kind in ("plain", "deaf", "setsid", "deaf setsid", "deaf setsid daemon"):
    if os.fork() == 0:
        if "deaf" in kind:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if "setsid" in kind:
            os.setsid()
        if "daemon" in kind and os.fork():
            os._exit(0)
        open(f"pids/{os.getpid()}", "w").close()
        os.execve("/bin/sleep", ["sleep", "300"], {} if "daemon" in kind else os.environ)
while len(os.listdir("pids")) < 5:
    time.sleep(0.01)
"""


def spec_for(folder, *code, args=(), number=0, **fields):
    """A trial of a Python script made of `code`, which may call the functions of PRELUDE."""
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / f"train{number}.py"
    script.write_text(PRELUDE + "\n".join(map(textwrap.dedent, code)))
    argv = (sys.executable, "-S", str(script), *args)
    launch = LaunchSpec(folder / "run" / "trials" / str(number), argv, folder, seed=7)
    spec = TrialSpec(number, PLAN, Reference("accuracy", "max", (0.9,), 0.01), launch, ReadSpec(PATTERNS), steps=20)
    return changed(spec, **fields)


def changed(spec, **fields):
    """The spec with these fields replaced, in whichever of its parts they are."""
    for name in ("launch", "read", "stop"):
        part = getattr(spec, name)
        fields[name] = replace(part, **{key: fields.pop(key) for key in vars(part) if key in fields})
    return replace(spec, **fields)


def run(spec, cancelled=lambda: False, news=None, **place):
    place.setdefault("node", str(spec.launch.workdir))  # so that no test waits for the cards of another
    return run_trial(spec, ([] if news is None else news).append, cancelled, Placement(**place))


def ranks(folder):
    return [int(path.name) for path in folder.glob("pids/*")]


def living(pids):
    return list(filter(is_alive, pids))


def working_in(folder):
    return living(process.pid for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder))


def supervisor_of(spec):
    (process,) = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("AUTOTUNE_SUPERVISOR") == str(spec.launch.folder / "train.log")
    ]
    return process


def path_with_our_python():
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
