"""A trainer that sleeps. It notes what it was given in NOTES/NUMBER.RANK.json, and is steered by files there."""

import json
import os
import signal
import sys
import time
from pathlib import Path

notes, number, rank, master, port, config, out, *habits = sys.argv[1:]
notes = Path(notes)

pids = [os.getpid()]
if "stubborn" in habits:  # a rank in its own session, deaf to SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if (child := os.fork()) == 0:
        os.setsid()
        time.sleep(600)
    pids.append(child)

earlier = [json.loads(path.read_text()) for path in notes.glob("*.json")]
seen = {
    "pids": pids,
    "supervisor": os.getppid(),
    "env": dict(os.environ),
    "master": master,
    "port": port,
    "config": Path(config).read_text(),
    "found_in_out": sorted(path.name for path in Path(out).iterdir()),
    "nice": os.nice(0),
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "alive": [pid for other in earlier for pid in other["pids"] if Path(f"/proc/{pid}").exists()],
}
Path(out, "weights.ckpt").write_text("weights")
(notes / f"{number}.{rank}.draft").write_text(json.dumps(seen))
(notes / f"{number}.{rank}.draft").rename(notes / f"{number}.{rank}.json")


def say(line):
    if f"mute{rank}" not in habits:
        print(line, flush=True)


say("step 1 loss 2.0")
if "chatty" in habits:
    for line in range(9000):
        say(f"{line:08} " + "的" * 330)
while "held" in habits and not (notes / f"{number}.go").exists():
    if (notes / f"{number}.{rank}.crash").exists():
        sys.exit("RuntimeError: error code is 507054, HBM MULTI BIT ECC ERROR")
    time.sleep(0.05)
for step in range(2, 200 if "diverging" in habits else 6):
    say(f"step {step} loss {'nan' if 'diverging' in habits else 2 / step}")
if "diverging" in habits:
    time.sleep(600)
say("accuracy 0.9")
for child in pids[1:]:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
