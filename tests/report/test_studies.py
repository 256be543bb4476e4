"""Whole studies, as their report and their dashboard show them in a browser."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli import inspect
from autotune.study import read_snapshot
from tests.report.dashboard import api, dashboard, open_page, open_trial
from tests.support.browser import open_report
from tests.support.postgres import PASSWORD, postgres
from tests.support.project import Project, wait_until

pytestmark = pytest.mark.xdist_group("report")
TRAINER = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("trainer.py"))])


def project_with(path, **scores):
    """It starts at O2 on seed 0. Only its log says how long a run is."""
    edits = {"trial.command": f"{TRAINER} {{config}}", "search": {"amp_level": {"choices": sorted(scores)}}}
    return Project(path, scores=scores).edit(edits | {"trial.steps": None, "trial.log": None})


def report_of(browser, project, storage=None):
    inspect.report(project.out, storage=storage)
    page, _, errors = open_report(browser, project.out / "report.html")
    assert errors == []
    return page


def paused(project, storage=None):
    """The numbers of the trials that wait at step 20."""
    snapshot = (project.out / "trials").exists() and read_snapshot(project.out, storage)
    return [progress.number for progress in snapshot.progress if progress.step == 20] if snapshot else []


def test_a_recipe_that_passes_only_on_the_users_seed_is_called_that_with_each_seeds_result(browser, tmp_path):
    project = project_with(tmp_path, O2=[0.7], O1=None, O0=[0.9, 0.7])
    done = project.run()
    page = report_of(browser, project)
    assert (done.returncode, page.inner_text("h1")) == (1, "Not recovered")
    assert re.search("pass.* on your own seed.* fail.* on fresh", page.inner_text(".summary"))
    assert "misses too" not in page.inner_text(".first")
    recipe, own, *fresh = page.locator(".seeds li").all_inner_texts()
    assert (recipe, own.partition(" with")[0]) == ("amp_level=O0", "your own seed, in the search: passed")
    assert any("missed with 0." in seed for seed in fresh)
    assert all(seed in done.stdout for seed in (own, *fresh))

    crashed = page.locator("#trials tr[id]", has=page.locator(".invalid")).first
    crashed.get_by_role("button").click()
    *_, before, bar, error = crashed.locator("+ tr pre").inner_text().splitlines()
    assert (before, bar[:5], error[:10]) == ("Evaluating the last checkpoint", " 99%|", "ValueError")


def test_an_inconclusive_study_lists_every_recipe_and_following_its_advice_brings_no_caution(browser, tmp_path):
    project = project_with(tmp_path, O2=[0.7], O1=[0.72], O0=[0.9]).edit({"confirm.runs": 1})
    git = ["git", "-c", "user.name=Li", "-c", "user.email=li@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Port"]):
        subprocess.run([*git, *words], cwd=tmp_path, check=True, capture_output=True)
    done = project.run()
    page = report_of(browser, project)
    assert page.inner_text("h1") == "Inconclusive"
    rows = [row.split("\t")[:2] for row in page.locator("#recipes tr:has(td)").all_inner_texts()]
    assert len(rows) == len({trial.plan.recipe for trial in read_snapshot(project.out).history})
    assert (dict(rows)["your config"], dict(rows)["amp_level=O0"]) == ("ruled out", "not ruled out")
    assert all(f"{recipe} is {status}" in done.stdout for recipe, status in rows)
    assert len(project.result()["recipes"]) == len(rows)

    assert project.edit({"confirm.runs": 3}).run().returncode == 0
    assert "git" not in " ".join(report_of(browser, project).locator(".cautions").all_inner_texts())


def test_on_postgresql_the_dashboard_follows_a_tighter_tolerance_and_a_killed_driver(browser, tmp_path):
    project = project_with(tmp_path, O2=[0.89], O0=[0.9])
    with postgres() as storage:
        assert project.run("--storage", storage).returncode == 0
        assert report_of(browser, project, storage).inner_text("h1") == "Recovered"
        assert PASSWORD not in (project.out / "report.html").read_text()
        with dashboard(project.out, storage) as url:
            page = open_page(browser, f"{url}/note")
            page.get_by_text("Recovered: scripted").wait_for()

            (project.path / "hold").touch()
            with project.edit({"reference.tolerance": 0.005}).start("--storage", storage) as driver:
                try:
                    (number,) = wait_until(lambda: paused(project, storage))
                    page.reload()
                    page.get_by_text("Running: scripted").wait_for()
                finally:
                    driver.kill()
                    (project.path / "hold").unlink()
            page.reload()
            page.get_by_text("Unfinished: scripted").wait_for()
            shown = wait_until(lambda: len(study := api(url, "GET")["trials"]) > number and study)
            assert "missed with accuracy 0.8" in shown[0]["note"]["body"]
            text = open_trial(browser, url, number).inner_text("main")
            assert ("cut off with its driver" in text, "Running" in text) == (True, False)
        assert report_of(browser, project, storage).inner_text("h1") == "Unfinished"


def test_under_ray_the_first_trials_show_their_progress_and_one_can_be_failed_beside_another(browser, tmp_path):
    project = project_with(tmp_path, O2=[0.7], O1=[0.72], O0=[0.9]).edit({"trial.resources": {"CPU": 0.5}})
    (project.path / "hold").touch()
    driver = project.start(engine="ray", parallel=2)
    try:
        wait_until(lambda: paused(project) == [0, 1], 300)
        page = report_of(browser, project)
        running = page.locator("#running li").all_inner_texts()
        assert [bool(re.search(r"step 20 of 200, loss .*, about .* left", line)) for line in running] == [True, True]
        assert page.locator("#running progress[max='200']").count() == 2
        assert re.search(r"0\.2 full runs in 2 trials, (?!0 )[\d.]+ device-", page.inner_text(".first dl"))

        with dashboard(project.out) as url:
            trial = open_trial(browser, url, 1)
            trial.get_by_role("button", name="Fail Trial").click()
            trial.get_by_text("Successfully updated trial").wait_for()
        wait_until(lambda: 1 not in (now := paused(project)) and 0 in now)
    finally:
        (project.path / "hold").unlink()
        driver.communicate()

    page = report_of(browser, project)
    assert "you ended it in Optuna" in page.inner_text("#trial-1")
    assert page.locator("#trials tr[id]").count() == len(project.study().trials)
    with dashboard(project.out) as url:
        open_page(browser, f"{url}/note").get_by_text(f"{page.inner_text('h1')}: scripted").wait_for()
