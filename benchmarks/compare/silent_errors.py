"""Small versions of the silent errors that TrainCheck and msprobe's debugging guide publish, through the real commands.

python -m benchmarks.compare.silent_errors [--msprobe] [--timed] [WORD]

With --msprobe, which needs `mindstudio-probe`, it runs that tool on the same pairs. It is imported once and forked,
unless --timed starts it afresh, as a user would.
"""

import argparse
import csv
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from importlib import import_module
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
COMPARE = """
import pathlib, sys
from msprobe.msprobe import main
port, reference = map(pathlib.Path, sys.argv[1:])
for step in port.glob("step*"):
    sys.argv[1:] = map(str, ["compare", "-tp", step, "-gp", reference / step.name, "-o", port / f"of_{step.name}"])
    main()
"""


def run(*command):
    """Returns what it prints, and the seconds that it takes."""
    before = time.monotonic()
    done = subprocess.run(list(filter(None, command)), capture_output=True, text=True, check=False, timeout=900)
    return done.stdout, time.monotonic() - before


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


def _execute(code, words):
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.argv[1:] = map(str, words)
    exec(code, {})


class Msprobe:
    """It dumps statistics of the first two steps and of the evaluation. A row that it does not pass is a finding."""

    def __init__(self, folder, is_timed):
        self._folder, self._is_timed = folder, is_timed
        self._dump = cache(lambda name, *words: self._python(DUMP, SCRIPT, folder / name, *words))

    def _python(self, code, *words):
        if self._is_timed:
            return run(sys.executable, "-c", code, *words)[1]
        for name in ("msprobe.pytorch", "msprobe.msprobe", "torch._dynamo"):
            import_module(name)
        child = multiprocessing.get_context("fork").Process(target=_execute, args=(code, words))
        child.start()
        child.join()
        return 0

    def __call__(self, setting, error):
        names = [name.replace(" ", "_") for name in (f"reference {setting}", f"port {setting} {error}")]
        seconds = self._dump(names[0], setting) + self._dump(names[1], setting, error)
        reference, port = (self._folder / name for name in names)
        seconds += self._python(COMPARE, port, reference)
        tables = (table.read_text(encoding="utf-8-sig").splitlines() for table in sorted(port.glob("of_*/*.csv")))
        rows = [row for table in tables for row in csv.DictReader(table)]
        assert rows, f"msprobe compared nothing in {port}"
        return [f"{row['NPU Name']}: {row['Err_message']}" for row in rows if row["Result"] != "pass"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the cases whose name matches it")
    parser.add_argument("--msprobe", action="store_true")
    parser.add_argument("--timed", action="store_true")
    options, counts, times = parser.parse_args(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        tools = {
            "compare": cache(Ours(Path(folder))),
            **({"msprobe": cache(Msprobe(Path(folder), options.timed))} if options.msprobe else {}),
        }
        controls = [(f"no error {setting}", setting, "", "") for setting in ("", "half", "ranks")]
        for source, cases in {"controls": controls, **CASES}.items():
            for name, setting, error, says in cases:
                for tool in tools if error is not None and re.search(options.word, name) else ():
                    findings, seconds = tools[tool](setting, error)
                    counts[source, tool] += bool(findings) and (tool == "msprobe" or says in findings[0])
                    times[tool] += seconds
                    print(f"{name}, {tool}: {len(findings)} findings", *findings[:1], flush=True)
    for (source, tool), count in counts.items():
        print(f"{source}, {tool}: {count} of {len(CASES.get(source, controls))}")
    if options.timed:
        print("Seconds:", ", ".join(f"{tool} {seconds:.0f}" for tool, seconds in times.items()))


if __name__ == "__main__":
    main()
