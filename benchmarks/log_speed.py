"""How fast `autotune diagnose` reads, and in how much memory.

    python benchmarks/log_speed.py              start-up, several formats, user patterns, awkward lines
    python benchmarks/log_speed.py --large 1000 a log of that many MB, and one a tenth as long

Each figure is one whole command, start-up included. CPU time is steadier than the clock on a busy machine.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

STEPS = 99_999_999
TARGET = r"""
reference: {metric: acc, mode: max, value: 0.9, tolerance: 0.01}
trial:
  command: train
  log: {step: 'step (\d+)', loss: 'step \d+ loss (\S+)', metric: '^eval .* acc (\S+)'}
"""
Printer = Callable[[int, float, datetime], str]

PRINTERS: dict[str, Printer] = {
    "mindcv": lambda step, loss, now: (
        f"[{now}] mindcv.utils.callbacks INFO - Epoch: [{step // 5004 + 1}/9000], batch: [{step % 5004 + 1}/5004], "
        f"loss: {loss:.6f}, lr: 0.020000, time: 0.545494s\n"
    ),
    "mindformers": lambda step, loss, now: (
        f"{now},919 - mindformers[mindformers/core/callback/callback.py:485] - INFO - {{ Epoch:[  1/  1], "
        f"step:[{step + 1:5}/{STEPS}], loss: {loss:.3f}, per_step_time: 1520ms, lr: 5e-07, overflow cond: False, "
        f"loss_scale: 1024.0, global_norm: [2.272342]\n"
        f"{now},919 - mindformers[mindformers/core/callback/callback.py:510] - INFO -    4.0% |{'██':50}| "
        "0.64103 samples/s/p  0:04:48 }\n"
    ),
    "megatron": lambda step, loss, now: (
        f" [{now}] iteration {step + 1:8}/{STEPS} | consumed samples: {step * 64:12} | elapsed time per iteration "
        f"(ms): 2151.6 | learning rate: 2.400000E-06 | global batch size:    64 | lm loss: {loss:.6E} | loss scale: "
        "262144.0 | grad norm: 14.304 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    ),
    "huggingface": lambda step, loss, now: (
        f"\r  3%|          | {step + 1}/{STEPS} [00:20<09:40,  2.01s/it]\r{'':48}\r{{'loss': {loss:.4f}, "
        f"'grad_norm': 2.5552802085876465, 'learning_rate': 4.8333333333333334e-05, 'epoch': {step / 5004:.2f}}}\n"
    ),
    "lossmonitor": lambda step, loss, now: f"epoch: {step // 5004 + 1} step: {step % 5004 + 1}, loss is {loss}\n",
    "generic": lambda step, loss, now: f"{now} INFO train: epoch 1/12 step {step + 1} loss {loss:.6f} lr 0.0005\n",
}
PRINTERS["own patterns"] = PRINTERS["generic"]


def training_log(printer: Printer) -> Iterator[str]:
    noise, start = random.Random(0), datetime(2024, 1, 1)
    for step in range(STEPS):
        yield printer(step, 7 / math.log(step + 3) * noise.uniform(0.97, 1.03), start + timedelta(seconds=step))


def write(path: Path, pieces: Iterator[str], megabytes: float) -> Path:
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(next(pieces).encode())
    return path


def measure(label: str, log: Path, *options: str) -> float:
    command = [sys.executable, "-m", "autotune", "diagnose", *options, str(log)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    clock, cpu, size = time.perf_counter() - started, usage.ru_utime + usage.ru_stime, log.stat().st_size / 1e6
    print(
        f"{label:32} {size:8.2f} MB  {clock:7.2f} s  {cpu:7.2f} s CPU  {size / cpu:6.1f} MB/s  "
        f"{usage.ru_maxrss / 1000:4.0f} MB peak  exit {os.waitstatus_to_exitcode(status)}",
        flush=True,
    )
    return cpu


def usual(log: Path) -> None:
    target = log.with_name("target.yaml")
    target.write_text(TARGET)
    measure("a small log", write(log, training_log(PRINTERS["mindcv"]), 0.01))
    for name, printer in PRINTERS.items():
        options = ("--target", str(target)) if name == "own patterns" else ()
        measure(name, write(log, training_log(printer), 10), "--json", *options)
    pasted = (line.replace("\n", " ") for line in training_log(PRINTERS["mindcv"]))
    measure("mindcv on one line", write(log, pasted, 10), "--json")
    for text in ("9", " ", "Epoch: [1/", "eval step 1 "):
        write(log, iter(lambda text=text: text * 1000, None), 1)
        measure(f"one line of {text!r}", log)
        measure("  with own patterns", log, "--target", str(target))


def large(log: Path, megabytes: float) -> None:
    write(log, training_log(PRINTERS["mindcv"]), megabytes)
    whole = measure("mindcv", log, "--json")
    os.truncate(log, log.stat().st_size // 10)
    print(f"ten times the log took {whole / measure('its first tenth', log, '--json'):.1f} times the CPU time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--large", type=float, metavar="MB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        large(path, arguments.large) if arguments.large else usual(path)
