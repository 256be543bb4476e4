import json
import math
import os
import pty
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from autotune.report.live import sparkline
from autotune.study import read_snapshot
from autotune.values.errors import BadInputError
from tests.support.browser import PATIENCE_MS, open_report
from tests.support.project import AUTOTUNE, Project, autotune, wait_until

pytestmark = pytest.mark.xdist_group("report")


@contextmanager
def dashboard(folder):
    command = [*AUTOTUNE, "dashboard", folder, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
            yield url
        finally:
            server.terminate()


def test_the_dashboard_shows_the_verdict_and_each_trials_story(browser, studies):
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    with dashboard(studies["recovered"].out) as url:
        page.goto(f"{url}/note")
        page.get_by_text("Recovered: scripted").first.wait_for()
        page.goto(f"{url}/trials?numbers=0")
        page.get_by_text("Ending:").first.wait_for()
        text = page.inner_text("body")
    for expected in ("amp_level", "baseline", "stopped at step", '"failure": "nan"'):
        assert expected in text


def test_a_running_study_has_a_report_and_a_trial_failed_in_the_dashboard_ends(browser, tmp_path):
    project = Project(tmp_path, ranks=1).edit({"budget.trials": 8})
    (project.path / "hold").touch()
    driver = project.start()
    try:
        pids = wait_until(lambda: project.journal("start"))[0]["pids"]
        wait_until(lambda: project.study().trials[0].intermediate_values)
        assert autotune("report", project.out).returncode == 0
        page, _, errors = open_report(browser, project.out / "report.html")
        assert (page.inner_text("h1"), errors) == ("Running", [])
        assert "Your config" in page.text_content("#loss")

        with dashboard(project.out) as url:
            tell = url.partition("/dashboard")[0] + "/api/trials/1/tell"
            request = urllib.request.Request(tell, b'{"state": "Fail"}', {"Content-Type": "application/json"})
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        wait_until(lambda: set(pids).isdisjoint(project.survivors()))
    finally:
        (project.path / "hold").unlink()
        output, complaints = driver.communicate()
    assert "trial 0 cancelled: you ended it in Optuna" in output
    assert (driver.returncode in (0, 1), complaints) == (True, "")


def test_the_markdown_form_has_the_change_and_the_seeds(studies):
    text = autotune("report", studies["recovered"].out, "--markdown").stdout
    assert text.startswith("## Recovered: scripted")
    assert r"| fp32_ops | \[\] | \[Softmax\] |" in text
    for run in studies["recovered"].result()["confirming"]:
        assert f"| {run['trial']} | seed {run['seed']} |" in text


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


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda run: (run / "study.json").unlink(), "holds no study"),
        (lambda run: (run / "study.json").write_text('{"format": 1, "na'), "damaged"),
        (lambda run: (run / "study.json").write_text('{"format": 99}'), "newer autotune"),
        (lambda run: (run / "study.db").unlink(), "study.db is missing"),
        (lambda run: (run / "study.db").write_text("not a database" * 99), "cannot be opened"),
        (lambda run: (run / "study.db").write_text(""), "no study named"),
    ],
)
def test_a_folder_that_cannot_be_read_gets_a_clear_message(studies, tmp_path, damage, message):
    run = shutil.copytree(studies["inconclusive"].out, tmp_path / "run", ignore=shutil.ignore_patterns("study.db-*"))
    damage(run)
    with pytest.raises(BadInputError, match=message):
        read_snapshot(run)
