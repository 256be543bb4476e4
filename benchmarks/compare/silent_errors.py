"""Small versions of the silent errors that TrainCheck and msprobe's debugging guide publish, through the real commands.

python -m benchmarks.compare.silent_errors [--msprobe] [WORD]

With --msprobe, which needs `mindstudio-probe`, it runs that tool on the same pairs, and times both.
"""

import argparse
import csv
import json
import re
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

SCRIPT = Path(__file__).with_name("scripts") / "silent.py"
# By source: the case, the setting of both sides, the port's error, and what the first finding must say.
CASES = {
    "TrainCheck": [
        ("baichuan2-86", "ranks", "data loss", "different gradients"),
        ("deepspeed-1801", "ranks", "clipping on one rank", "in different sizes"),
        ("deepspeed-5794", "ranks", None, ""),  # The ranks hang, which leaves nothing to compare.
        ("lightning-thunder-725", "half", "no autocast", "float"),
        ("mmpretrain-702", "", "not frozen", "frozen"),
        ("pytorch-51800", "", None, ""),  # It shows only in an evaluation before any training, which is not compared.
        ("pytorch-84803", "ranks", "rare data loss", "different gradients"),
        ("pytorch-96600", "ranks", "data loss", "different gradients"),
        ("pytorch-104336", "ranks", "moved", "different gradients"),
        ("pytorch-115607", "", "compiled step", "optimizer"),
        ("pytorch-forum-84911", "", "resized", "has samples of"),
        ("stackoverflow-60335387", "", "no zero_grad", "zero_grad"),
        ("stackoverflow-67180955", "", "same seeds", "same batch"),
        ("transformers-17877", "", "initialised twice", "up"),
        ("transformers-23723", "", "too many tokens", "evaluation"),
        ("transformers-33844", "", "dropout in evaluation", "In evaluation: The port drops"),
        ("transformers-34204", "", "first sample", "takes 1 samples"),
        ("x-jxmnop-ddp-out-of-sync", "ranks", "unwrapped", "different gradients"),
    ],
    "msprobe's guide": [
        ("configuration", "ranks", "fsdp", "FSDP"),
        ("data", "", "token tail", "has the reference's samples, but"),
        ("model structure", "", "residual", "wiring"),
        ("overflow", "", "mask", "wiring"),
        ("first step", "", "gelu", "act"),
        ("long-term", "", "half", "embed"),
        ("memory corruption", "", "race", "not finite"),
        ("determinism", "", "unordered sum", "random"),
        ("hardware", "ranks", "faulty card", "different values"),
    ],
}
DUMP = """
import contextlib, runpy, sys
from msprobe.pytorch import PrecisionDebugger
debugger = None
@contextlib.contextmanager
def dumping(model):
    global debugger
    debugger = debugger or PrecisionDebugger(task="statistics", dump_path=sys.argv[2], level="mix", step=[0, 1, 12])
    debugger.start(model=model)
    yield
    debugger.stop()
    debugger.step()
runpy.run_path(sys.argv[1])["train"](*sys.argv[3:], around_step=dumping)
"""


def run(*command):
    """Returns what it prints, and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(list(filter(None, command)), capture_output=True, text=True, check=False, timeout=900)
    return done.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


class Ours:
    def __init__(self, folder):
        self._folder, self._program = folder, Path(sys.executable).with_name("autotune")
        self._record = cache(lambda setting: self._run("record", setting)[1])

    def _run(self, command, setting, error="", *options):
        return run(
            self._program,
            command,
            *options,
            self._folder / f"_{setting}.npz",
            "--",
            sys.executable,
            SCRIPT,
            setting,
            error,
        )

    def __call__(self, setting, error):
        recording = self._record(setting)
        out, seconds = self._run("compare", setting, error, "--json")
        return [" ".join(map(str, each.values())) for each in json.loads(out)["findings"]], recording + seconds


class Msprobe:
    """It dumps statistics of the first two steps and of the evaluation. A row that it does not pass is a finding."""

    def __init__(self, folder):
        self._folder = folder
        self._dump = cache(lambda name, *words: run(sys.executable, "-c", DUMP, SCRIPT, folder / name, *words)[1])

    def __call__(self, setting, error):
        names, rows = (f"reference {setting}".replace(" ", "_"), f"port {setting} {error}".replace(" ", "_")), []
        seconds = self._dump(names[0], setting) + self._dump(names[1], setting, error)
        reference, port = (self._folder / name for name in names)
        seconds += run(
            sys.executable, "-m", "msprobe.msprobe", "compare", "-tp", port, "-gp", reference, "-o", port / "out"
        )[1]
        for table in sorted((port / "out").rglob("*.csv")):
            rows += csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
        assert rows, f"msprobe compared nothing in {port}"
        return [f"{row['NPU Name']}: {row['Err_message']}" for row in rows if row["Result"] != "pass"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the cases whose name matches it")
    parser.add_argument("--msprobe", action="store_true")
    options, counts, times = parser.parse_args(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        tools = {
            "compare": cache(Ours(Path(folder))),
            **({"msprobe": cache(Msprobe(Path(folder)))} if options.msprobe else {}),
        }
        controls = [(f"no error {setting}", setting, "", "") for setting in ("", "half", "ranks")]
        for source, cases in {"controls": controls, **CASES}.items():
            for name, setting, error, says in cases:
                for tool in tools if error is not None and re.search(options.word, name) else ():
                    findings, seconds = tools[tool](setting, error)
                    counts[source, tool] += bool(findings) and (tool == "msprobe" or says in findings[0])
                    times[tool] += seconds
                    print(f"{name}, {tool}, {seconds:.0f} s: {len(findings)} findings", *findings[:1], flush=True)
    for (source, tool), count in counts.items():
        print(f"{source}, {tool}: {count} of {len(CASES.get(source, controls))}")
    print("CPU seconds:", ", ".join(f"{tool} {seconds:.0f}" for tool, seconds in times.items()))


if __name__ == "__main__":
    main()
