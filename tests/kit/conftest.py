import json
import re
from pathlib import Path

import pytest
from autotune_kit._events import RANK_VARIABLES

ROOT = Path(__file__).parents[2]


class TrialEnvironment:
    """The variables that a worker gives a trial, and what the kit then writes."""

    def __init__(self, monkeypatch, path):
        self.monkeypatch, self.path = monkeypatch, path
        monkeypatch.setenv("AUTOTUNE_EVENTS", str(path))

    def set(self, probe=False, **recipe):
        self.monkeypatch.setenv("AUTOTUNE_RECIPE", json.dumps(recipe))
        self.monkeypatch.setenv("AUTOTUNE_PROBE", str(int(probe)))

    def lines(self, key):
        records = map(json.loads, self.path.read_text().splitlines()) if self.path.exists() else []
        return [record for record in records if key in record]

    def values(self, key):
        return [record[key] for record in self.lines(key)]

    def suspects(self, least=1):
        """Name to evidence, in the order of the last ranking."""
        return {
            each["name"]: each["evidence"] for each in self.values("probe")[-1]["ranking"] if each["score"] >= least
        }


@pytest.fixture
def trial(monkeypatch, tmp_path):
    for name in (*RANK_VARIABLES, "MS_ROLE", "AUTOTUNE_RECIPE", "AUTOTUNE_PROBE", "AUTOTUNE_TRIAL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)  # MindSpore leaves its compiler's notes there
    return TrialEnvironment(monkeypatch, tmp_path / "events.jsonl")


@pytest.fixture
def documented():
    """The code blocks under a heading of the kit's manual."""

    def blocks(heading, language="python"):
        section = (ROOT / "docs/kit.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
        return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)

    return blocks
