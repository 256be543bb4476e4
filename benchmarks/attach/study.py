"""One row of the table: a plain run, a whole study, and the answer run again by each way to keep it."""

import os
import shlex
import subprocess
import sys

import yaml

import autotune
from autotune.core.recipe import show_value
from autotune.logs.files import read_curve
from autotune.worker.environment import kit_variables

COLUMNS = ("Script", "Plain", "Attached", "Answer", "Trials", "Full runs", "Confirmed", "`exec`", "`--hook`")
HEADER = f"| {' | '.join(COLUMNS)} |\n|" + " --- |" * len(COLUMNS)


def run(command, log, **variables):
    with log.open("w") as file:
        subprocess.run(command, cwd=log.parent, env=os.environ | variables, stdout=file, stderr=file, check=True)
    return log


def cli(folder, *words):
    return run([sys.executable, "-m", "autotune", *words], folder / f"{words[0]}.log")


def row(title, folder, command, script, target):
    """`command` is the one that a user would type, and `script` the file that takes the hook's import."""

    def shown(log, same_as=None):
        curve, other = (each and read_curve(each, metric=target["reference"]["metric"]) for each in (log, same_as))
        is_same = other and repr((curve.loss, curve.metric)) == repr((other.loss, other.metric))  # also for NaN
        return "The same" if is_same else f"{curve.metric[-1][1]:.3g}"

    words = shlex.split(command)
    plain = run(words, folder / "plain.log")
    probed = run(words, folder / "probed.log", **kit_variables(os.environ, {}, None), AUTOTUNE_PROBE="1")
    (folder / "target.yaml").write_text(yaml.safe_dump(target))
    result = autotune.run(folder / "target.yaml", out=folder / "study", parallel=1, engine="local")
    changes = "; ".join(f"`{change.knob}: {show_value(change.after)}`" for change in result.changes)
    cells = [title, shown(plain), shown(probed, plain), changes if result.verdict == "recovered" else result.verdict]
    cells += [str(result.cost.trials), f"{result.cost.full_runs:.1f}"]
    cells.append(", ".join(f"{each.metric:.3g}" for each in result.confirming if each.metric is not None))
    if result.verdict == "recovered":
        if "config" in target["trial"]:
            cli(folder, "export", "study", "--apply")
        executed = cli(folder, "exec", "study", "--", *words)
        cells += [shown(executed), shown(hooked(folder, words, script), executed) if script else "Not needed"]
    return f"| {' | '.join(cells)} |"


def hooked(folder, words, script):
    cli(folder, "export", "study", "--hook", "fix.py")
    script.write_text(f"import fix\n{script.read_text()}")
    return run(words, folder / "hooked.log")
