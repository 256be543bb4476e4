"""Finds what the ranks disagree on. They tell it in files, since a collective operation could wait for ever."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from autotune_kit._step.optimizers import Optimizer
from autotune_kit._step.schema import Side

SECONDS = 10  # that the reporting rank waits for another


def tell(path: str, side: Side, tensors: Sequence[Any], optimizers: Sequence[Optimizer], differing: set[int]) -> None:
    """Each fact is a list of numbers. Those that concern the weights begin with one for each of `tensors`."""

    def by_weight(found: dict[int, float]) -> list[float]:
        return [*(found.get(id(tensor), 0) for tensor in tensors), *found.values()]

    def after(update: int) -> dict[int, float]:
        return dict(item for each in optimizers for found in each.digests[update:][:1] for item in found.items())

    facts = {
        "weights": [abs(each.mean) + each.spread for each in side.weights if not side.is_unsharded],
        "optimizers": by_weight({key: sum(moves) for each in optimizers for key, (_, moves) in each.tried.items()}),
        "gradients": by_weight(after(0)),
        "clipping": list(after(2).values()),
        "rates": [rate for each in optimizers for rate in each.seen[-1]],
        "batches": [each.own.mean for each in side.inputs],
        "outputs": [float(each.position in differing) for each in side.weights] + [side.loss or 0.0],
    }
    draft = Path(f"{path}.{os.uname().nodename}.{os.getpid()}")
    draft.write_text(json.dumps(facts))
    draft.replace(f"{draft}.{_stage(side)}")


def compare(path: str, side: Side) -> None:
    """Ranks on machines that do not share the folder are never heard from."""
    expected, deadline = int(os.environ.get("LOCAL_WORLD_SIZE", side.processes)), time.monotonic() + SECONDS
    files: list[Path] = []
    while len(files) < max(expected, 2) and time.monotonic() < deadline:
        time.sleep(0.02)
        files = list(Path(path).parent.glob(f"*.{_stage(side)}"))
    ranks = [json.loads(file.read_text()) for file in files]
    if len(ranks) < 2:
        side.unchecked["ranks"] = "no other rank was heard from"
    for name in ranks[0] if ranks else ():
        rows = [rank[name] for rank in ranks]
        if len(set(map(len, rows))) > 1:
            side.ranks_differ[name] = ""
        elif not np.allclose(rows, rows[0], 1e-3, 0, equal_nan=True):
            first = np.isclose(rows, rows[0], 1e-3, 0, equal_nan=True).all(axis=0).argmin()
            is_by_weight = name not in ("clipping", "rates", "batches") and first < len(side.weights)
            side.ranks_differ[name] = side.weights[first].path if is_by_weight else ""


def _stage(side: Side) -> str:
    """A rank that lags behind has seen fewer updates, and is not to be compared yet."""
    return f"rank{sum(len(group.norms) for group in side.groups)}"
