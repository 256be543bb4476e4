"""The slow mode: the installed `autotune run`, with real processes, judged by what the trainer was seen to play."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from autotune.core.recipe import Recipe
from benchmarks.replay.recording import LOG_EVERY, SCALES, STEPS, WARMUPS
from benchmarks.replay.scenarios import Scenario
from benchmarks.replay.scoring import Played, Score, score

_ROOT = Path(__file__).parents[2]


def _lay_out(scenario: Scenario, seed: int, folder: Path, pace: float) -> Path:
    recording = scenario.recording
    (folder / "config.yaml").write_text(yaml.safe_dump(scenario.start.to_json() | {"seed": seed}))
    logs = {f"gpu-{i}.log": "".join(run.text(recording.metric)) for i, run in enumerate(scenario.logs)}
    for name, text in logs.items():
        (folder / name).write_text(text)
    player = [sys.executable, "-m", "benchmarks.replay.player", recording.path, "{config}", folder / "diary", pace]
    reference = {"metric": recording.metric, "mode": recording.mode, "tolerance": scenario.tolerance}
    fields = {
        "step": "step",
        "loss": "loss",
        "metric": recording.metric,
        "overflows": "overflows",
        "loss_scale": "scale",
    }
    target = {
        "name": "replay",
        "reference": reference | {"value": list(scenario.values)} | ({"log": list(logs)} if logs else {}),
        "trial": {
            "command": shlex.join(map(str, player)),
            "env": {"PYTHONPATH": str(_ROOT)},
            "config": "config.yaml",
            "steps": STEPS,
            "knobs": {knob: {"key": knob} for knob in (*scenario.start, "seed")},
            "log": {key: rf"\b{word}=(\S+)" for key, word in fields.items()},
        },
        "search": {
            "amp_level": {"choices": ["O0", "O1", "O2", "O3"]},
            "fp32_ops": {"subset_of": list(recording.ops)},
            "loss_scale": {"choices": list(SCALES)},
            "lr": {"choices": list(recording.lrs)},
            "warmup": {"choices": list(WARMUPS)},
        },
        "budget": {"trials": scenario.problem().budget.trials},
    }
    (folder / "target.yaml").write_text(yaml.safe_dump(target))
    return folder / "target.yaml"


def _played(diary: Path) -> list[Played]:
    entries = (entry.splitlines() for entry in diary.read_text().split("{")[1:])
    asked = ((json.loads("{" + lines[0]), len(lines) - 1) for lines in entries)
    return [Played(tuple(note["cell"]), note["seed"], count * LOG_EVERY) for note, count in asked if count]


def score_installed(scenario: Scenario, seed: int, pace: float = 0.03) -> Score:
    """`pace` is the seconds between log lines: a slow kill is charged for the lines that it lets through."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        command = [
            sys.executable,
            "-m",
            "autotune",
            "run",
            _lay_out(scenario, seed, folder, pace),
            "--out",
            folder / "out",
        ]
        options = ["--engine", "local", "--parallel", "1", "--seed", str(seed), "--json"]
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
        if done.returncode > 1:
            raise SystemExit(f"{scenario.name}: autotune exited {done.returncode}\n{done.stderr}")
        result = json.loads(done.stdout)
        return score(scenario, result["verdict"], Recipe(result["recipe"]), _played(folder / "diary"))
