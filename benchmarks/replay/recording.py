"""One table of recorded runs: every mix of fp32 op classes, loss scale, LR, warm-up and seed for one model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

TABLES = Path(__file__).with_name("tables")
SCALES = (1, 128, 16384, "dynamic")
WARMUPS = (0, 2)
STEPS, LOG_EVERY, EVALUATE_EVERY = 600, 10, 50

Cell = tuple[int, int, int, int]  # positions of the fp32 bit mask, the scale, the LR and the warm-up


@dataclass(frozen=True)
class Line:
    step: int
    loss: float
    overflows: int | None
    scale: float | None
    metric: float | None


@dataclass(frozen=True)
class Playback:
    """One run. The fp32 reference runs have neither overflows nor a scale."""

    loss: np.ndarray
    metric: np.ndarray
    overflows: np.ndarray | None = None
    log2_scale: np.ndarray | None = None

    def lines(self) -> Iterator[Line]:
        for i, loss in enumerate(self.loss.tolist()):
            step = (i + 1) * LOG_EVERY
            evaluations, since = divmod(step, EVALUATE_EVERY)
            yield Line(
                step,
                loss,
                None if self.overflows is None else int(self.overflows[i]),
                None if self.log2_scale is None else 2.0 ** int(self.log2_scale[i]),
                None if since else float(self.metric[evaluations - 1]),
            )

    def text(self, metric_name: str) -> Iterator[str]:
        """What the trainer prints at each logging step."""
        for line in self.lines():
            scaler = "" if line.scale is None else f" overflows={line.overflows} scale={line.scale:.0f}"
            evaluation = "" if line.metric is None else f"validation {metric_name}={line.metric:.6g}\n"
            yield f"step={line.step} loss={line.loss:.6g}{scaler}\n{evaluation}"


class Recording:
    def __init__(self, path: Path) -> None:
        with np.load(path) as stored:
            self.arrays = {name: stored[name] for name in stored.files}
        about = json.loads(self.arrays.pop("meta").item())
        self.path, self.name = path, path.stem
        self.ops: tuple[str, ...] = tuple(about["ops"])
        self.lrs: tuple[float, ...] = tuple(about["lrs"])
        self.metric, self.mode = about["metric"], about["mode"]
        self.finals = self.arrays["metric"][..., -1].astype(float)  # by cell, then seed
        self._kept_by_level = {
            "O0": self.ops,
            "O1": [op for op in self.ops if op not in about["white"]],
            "O2": about["black"],
            "O3": [],
        }

    def cell(self, recipe: Mapping[str, Any]) -> Cell:
        in_fp32 = {*self._kept_by_level[recipe["amp_level"]], *recipe["fp32_ops"]}
        mask = sum(2**bit for bit, op in enumerate(self.ops) if op in in_fp32)
        return mask, SCALES.index(recipe["loss_scale"]), self.lrs.index(recipe["lr"]), WARMUPS.index(recipe["warmup"])

    def run(self, cell: Cell, seed: int) -> Playback:
        """There are six recorded seeds, so a seventh repeats the first."""
        at = (*cell, seed % self.finals.shape[-1])
        return Playback(*(self.arrays[name][at] for name in ("loss", "metric", "overflows", "log2_scale")))

    def reference_run(self, lr: int, warmup: int, seed: int) -> Playback:
        return Playback(*(self.arrays[name][lr, warmup, seed] for name in ("reference_loss", "reference_metric")))


def recorded_seed(seed: int, earlier: Sequence[int]) -> int:
    """Recorded seeds are dealt out in order of first use, so any six seeds give six different runs."""
    order = list(dict.fromkeys([*earlier, seed]))
    return order[0] + order.index(seed)


@cache
def recordings(folder: Path = TABLES) -> tuple[Recording, ...]:
    return tuple(map(Recording, sorted(folder.glob("*.npz"))))
