"""Whole studies of scripts that nobody edited: `python -m benchmarks.attach.table [CASE ...]`

The Lightning case needs `pytorch-lightning`, and flan-t5 downloads its model.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.attach.study import HEADER, row

SCRIPTS = Path(__file__).with_name("scripts")
COPIED = {"metric": "eval_loss", "mode": "min", "value": 0.01, "tolerance": 0.2}
PERFECT = {"metric": "accuracy", "mode": "max", "value": 1.0, "tolerance": 0.03}
FITTED = {"metric": "r2", "mode": "max", "value": 0.997, "tolerance": 0.02}
CLASSIFIED = {"metric": "acc", "mode": "max", "value": 0.98, "tolerance": 0.03}
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
MSRUN = "msrun --worker_num=2 --local_worker_num=2 --join=True"


class Case(NamedTuple):
    title: str
    script: str
    reference: dict
    command: str = "python train.py"


CASES = {
    "flan-t5": Case("Hugging Face `Trainer`, flan-t5-small", "flan_t5.py", COPIED),
    "nanogpt": Case("A nanoGPT-style loop", "nanogpt.py", PERFECT),
    "no-scaler": Case("Autocast with no scaler", "small_units.py", FITTED),
    "torchrun": Case("The same on two ranks under `torchrun`", "small_units.py", FITTED, f"{TORCHRUN} train.py"),
    "lightning": Case("Lightning", "lightning_task.py", PERFECT),
    "model": Case("MindSpore `Model.train` at O2 in graph mode", "loud_readings.py", CLASSIFIED),
    "sink": Case("The same with `dataset_sink_mode=True`", "loud_readings.py", CLASSIFIED, "python train.py --sink"),
    "msrun": Case("The same on two ranks under `msrun`", "loud_readings.py", CLASSIFIED, f"{MSRUN} train.py"),
    "loop": Case("The same in a `value_and_grad` loop", "loud_readings.py", CLASSIFIED, "python train.py --loop"),
    "jit": Case("That loop under `jit`", "loud_readings.py", CLASSIFIED, "python train.py --loop --jit"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--out", type=Path, help="keep the studies here")
    arguments = parser.parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases:
            case, folder = CASES[name], (arguments.out or Path(scratch)).resolve() / name
            folder.mkdir(parents=True)
            script = shutil.copyfile(SCRIPTS / case.script, folder / "train.py")
            target = {"reference": case.reference, "trial": {"command": case.command, "attach": True}}
            print(row(case.title, folder, case.command, script, target), flush=True)


if __name__ == "__main__":
    main()
