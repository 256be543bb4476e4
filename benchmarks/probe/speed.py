"""Seconds from the command to the named line, beside msprobe. `python -m benchmarks.probe.speed [CASE ...]`

It needs `pip install mindstudio-probe`. msprobe dumps the statistics of each operator of one update, and then looks
for an overflow; for a fault of rounding it dumps an fp32 run too, and compares. `autotune probe` runs four updates.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CASES = {
    "boxes": (HERE.parent / "zoo" / "boxes.py", "overflow"),
    "echo_lm": (HERE.parent / "zoo" / "echo_lm.py", "rounding"),
    "flan-t5-small": (HERE / "scripts" / "flan_t5.py", "overflow"),
}
# The five lines that msprobe's manual adds to a script, put in from outside.
DUMP = """
import os, runpy, sys, torch
from msprobe.pytorch import PrecisionDebugger
debugger = PrecisionDebugger(dump_path=sys.argv[1])
create, backward = torch.optim.Optimizer.__init__, torch.Tensor.backward
def started(*args, **kwargs):
    create(*args, **kwargs)
    debugger.start()
def stopped(*args, **kwargs):
    torch.autograd.backward(*args, **kwargs)
    debugger.stop()
    debugger.step()
    os._exit(0)
torch.optim.Optimizer.__init__, torch.Tensor.backward = started, stopped
sys.argv = sys.argv[2:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
MSPROBE = ["-c", "from msprobe.msprobe import main; main()"]


def seconds(folder, *arguments, status=0):
    began = time.monotonic()
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    return time.monotonic() - began, done.stdout


def msprobe_seconds(folder, script, kind):
    dumps = seconds(folder, "-c", DUMP, "half", script)[0]
    if kind == "overflow":
        return dumps, seconds(folder, *MSPROBE, "overflow_check", "-i", "half/step0", "-o", "found")[0]
    dumps += seconds(folder, "-c", DUMP, "full", script, "--fp32")[0]
    half, full = (next(Path(folder, name).rglob("dump.json")) for name in ("half", "full"))
    return dumps, seconds(folder, *MSPROBE, "compare", "-tp", half, "-gp", full, "-o", "found")[0]


def main(names):
    print("| Script | autotune | msprobe's dumps | and its analysis | Ratio | Named |\n" + "| --- " * 6 + "|")
    for name in names or CASES:
        script, kind = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            ours, text = seconds(folder, "-m", "autotune", "probe", "--no-fix", "--", sys.executable, script, status=1)
            dumps, analysis = msprobe_seconds(folder, script, kind)
        named = Path(text.splitlines()[2].split()[0]).name
        print(f"| {name} | {ours:.1f} | {dumps:.1f} | {analysis:.1f} | {ours / (dumps + analysis):.2f} | {named} |")


if __name__ == "__main__":
    main(sys.argv[1:])
