import math
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from autotune.cli import inspect
from autotune.report.live import sparkline
from autotune.report.markdown import escape, summary
from autotune.report.result import read_result, result_of
from autotune.report.terminal import print_verdict
from tests.report import snapshots
from tests.support.project import AUTOTUNE, Project

pytestmark = pytest.mark.xdist_group("report")


def test_the_report_command_writes_the_page_or_prints_the_change_and_the_seeds(recovered, run_folder, capsys):
    (run_folder / "report.html").unlink()
    inspect.report(run_folder)
    assert capsys.readouterr().out == f"{run_folder / 'report.html'}\n"
    assert f"autotune export {run_folder} --apply" in (run_folder / "report.html").read_text()

    inspect.report(run_folder, markdown=True)
    text = capsys.readouterr().out
    assert text.startswith("## Recovered: scripted")
    assert r"fp32_ops: \[\] -> \[Softmax\]" in text
    for run in recovered.result()["confirming"]:
        assert f"- seed {run['seed']}: passed with {run['metric']:.5g}" in text


def test_a_recovered_verdict_says_how_to_keep_the_change(run_folder, capsys, monkeypatch):
    monkeypatch.chdir(run_folder.parent)
    inspect.status(run_folder)
    assert "Apply      autotune export run --apply\n" in capsys.readouterr().out


def test_every_form_of_a_verdict_has_its_short_seeds_its_scope_and_its_checkpoint(tmp_path, capsys):
    study = snapshots.six_seeds()
    print_verdict(study)
    for text in (capsys.readouterr().out, summary(study)):
        for words in ("seed 2: missed with 0.878", "seed 7: short run", study.verdict.scope, "/out/last.pt"):
            assert words in text
        assert "keep one line in fp32 (fp32_ops: " in text
    (tmp_path / "result.json").write_text(result_of(study, study.verdict).to_json())
    result = read_result(tmp_path)
    assert (result.checkpoint, result.scope) == ("/out/last.pt", study.verdict.scope)
    assert [[run.seed for run in runs] for runs in (result.confirming, result.short_confirming)] == [
        [1, 2, 3, 4, 5, 6],
        [7],
    ]


def test_markdown_keeps_code_as_code():
    assert escape("Set `a*b`, not *c* or `d|e` `") == r"Set `a*b`, not \*c\* or d\|e \`"


def test_a_terminal_gets_a_live_table(tmp_path):
    project = Project(tmp_path, failure="none").edit({"name": "bold", "budget.trials": 6})
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100"}
    with subprocess.Popen([*AUTOTUNE, *project.arguments()], stdout=terminal, stderr=terminal, env=env) as driver:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a pty says that its other end has closed
            while chunk := os.read(screen, 65536):
                shown += chunk
    assert driver.returncode == 0
    for expected in ("Progress", "█", "Budget left: 2 of 6 trials", "Recovered."):
        assert expected in shown.decode()


def test_a_sparkline_marks_what_is_not_finite():
    assert (sparkline([]), sparkline([2, 2]), sparkline([8, 1, math.nan])) == ("", "▁▁", "█▁!")
