"""Trains the zoo's scripts under each emulated chip, and says which still meet their reference.

python benchmarks/emulation.py [--half] [NAME...]

They train in fp32 or, with `--half`, in their own half-precision set-up.
"""

import contextlib
import io
import json
import re
import runpy
import statistics
import sys
from importlib import import_module
from pathlib import Path

import torch
from autotune_kit._apply.patcher import Patcher

ZOO = Path(__file__).with_name("zoo")
SEED = "101"


def score(name, truth, chip, is_half):
    patcher, sys.argv = Patcher(), [f"{name}.py", "--seed", SEED, *["--fp32"] * (not is_half)]
    with patcher.undo, contextlib.redirect_stdout(io.StringIO()) as printed:
        import_module(f"autotune_kit._emulate.{truth['framework']}").install(patcher, chip)
        runpy.run_path(str(ZOO / f"{name}.py"), run_name="__main__")
    return float(re.findall(rf"{truth['metric']} (\S+)", printed.getvalue())[-1])


def verdict(name, truth, chip, is_half):
    try:
        value = score(name, truth, chip, is_half)
    except RuntimeError as error:
        if "which the emulated" not in str(error):
            raise
        return "refuses bf16"
    shortfall = (statistics.mean(truth["reference"]) - value) * (1 if truth["mode"] == "max" else -1)
    return f"{value:.4g} {'meets' if shortfall <= truth['tolerance'] else 'MISSES'}"


def main(names, is_half):
    torch.set_num_threads(1)
    for name, truth in json.loads((ZOO / "truth.json").read_text()).items():
        if name in names or not names:
            row = [f"reference {statistics.mean(truth['reference']):.4g}"]
            row += [f"{truth['kind']}, {truth['dtype']} on a CPU {truth['plain'][0]:.4g}"] * is_half
            row += [f"{chip} {verdict(name, truth, chip, is_half)}" for chip in ("ascend910a", "ascend910b")]
            print(f"{name}: {', '.join(row)}", flush=True)


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--half"], "--half" in sys.argv)
