import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from optuna.trial import TrialState

from tests.engines.bench import processes_with
from tests.support.project import Project, autotune, is_alive, wait_until


def start_and_hold(project, **options):
    (project.path / "hold").touch()
    driver = project.start(**options)
    log = project.out / "trials" / "0" / "train.log"
    wait_until(lambda: driver.poll() is not None or (log.exists() and "step 20 " in log.read_text()))
    assert driver.poll() is None, driver.communicate()
    return driver


@pytest.mark.parametrize("engine", ["local", "ray"])
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "sigkill"])
def test_no_process_outlives_the_driver_and_the_study_resumes(tmp_path, monkeypatch, engine, sent, status):
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    project = Project(tmp_path, ranks=2, failure="none")
    driver = start_and_hold(project, engine=engine)
    assert len(project.survivors()) == 3
    # Ray's workers overwrite their environment, and a supervisor leaves the tree.
    children = processes_with("TEST_MARK", str(tmp_path)) + psutil.Process(driver.pid).children(recursive=True)
    ray_folders = {Path(process.cwd()) for process in children if process.name() == "gcs_server"}
    assert len(ray_folders) == (engine == "ray")

    (os.killpg if sent == signal.SIGINT else os.kill)(driver.pid, sent)

    assert "Traceback" not in driver.communicate()[1]
    assert driver.returncode == status
    wait_until(lambda: not (project.survivors() or any(is_alive(process.pid) for process in children)))
    assert not any(folder.exists() for folder in ray_folders)
    (project.path / "hold").unlink()
    assert project.edit({"budget.trials": 1, "confirm.runs": 1}).run().returncode == 1
    assert [trial.state for trial in project.study().trials] == [TrialState.FAIL, TrialState.COMPLETE]


def test_sigkill_at_any_moment_repeats_no_finished_trial(project):
    moments, recorded = random.Random(1), {}
    for kill in range(7):
        started, driver = len(project.journal("start")), project.start()
        marks = [project.out / "driver.lock", project.out / "study.db"]
        if kill < len(marks):
            wait_until(marks[kill].exists)
        else:
            wait_until(lambda n=started, d=driver: len(project.journal("start")) > n or d.poll() is not None)
            time.sleep(moments.uniform(0, 0.6))
        driver.kill()
        driver.communicate()
        for path in project.out.glob("trials/*/outcome.json"):
            recorded[int(path.parent.name)] = json.loads(path.read_text())["ending"]

    assert project.run().returncode == 0

    trials = project.study().trials
    assert all(trial.state.is_finished() for trial in trials)
    assert all(trials[n].state is TrialState.COMPLETE for n, ending in recorded.items() if ending == "finished")
    plans = [t.system_attrs["autotune"]["plan"] for t in trials if t.state is TrialState.COMPLETE]
    assert max(Counter(json.dumps([plan["recipe"], plan["seed"]]) for plan in plans).values()) == 1
    assert project.survivors() == []


def test_a_second_driver_is_refused_and_status_shows_the_first(project):
    driver = start_and_hold(project)
    second = project.run()
    status = wait_until(
        lambda: (s := json.loads(autotune("status", project.out, "--json").stdout))["trials"][0]["step"] and s
    )
    screen = autotune("status", project.out).stdout
    (project.path / "hold").unlink()
    driver.communicate()

    assert second.returncode == 2
    assert f"process {driver.pid}" in second.stderr
    assert (status["running"], status["verdict"], status["trials"][0]["ending"]) == (True, None, None)
    assert "trial 0 (baseline), your config: step" in screen
    assert driver.returncode == 0


def test_edits_to_the_judging_continue_the_study(project):
    assert project.edit({"confirm.runs": 1}).run().returncode == 1
    before = len(project.journal("start"))

    assert project.edit({"confirm.runs": 3}).run().returncode == 0
    assert len(project.journal("start")) == before + 2

    assert project.edit({"reference.tolerance": 0.03}).run().returncode == 0
    assert len(project.journal("start")) == before + 2

    wider = {"search.amp_level": {"choices": ["O0", "O1", "O2"]}, "reference.value": 0.99}
    assert project.edit(wider).run().returncode == 1
    assert project.result()["verdict"] == "not-recovered"
    assert not (project.out / "best.yaml").exists()


def test_edits_to_the_job_are_refused_with_the_difference(tmp_path):
    project = Project(tmp_path, failure="none")
    project.run()
    result, target, config = project.result(), project.target.read_text(), project.config.read_text()

    for path, old, new in [
        (project.target, "{config}", "{config} --fast"),
        (project.target, "metric: accuracy\n", "metric: top5\n"),
        (project.target, "accuracy (", "top5 ("),
        (project.config, '"lr": 0.1', '"lr": 0.25'),
    ]:
        path.write_text(path.read_text().replace(old, new))
        done = project.run()
        assert done.returncode == 2
        assert new.split()[-1] in done.stderr
        assert project.result() == result
        project.target.write_text(target)
        project.config.write_text(config)


def test_ctrl_c_during_an_evaluation_loses_no_training(tmp_path):
    script = "touch evaluating; while [ -e slow ]; do sleep 0.05; done; cat $0"
    evaluate = {"command": f"sh -c '{script}' {{checkpoint}}", "checkpoint": "{out}/weights", "metric": r"y (\S+)"}
    project = Project(tmp_path, failure="none").edit({"trial.evaluate": evaluate, "trial.log.metric": None})
    (tmp_path / "slow").touch()
    driver = project.start()
    wait_until((tmp_path / "evaluating").exists)
    driver.send_signal(signal.SIGINT)
    driver.communicate()
    (tmp_path / "slow").unlink()

    assert (driver.returncode, project.run().returncode) == (130, 0)
    assert [entry["seed"] for entry in project.journal("start")] == [0, 1, 2, 3]
    assert project.edit({"trial.evaluate.command": "cat {checkpoint}"}).run().returncode == 2
