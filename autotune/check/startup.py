"""Why a target's command cannot start on this machine. No trainer is run, and no framework is imported."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune import worker
from autotune.configs import flags, shell
from autotune.configs.tree import read_text
from autotune.core.layout import TrialFolder
from autotune.core.programs import PYTHON, find_program, output_of
from autotune.stacks.launchers import TrainingCommand
from autotune.stacks.named_files import configs_named
from autotune.target import Target, render_baseline

_MOVES = {"cd", "pushd"}
_CHANGES_PATH = {"source", ".", "conda", "module", "pip", "pip3", "eval"}

# For the trainer's interpreter. After its opening imports, a script may change where modules are found.
_TRY_SCRIPT = r"""
import ast, importlib.util, os, sys
path = sys.argv[1]
sys.path[0] = os.path.dirname(os.path.realpath(path))
try:
    body = ast.parse(open(path, "rb").read()).body
except SyntaxError as error:
    body = []
    print("has a syntax error on line %s" % error.lineno)
for node in body:
    if not isinstance(node, (ast.Import, ast.ImportFrom)):
        if node is body[0] and isinstance(node, ast.Expr):
            continue
        break
    name = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
    found = importlib.util.find_spec(name)
    if not found and name != "autotune_kit":
        print("imports %s, which %s cannot find" % (name, sys.executable))
    if not found or (found.origin or "").startswith(sys.path[0] + os.sep):
        break
"""


def start_problems(target: Target) -> tuple[str, ...]:
    folder = TrialFolder(Path(tempfile.gettempdir()) / "trial")
    spec = render_baseline(target, 0, folder)
    return worker.start_problems(spec) or tuple(_of_training(target.job.training, target))


def _of_training(training: TrainingCommand, target: Target) -> Iterator[str]:
    """What the command's first word and first script do not show."""
    paths = os.pathsep.join(filter(None, (training.variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH"))))
    env, workdir = {**os.environ, **target.job.env, "PYTHONPATH": paths}, target.workdir
    place = flags.quoted_command(target.argv)
    text = "" if place is None else target.argv[place]
    if training.script:
        text = read_text(training.script)
        yield from _of_shell_script(training.script, text, env)
    programs = {command.words[0] for command in shell.commands(text)}
    program, trainer = training.words[0], training.trainer
    if training.has_variants or programs & _MOVES or not shell.is_known(program + trainer) or "{" in program + trainer:
        return
    yield from _of_configs(training, workdir)
    is_python_script = trainer.endswith(".py")
    has_own_paths = bool(programs & _CHANGES_PATH) or "PATH=" in text
    found = find_program(program, workdir, env)
    if training.in_shell and is_python_script and not (workdir / trainer).exists():
        yield f"the training script, {trainer}, is not in {workdir}"
    elif training.in_shell and not (found or has_own_paths or program.endswith(".py")):
        yield f"the launch script runs {program}, which is not on PATH"
    elif found and is_python_script and PYTHON.fullmatch(Path(program).name) and not has_own_paths:
        problems = output_of([found, "-c", _TRY_SCRIPT, trainer], env, workdir).splitlines()
        yield from (f"{trainer} {problem}" for problem in problems)


def _of_configs(training: TrainingCommand, workdir: Path) -> Iterator[str]:
    """A trainer may look a bare name up among its own configs, and a script may write the file first."""
    folders = (workdir, (workdir / training.trainer).parent)
    for file in () if training.in_shell else configs_named(training.trainer_args):
        is_path = "/" in file.path and re.fullmatch(r"[\w./+-]+", file.path) and not file.path.endswith(".json")
        if is_path and not any(os.path.lexists(folder / file.path) for folder in folders):
            yield f"the config {file.path} is not in {workdir}"


def _of_shell_script(path: Path, text: str, env: Mapping[str, str]) -> Iterator[str]:
    if "\r" in text:
        yield f"{path.name} has Windows line ends, which a shell reads as part of each line. Save it with plain ones"
    elif error := output_of(["bash", "-c", 'bash -O extglob -n "$0" 2>&1 | grep -m1 "syntax error"', str(path)], env):
        yield error
