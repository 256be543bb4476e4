"""Commands that attach gets into, and `autotune` run on them in this process."""

import json
import shlex
import sys
from pathlib import Path

from typer.testing import CliRunner

from autotune.cli.main import app
from autotune.core.errors import AutotuneError

SQUARES = [sys.executable, str(Path(__file__).with_name("squares.py"))]


def scripted(**options):
    return [sys.executable, str(Path(__file__).with_name("attached_trainer.py")), json.dumps(options)]


def python(code, *flags):
    return [sys.executable, *flags, "-c", code]


def invoke(*words):
    """The exit status, standard output and standard error."""
    done = CliRunner().invoke(app, list(map(str, words)))
    if isinstance(done.exception, AutotuneError):
        return done.exception.exit_code, done.stdout, done.stderr + str(done.exception)
    assert isinstance(done.exception, SystemExit | None), done.exception
    return done.exit_code, done.stdout, done.stderr


def study(folder, argv, *, value=0.9, trial=None, **sections):
    """Runs a target that names only its reference and its command."""
    reference = {"metric": "acc", "mode": "max", "value": value, "tolerance": 0.03}
    trial = {"command": shlex.join(argv), "attach": True, **(trial or {})}
    target = {"reference": reference, "trial": trial}
    (folder / "target.yaml").write_text(json.dumps(target | sections))
    return invoke(
        "run", folder / "target.yaml", "--out", folder / "run", "--engine", "local", "--parallel", 1, "--json"
    )
