"""Why a command cannot start on this machine. No trainer is run, and no framework is imported."""

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from autotune.commands import flags, shell
from autotune.commands.training import LAUNCHERS, TrainingCommand
from autotune.core.programs import PYTHON, find_program, output_of

_CHANGES_PATH = {"source", ".", "conda", "module", "pip", "pip3", "eval"}

# This imports neither the module nor its packages.
_FIND_MODULE = r"""
import importlib.machinery, importlib.util, sys
top, *rest = sys.argv[1].split(".")
found = importlib.util.find_spec(top)
for name in rest:
    found = found and importlib.machinery.PathFinder.find_spec(name, list(found.submodule_search_locations))
print("found" if found else "missing")
"""
# The trainer's interpreter runs this. After its opening imports, a script may change where modules are found.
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


def missing(
    argv: Sequence[str], env: Mapping[str, str], workdir: Path, to_come: Collection[Path] = ()
) -> Iterator[str]:
    """The program, module or script that is certainly not there. The files `to_come` are written before it starts."""
    name, command = Path(argv[0]).name, TrainingCommand(tuple(argv))
    if not (program := find_program(argv[0], workdir, env)):
        if "{" not in argv[0]:
            yield f"runs {argv[0]}, which is not an executable file here" + ("" if "/" in argv[0] else ", on PATH")
        return
    runs_module = PYTHON.fullmatch(name) and argv[2:] and argv[1] == "-m"
    if runs_module and output_of([program, "-c", _FIND_MODULE, argv[2]], env, workdir) == "missing":
        yield f"names the module {argv[2]}, which {program} cannot find"
    # Under a wrapper such as `docker run`, or mpirun with `-wdir`, paths start elsewhere.
    starts_here = name in (*LAUNCHERS, *flags.SHELLS) or PYTHON.fullmatch(name)
    moves = any(re.match(r"(-c|--?wd(ir)?)(=|$)", word) for word in argv[: command.entry])
    script, path = command.trainer, workdir / command.trainer
    is_found = path in to_come or os.path.exists(path) or find_program(script, workdir, env)  # noqa: PTH110
    if starts_here and not (moves or is_found) and re.fullmatch(r"[^\s={]+\.(py|sh)", script):
        close = difflib.get_close_matches(path.name, [file.name for file in path.parent.glob("*.*")], 1, 0.8)
        yield f"names {script}, which is not in {workdir}" + "".join(f". Did you mean {file}?" for file in close)


def faults(training: TrainingCommand, env: Mapping[str, str], workdir: Path) -> Iterator[str]:
    """What reading the launch script and the training script shows. It may be wrong, so it never stops a study."""
    if training.script and "\r" in training.text:
        yield f"{training.script.name} has Windows line ends, which a shell reads as part of each line. Use plain ones"
    elif training.script:
        parse = 'bash -O extglob -n "$0" 2>&1 | grep -m1 "syntax error"'
        yield from output_of(["bash", "-c", parse, str(training.script)], env).splitlines()
    programs = {command.words[0] for command in shell.commands(training.text)}
    program, trainer = training.words[0], training.trainer
    if training.has_variants or programs & {"cd", "pushd"} or re.search(r"[${]", program + trainer):
        return
    # A trainer may look a bare name up among its own configs, and a script may write the file first.
    for file in () if training.in_shell else training.configs:
        is_path = re.fullmatch(r"[\w.+-]*/[\w./+-]+(?<!\.json)", file)
        if is_path and not any((folder / file).exists() for folder in (workdir, (workdir / trainer).parent)):
            yield f"the config {file} is not in {workdir}"
    has_own_paths = bool(programs & _CHANGES_PATH) or "PATH=" in training.text
    found = find_program(program, workdir, env)
    if training.in_shell and training.runs_python_file and not (workdir / trainer).exists():
        yield f"the training script, {trainer}, is not in {workdir}"
    elif training.in_shell and not (found or has_own_paths or program.endswith(".py")):
        yield f"the launch script runs {program}, which is not on PATH"
    elif found and training.runs_python_file and PYTHON.fullmatch(Path(program).name) and not has_own_paths:
        problems = output_of([found, "-c", _TRY_SCRIPT, trainer], env, workdir).splitlines()
        yield from (f"{trainer} {problem}" for problem in problems)
