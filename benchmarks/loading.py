"""CPU time to load a target, render a trial and refuse a file past the limits: python benchmarks/loading.py"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.core.layout import TrialFolder
from autotune.core.trial import Plan, Purpose
from autotune.target import load_target, render_trial

TARGET = """\
reference: {metric: Top_1_Accuracy, mode: max, value: 78.3, tolerance: 0.3}
trial: {command: "python train.py --config {config}", config: config.yaml, stack: mindcv}
"""
CONFIG = "amp_level: O2\nloss_scale: 65536.0\nlr: 0.1\n" + "".join(f"key_{n}: {n}  # a comment\n" for n in range(200))
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))


def report(label: str, work: Callable[[], object]) -> None:
    costs = []
    for _ in range(21):
        start = time.process_time()
        work()
        costs.append(1000 * (time.process_time() - start))
    print(f"{label:24} first {costs[0]:6.1f} ms   median {statistics.median(costs):6.1f} ms")


def refuse(path: Path) -> None:
    with contextlib.suppress(BadInputError):
        load_target(path)
        raise SystemExit(f"{path} was not refused")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {"target.yaml": TARGET, "config.yaml": CONFIG, "bomb.yaml": ALIAS_BOMB, "big.yaml": "a: 1\n" * 10**7}
        for file, text in files.items():
            (folder / file).write_text(text)
        report("load a target", lambda: load_target(folder / "target.yaml"))
        target = load_target(folder / "target.yaml")
        plan = Plan(target.start | {"loss_scale": "dynamic", "lr": 0.01}, 1, Purpose.REMEDY, "")
        report("render a trial", lambda: render_trial(target, 0, plan, TrialFolder(folder / "0")))
        report("refuse an alias bomb", lambda: refuse(folder / "bomb.yaml"))
        report("refuse a file of 50 MB", lambda: refuse(folder / "big.yaml"))


if __name__ == "__main__":
    main()
