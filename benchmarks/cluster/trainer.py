"""Sleeps through a run that goes NaN at O2 unless Softmax is kept in fp32, and keeps its own record of it.

It is the benchmarks' witness: it and a rank that ignores SIGTERM hold a file lock of their own on each card.
"""

import fcntl
import json
import math
import os
import random
import signal
import sys
import time

with open(sys.argv[1]) as file:  # noqa: PTH123 (pathlib would double its start-up time)
    config = json.load(file)
trial = int(sys.argv[1].split("/")[-2])
node, cards = os.environ.get("TEST_NODE_NAME", "local"), os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")
journal = os.open("journal.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def record(event, **more):
    entry = {"event": event, "trial": trial, "time": time.time(), "node": node, "cards": cards, **more}
    os.write(journal, f"{json.dumps(entry)}\n".encode())


for card in cards:
    try:
        fcntl.flock(os.open(f"../{node}.{card}.card", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record("shared", card=card)

if (rank := os.fork()) == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3600)
record("start", pids=[os.getpid(), rank])

steps, failure, noise = config["steps"], config["failure"], random.Random(config["seed"])
healthy = failure == "none" or (failure == "nan" and (config["amp_level"] == "O0" or "Softmax" in config["fp32_ops"]))
diverges_at = math.inf if healthy or failure == "short" else steps // 3
for step in range(1, steps + 1):
    time.sleep(config["pace"])
    if os.waitpid(rank, os.WNOHANG)[0]:  # as a launcher does when a rank is killed
        print("rank 1 was killed by signal 9 (SIGKILL)", flush=True)
        sys.exit(137)
    loss = (0.3 + 2 * math.exp(-6 * step / steps)) * noise.gauss(1, 0.02)
    if step == diverges_at:
        record("diverged")
    print(f"step {step} loss {math.nan if step >= diverges_at else loss:.5f}", flush=True)
print(f"eval accuracy {(0.9 if healthy else 0.7) + noise.gauss(0, 0.002):.5f}", flush=True)
os.kill(rank, signal.SIGKILL)
os.waitpid(rank, 0)
record("end")
