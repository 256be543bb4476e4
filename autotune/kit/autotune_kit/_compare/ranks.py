"""Finds what the ranks disagree on. They tell it in files, since a collective operation could wait for ever."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

import numpy as np

from autotune_kit._compare.model import Side

SECONDS = 10  # that the reporting rank waits for another


def _stage(side: Side) -> str:
    """A rank that lags behind has seen fewer updates, and is not to be compared yet."""
    return f"rank{sum(len(group.norms) for group in side.groups)}"


def tell(path: str, side: Side, rates: list[float], differing: set[int]) -> None:
    """Ranks whose weights, gradients, optimizers and rates agree still have equal weights after an update."""
    facts = {
        "weights": [abs(each.mean) + each.spread for each in side.weights if not side.is_unsharded],
        "gradients": [each.gradient_norm for each in side.weights],
        "optimizers": [sum(each.moves) for each in side.weights],
        "clipping": [norm for group in side.groups for norm in group.norms[2:]],
        "rates": rates,
        "batches": [each.own.mean for each in side.inputs],
        "outputs": [float(each.position in differing) for each in side.weights] + [side.loss or 0.0],
    }
    draft = Path(f"{path}.{os.uname().nodename}.{os.getpid()}")
    draft.write_text(json.dumps(facts))
    draft.replace(f"{draft}.{_stage(side)}")


def disagreements(path: str, side: Side) -> dict[str, str] | None:
    """Returns None if no other rank was heard from. Those on machines that do not share the folder never are."""
    expected, deadline = int(os.environ.get("LOCAL_WORLD_SIZE", side.processes)), time.monotonic() + SECONDS
    files: list[Path] = []
    while len(files) < max(expected, 2) and time.monotonic() < deadline:
        time.sleep(0.02)
        files = list(Path(path).parent.glob(f"*.{_stage(side)}"))
    ranks, found = [json.loads(file.read_text()) for file in files], {}
    for name in ranks[0] if ranks else ():
        rows = [rank[name] for rank in ranks]
        if len(set(map(len, rows))) > 1:
            found[name] = ""
        elif not np.allclose(rows, rows[0], 1e-3, 0, equal_nan=True):
            first = np.isclose(rows, rows[0], 1e-3, 0, equal_nan=True).all(axis=0).argmin()
            is_by_weight = name not in ("clipping", "rates", "batches") and first < len(side.weights)
            found[name] = side.weights[first].path if is_by_weight else ""
    return found if ranks[1:] else None
