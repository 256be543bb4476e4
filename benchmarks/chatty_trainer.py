"""What watching costs a trainer: its slow-down at 2 MB/s of output, a trial's fixed cost, and the delay of a stop.

python benchmarks/chatty_trainer.py [--seconds 5] [--megabytes 2]
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from autotune.core.events import LogPatterns
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.spec import LaunchSpec, ReadSpec, TrialSpec
from autotune.core.trial import Ending, Plan, Purpose
from autotune.worker import run_trial

LINES_A_STEP = 100
LINE_BYTES = 200

# A step waits for an imaginary card, then prints. Every line has a loss, so every line is parsed and judged.
CHATTY = f"""
import sys, time
steps, pause = int(sys.argv[1]), float(sys.argv[2])
began = time.perf_counter()
for step in range(steps):
    time.sleep(pause)
    for line in range(step * {LINES_A_STEP} + 1, (step + 1) * {LINES_A_STEP} + 1):
        sys.stdout.write(f"step {{line}} loss {{2 / line**0.1:.6f}} ".ljust({LINE_BYTES - 1}, "x") + "\\n")
open("seconds", "w").write(f"{{time.perf_counter() - began}} {{time.process_time()}}")
"""
STOPPED = """
import os, signal, time
def leave(*_):
    open("seconds", "w").write(f"{printed} {time.monotonic()}")
    os._exit(0)
signal.signal(signal.SIGTERM, leave)
time.sleep(0.1)
printed = time.monotonic()
print("step 1 loss 2.0")
time.sleep(60)
"""


def spec_of(folder: Path, *argv: str) -> TrialSpec:
    plan, reference = Plan(Recipe({}), 0, Purpose.BASELINE, "benchmark"), Reference("accuracy", "max", (0.9,), 0.01)
    read = ReadSpec(LogPatterns(step=r"step (\d+)", loss=r"loss (\S+)"))
    return TrialSpec(0, plan, reference, LaunchSpec(folder / "trials" / "0", argv, folder), read)


def watched(spec: TrialSpec, ending: Ending = Ending.FINISHED) -> int:
    outcome = run_trial(spec, lambda _: None, lambda: False)
    if outcome.ending is not ending:
        sys.exit(f"the trial ended {outcome.ending.value}: {outcome.reason}")
    return outcome.cost.steps


def reported(folder: Path) -> list[float]:
    return [float(word) for word in (folder / "seconds").read_text().split()]


def slow_down(folder: Path, seconds: float, megabytes: float) -> None:
    step_bytes = LINES_A_STEP * LINE_BYTES
    pause = step_bytes / (megabytes * 1e6) * 0.9  # the printing takes the rest
    steps = round(seconds / pause)
    argv = (sys.executable, "-S", "-c", CHATTY, str(steps), str(pause))
    by_hand, under_watch, cpu = [], [], []
    for _ in range(3):
        with (folder / "by-hand.log").open("wb") as log:
            subprocess.run(argv, cwd=folder, stdout=log, env=os.environ | {"PYTHONUNBUFFERED": "1"}, check=True)
        by_hand.append(reported(folder))
        before = time.process_time()
        if watched(spec_of(folder, *argv)) != steps * LINES_A_STEP:
            sys.exit("lines were lost")
        cpu.append(time.process_time() - before)
        under_watch.append(reported(folder))
    alone, cpu_alone = map(statistics.median, zip(*by_hand, strict=True))
    ours, cpu_ours = map(statistics.median, zip(*under_watch, strict=True))
    written = steps * step_bytes / 1e6
    print(f"trainer into a file      {alone:.2f} s")
    print(f"trainer in a trial       {ours:.2f} s ({ours / alone - 1:+.1%}), at {written / ours:.2f} MB/s")
    print(f"its own CPU time         {cpu_alone:.2f} s into a file, {cpu_ours:.2f} s in a trial")
    print(f"reading and judging      {statistics.median(cpu) / written:.3f} CPU s per MB")


def fixed_cost(folder: Path) -> None:
    times = []
    for _ in range(30):
        began = time.perf_counter()
        watched(spec_of(folder, "true"))
        times.append(time.perf_counter() - began)
    print(f"a trial of `true`        {statistics.median(times) * 1000:.0f} ms")


def stop_delay(folder: Path) -> None:
    spec = spec_of(folder, sys.executable, "-S", "-c", STOPPED)
    signalled, freed = [], []
    for _ in range(20):
        watched(replace(spec, plan=replace(spec.plan, until=1)), Ending.CUT_SHORT)
        returned = time.monotonic()
        printed, heard = reported(folder)
        signalled.append(heard - printed)
        freed.append(returned - printed)
    print(f"stopping line to SIGTERM {statistics.median(signalled) * 1000:.1f} ms")
    print(f"stopping line to outcome {statistics.median(freed) * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--megabytes", type=float, default=2, help="printed each second")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fixed_cost(Path(folder))
        stop_delay(Path(folder))
        slow_down(Path(folder), args.seconds, args.megabytes)


if __name__ == "__main__":
    main()
