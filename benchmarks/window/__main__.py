"""Whole studies on a window: `python -m benchmarks.window [JOB ...] [--mistakes]`"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

import autotune
from autotune.core.recipe import show_value

JOBS, WINDOW = ("temperature", "half-weights"), (11_500, 13_000)
TOLERANCE = "5%"
COLUMNS = ("Job", "Window", "Answer", "Trials", "Full runs", "Errors", "Last loss: fp32", "fp16", "Cured", "Continues")
MISTAKES = {
    "No checkpoint": "",
    "No optimizer state": "--resume {checkpoint} --load model schedule scaler",
    "No schedule": "--resume {checkpoint} --load model optimizer scaler",
    "No loss scale": "--resume {checkpoint} --load model optimizer schedule",
    "The random state too": "--resume {checkpoint} --load model optimizer schedule scaler random",
}
_REPORT = re.compile(r"step (\d+)\S+ loss (\S+) lr (\S+) loss_scale (\S+)")


def whole_run(folder: Path, name: str, *command: str) -> Path:
    log = folder / f"{name}.log"
    if not log.exists():
        log.write_bytes(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    return log


def last_loss(log: Path) -> str:
    return f"{statistics.fmean(float(loss) for _, loss, *_ in _REPORT.findall(log.read_text())[-100:]):.3g}"


def continues(trial: Path, port: Path) -> bool:
    """Whether its first LR and scale are those of the run that was never interrupted."""
    step, _, *state = _REPORT.findall(trial.read_text())[0]
    return any([step, *state] == [at, *theirs] for at, _, *theirs in _REPORT.findall(port.read_text()))


def study(folder: Path, name: str, args: str) -> autotune.Result:
    trial = {"command": f"{sys.executable} train.py {folder.name} {args.format(checkpoint=f'{WINDOW[0]}.pt')}"}
    reference = {"log": "fp32.log", "window": list(WINDOW), "tolerance": TOLERANCE}
    target = folder / f"{name}.yaml"
    target.write_text(yaml.safe_dump({"reference": reference, "trial": trial | {"attach": True}}))
    return autotune.run(target, out=folder / name, parallel=1, engine="local")


def answer(result: autotune.Result) -> str:
    changes = "; ".join(f"`{change.knob}: {show_value(change.after)}`" for change in result.changes)
    return changes if result.verdict == "recovered" else f"{result.verdict}: {result.summary}"


def measure(folder: Path, *, with_mistakes: bool) -> None:
    train = (sys.executable, "train.py", folder.name)
    reference, port = whole_run(folder, "fp32", *train, "--fp32"), whole_run(folder, "fp16", *train, "--save", ".")
    result = study(folder, "study", "--resume {checkpoint}")
    execute = (sys.executable, "-m", "autotune", "exec", "study", "--", *train)
    cured = last_loss(whole_run(folder, "cured", *execute)) if result.verdict == "recovered" else ""
    errors = ", ".join(f"{run.metric:.1%}" for run in result.confirming)
    cells = [folder.name, result.window, answer(result), result.cost.trials, f"{result.cost.full_runs:.2f}", errors]
    cells += [last_loss(reference), last_loss(port), cured]
    cells.append(continues(folder / "study/trials/0/train.log", port))
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    for number, (mistake, args) in enumerate(MISTAKES.items() if with_mistakes else ()):
        try:
            print(f"{mistake}: {answer(study(folder, f'mistake-{number}', args))}", flush=True)
        except autotune.BrokenSetupError as error:
            print(f"{mistake}: exit 3: {str(error).splitlines()[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--mistakes", action="store_true", help="also resume in ways that a study should notice")
    parser.add_argument("--out", type=Path, help="keep the runs here, and use them again")
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n|" + " --- |" * len(COLUMNS))
    with tempfile.TemporaryDirectory() as scratch:
        for job in arguments.jobs:
            folder = (arguments.out or Path(scratch)).resolve() / job
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(__file__).with_name("train.py"), folder)
            measure(folder, with_mistakes=arguments.mistakes)


main()
