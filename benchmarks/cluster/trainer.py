"""Sleeps through a run that goes NaN at O2 unless Softmax is kept in fp32, and keeps its own record of it.

trainer.py CONFIG OUT [CHECKPOINT]

It is the benchmarks' witness: it and a rank that ignores SIGTERM hold a file lock of their own on each card.
Its checkpoints are written in place and slowly, so a fault often leaves one half written.
"""

import fcntl
import json
import math
import os
import random
import signal
import sys
import time

CHECKPOINT_STEPS = 5

config_path, out, *checkpoint = sys.argv[1:]
trial = int(config_path.split("/")[-2])
node, cards = os.environ.get("TEST_NODE_NAME", "local"), os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")
journal = os.open("journal.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def record(event, **more):
    entry = {"event": event, "trial": trial, "time": time.time(), "node": node, "cards": cards, **more}
    os.write(journal, f"{json.dumps(entry)}\n".encode())


def load(path):
    with open(path) as file:  # noqa: PTH123 (pathlib would double its start-up time)
        return json.load(file)


def save(path, state):
    data = json.dumps(state).encode()
    with open(path, "wb", buffering=0) as file:  # noqa: PTH123
        file.write(data[: len(data) // 2])
        time.sleep(config["pace"])
        file.write(data[len(data) // 2 :])


for card in cards:
    try:
        fcntl.flock(os.open(f"../{node}.{card}.card", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record("shared", card=card)

config = load(config_path)
try:
    state = load(*checkpoint) if checkpoint else {"config": config, "losses": []}
except ValueError:
    record("half-written")
    raise
if state["config"] != config:
    record("foreign")

if (rank := os.fork()) == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3600)
losses = state["losses"]
record("start", run=str(config), pids=[os.getpid(), rank], supervisor=os.getppid(), step=len(losses))

steps, failure = config["steps"], config["failure"]
healthy = failure == "none" or (failure == "nan" and (config["amp_level"] == "O0" or "Softmax" in config["fp32_ops"]))
diverges_at = math.inf if healthy or failure == "short" else steps // 3
for step in range(len(losses) + 1, steps + 1):
    time.sleep(config["pace"])
    if os.waitpid(rank, os.WNOHANG)[0]:  # as a launcher does when a rank is killed
        print("rank 1 was killed by signal 9 (SIGKILL)", flush=True)
        sys.exit(137)
    loss = (0.3 + 2 * math.exp(-6 * step / steps)) * random.Random(f"{config} {step}").gauss(1, 0.02)
    losses.append(math.nan if step >= diverges_at else round(loss, 5))
    if step == diverges_at:
        record("diverged")
    print(f"step {step} loss {losses[-1]:.5f}", flush=True)
    if config.get("checkpoints") and step % CHECKPOINT_STEPS == 0:
        save(f"{out}/{step}.ckpt", state)
score = round((0.9 if healthy else 0.7) + random.Random(str(config)).gauss(0, 0.002), 5)
print(f"eval accuracy {score:.5f}", flush=True)
os.kill(rank, signal.SIGKILL)
os.waitpid(rank, 0)
record("end", losses=losses, score=score)
