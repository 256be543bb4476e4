"""A small training that fails in fp16 by its own arithmetic, and a way to run it under any recipe."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

STEPS, BATCH, WIDTH = 40, 32, 16


@dataclass(frozen=True)
class Case:
    name: str
    framework: str
    train: Callable[[], None]  # through the kit, which is how it gets its recipe and reports its loss


@dataclass(frozen=True)
class Run:
    loss: float  # over the last quarter of the steps
    ranking: list[dict]


def run(case: Case, *, probe: bool = False, **recipe: object) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        events = Path(folder) / "events.jsonl"
        trial = {
            "AUTOTUNE_RECIPE": json.dumps(recipe),
            "AUTOTUNE_EVENTS": str(events),
            "AUTOTUNE_PROBE": str(int(probe)),
        }
        with mock.patch.dict(os.environ, trial):
            case.train()
        records = [json.loads(line) for line in events.read_text().splitlines()]
    losses = [record["loss"] for record in records if "loss" in record]
    late = losses[-len(losses) // 4 :]
    rankings = [record["probe"]["ranking"] for record in records if "probe" in record]
    return Run(sum(late) / len(late), rankings[-1] if rankings else [])
