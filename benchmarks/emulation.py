"""Trains the zoo's PyTorch scripts in fp32 under each emulated chip, and says which still meet their reference.

python benchmarks/emulation.py [NAME...]
"""

import contextlib
import io
import json
import re
import runpy
import statistics
import sys
from pathlib import Path

import torch
from autotune_kit._apply.patcher import Patcher
from autotune_kit._emulate.torch import install

ZOO = Path(__file__).with_name("zoo")
SEED = "101"


def score(name, metric, chip):
    patcher, sys.argv = Patcher(), [f"{name}.py", "--fp32", "--seed", SEED]
    with patcher.undo, contextlib.redirect_stdout(io.StringIO()) as printed:
        install(patcher, chip)
        runpy.run_path(str(ZOO / f"{name}.py"), run_name="__main__")
    return float(re.findall(rf"{metric} (\S+)", printed.getvalue())[-1])


def main(names):
    torch.set_num_threads(1)
    for name, truth in json.loads((ZOO / "truth.json").read_text()).items():
        if truth["framework"] == "torch" and (name in names or not names):
            reference, row = statistics.mean(truth["reference"]), []
            for chip in ("ascend910a", "ascend910b"):
                value = score(name, truth["metric"], chip)
                shortfall = (reference - value) * (1 if truth["mode"] == "max" else -1)
                row.append(f"{chip} {value:.4g} {'meets' if shortfall <= truth['tolerance'] else 'MISSES'}")
            print(f"{name}: reference {reference:.4g}, {', '.join(row)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
