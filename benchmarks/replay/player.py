"""A trainer that plays a recorded run back: player.py TABLE CONFIG DIARY PACE

It notes in DIARY what it was asked for and each step that it played, so that a search is charged what it really used.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import yaml

from benchmarks.replay.recording import Recording, recorded_seed


def main(table: str, config: str, diary: str, pace: str) -> None:
    recording, recipe = Recording(Path(table)), yaml.safe_load(Path(config).read_text())
    with Path(diary).open("a+", buffering=1) as notes:
        notes.seek(0)
        seeds = [json.loads(line)["seed"] for line in notes if line.startswith("{")]
        cell = recording.cell(recipe)
        notes.write(json.dumps({"cell": cell, "seed": recipe["seed"]}) + "\n")
        for text in recording.run(cell, recorded_seed(recipe["seed"], seeds)).text(recording.metric):
            time.sleep(float(pace))
            notes.write("played\n")
            print(text, end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
