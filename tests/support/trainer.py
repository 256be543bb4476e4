"""A scripted trainer: at O2 its loss goes wrong unless Softmax is kept in fp32.

It reads a JSON config and uses only the standard library, so it starts at once.
"""

import json
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

STUBBORN = "import os, signal, time; os.setsid(); signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(900)"

config = json.loads(Path(sys.argv[1]).read_text())
steps, failure = config["steps"], config["failure"]
healthy = failure == "none" or config["amp_level"] == "O0" or "Softmax" in config["fp32_ops"]
noise = random.Random(config["seed"])


def record(event, **more):
    with Path("journal.jsonl").open("a") as journal:
        trial = int(Path(sys.argv[1]).parent.name) if Path(sys.argv[1]).parent.name.isdigit() else None
        print(json.dumps({"event": event, "trial": trial, **config, **more}), file=journal)


def loss_at(step):
    progress = step / steps
    loss = (0.3 + 2 * math.exp(-6 * progress)) * noise.gauss(1, 0.02)
    if healthy or failure == "short" or progress < 0.3:
        return loss
    return loss + 12 * (progress - 0.3) if failure == "rise" else math.nan


ranks = [subprocess.Popen([sys.executable, "-S", "-c", STUBBORN]) for _ in range(config["ranks"])]
record("start", pids=[os.getpid(), *(rank.pid for rank in ranks)])
if Path("broken").exists():
    sys.exit("FileNotFoundError: the data set is not mounted")
for step in range(1, steps + 1):
    time.sleep(config["pace"])
    loss = loss_at(step)
    if failure == "raise" and math.isnan(loss):
        sys.exit(f"step {step} loss nan\nValueError: the loss is not finite")
    print(f"step {step} loss {loss:.5f}", flush=True)
    while step == steps // 5 and Path("hold").exists():
        time.sleep(0.02)
print(f"eval accuracy {(0.9 if healthy else 0.7) + noise.gauss(0, 0.002):.5f}", flush=True)
if (out := Path(sys.argv[1]).parent / "out").is_dir():
    (out / "weights").write_text("accuracy 0.91" if healthy else "accuracy 0.7")
record("end")
