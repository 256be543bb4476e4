"""A run folder of each released format opens and resumes. The archives are never remade."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune.core.layout import FORMAT
from autotune.report.html import page
from autotune.study import read_snapshot
from tests.support.project import autotune as command

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_study_opens_and_resumes(tmp_path, version):
    """Each is a project whose study ended `inconclusive`, with `confirm.runs: 1`, after four trials."""
    shutil.unpack_archive(STORED / f"format-{version}.tar.gz", tmp_path, filter="data")
    target, out = tmp_path / "target.yaml", tmp_path / "run"

    stored, snapshot = autotune.read_result(out), read_snapshot(out)
    assert (stored.format, stored.verdict, stored.recipe["fp32_ops"]) == (version, "inconclusive", ("Softmax",))
    assert [trial.outcome.ending.value for trial in snapshot.history] == [
        "diverged",
        "finished",
        "cut-short",
        "finished",
    ]
    assert all(trial.outcome.curve.loss for trial in snapshot.history)
    assert "Inconclusive" in page(snapshot)

    target.write_text(target.read_text().replace("runs: 1", "runs: 3"))
    result = autotune.run(target, out=out, engine="local", parallel=1)

    assert (result.verdict, result.recipe) == ("recovered", stored.recipe)
    assert result.confirming[0] == stored.confirming[0]
    journal = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    assert [entry["trial"] for entry in journal if entry["event"] == "start"] == [4, 5]


def test_a_stored_study_under_attach_exports_and_resumes_needs_torch(tmp_path):
    """Commit c3d8373 made it. It pinned one module, and ended `inconclusive` with `confirm.runs: 1`."""
    shutil.unpack_archive(STORED / "format-1-attached.tar.gz", tmp_path, filter="data")
    target, out = tmp_path / "target.yaml", tmp_path / "run"

    assert command("export", out, "--hook", tmp_path / "fix.py").returncode == 0
    fixed = subprocess.check_output([sys.executable, "-c", "import fix, train"], cwd=tmp_path, text=True)
    assert float(fixed.split()[-1]) > 0.96

    target.write_text(target.read_text().replace("runs: 1", "runs: 3"))
    result = autotune.run(target, out=out, engine="local", parallel=1)
    assert (result.verdict, [(change.knob, change.after) for change in result.changes]) == (
        "recovered",
        [("fp32_ops", ("1",))],
    )
    assert [run.trial for run in result.confirming] == [2, 3, 4]
