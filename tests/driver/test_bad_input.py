import pytest

from tests.support.project import TRAINER, Project


def test_a_mistaken_target_exits_2_before_any_trial(project):
    done = project.edit({"reference.tolerence": 0.1, "reference.tolerance": None}).run()
    assert done.returncode == 2
    assert "target.yaml" in done.stderr
    assert "tolerence" in done.stderr
    assert not project.out.exists()


@pytest.mark.parametrize(
    ("option", "value"),
    [("--seed", "-1"), ("--resources", "NPU"), ("--resources", "TPU=2"), ("--address", "x:1"), ("--storage", "db")],
)
def test_a_mistaken_option_is_named(project, option, value):
    done = project.run(option, value)
    assert done.returncode == 2
    assert option in done.stderr
    assert project.journal("start") == []


def test_a_folder_with_someone_elses_files_is_left_alone(project):
    project.out.mkdir()
    (project.out / "best.yaml").write_text("mine")
    assert project.run().returncode == 2
    assert (project.out / "best.yaml").read_text() == "mine"


def test_a_command_that_cannot_start_exits_3_and_can_be_mended(project):
    done = project.edit({"trial.command": "no-such-trainer {config}"}).run()
    assert done.returncode == 3
    assert "no-such-trainer" in done.stderr
    assert project.edit({"trial.command": f"{TRAINER} {{config}}"}).run().returncode == 0


@pytest.mark.parametrize("parallel", [1, 3])
def test_a_command_that_always_fails_exits_3_and_costs_no_budget(project, parallel):
    (project.path / "broken").touch()
    done = project.run(parallel=parallel)
    failures = len(project.journal("start"))
    assert done.returncode == 3
    assert "the data set is not mounted" in done.stderr
    assert failures <= 6

    (project.path / "broken").unlink()
    assert project.run().returncode == 0
    assert project.result()["cost"]["trials"] == len(project.journal("start")) - failures


def test_a_trainer_that_exits_on_nan_has_diverged(tmp_path):
    project = Project(tmp_path, failure="raise")
    assert project.run().returncode == 0
    assert project.study().trials[0].user_attrs["ending"] == "diverged"


@pytest.mark.parametrize(("key", "mended"), [("metric", r"accuracy (\S+)"), ("loss", r"loss (\S+)")])
def test_a_pattern_that_never_matches_is_reported_and_the_trial_is_kept(tmp_path, key, mended):
    project = Project(tmp_path, failure="none")
    done = project.edit({f"trial.log.{key}": r"absent=(\S+)"}).run()
    assert done.returncode == 2
    assert f"trial.log.{key}" in done.stderr
    assert "eval accuracy" in done.stderr
    assert len(project.journal("start")) == 1

    assert project.edit({f"trial.log.{key}": mended}).run().returncode == 0
    assert [entry["seed"] for entry in project.journal("start")].count(0) == 1


def test_a_request_that_no_node_can_meet_lists_what_there_is(project):
    done = project.edit({"trial.resources": {"NPU": 8}}).run("--resources", "NPU=4")
    assert done.returncode == 3
    assert "4" in done.stderr
    assert project.journal("start") == []


def test_a_broken_evaluation_is_mended_without_retraining(tmp_path):
    project = Project(tmp_path, failure="none")
    evaluate = {"command": "cat {checkpoint} missing", "checkpoint": "{out}/weights", "metric": r"accuracy (\S+)"}
    done = project.edit({"trial.evaluate": evaluate, "trial.log.metric": None}).run()
    assert done.returncode == 3
    assert "No such file" in done.stderr

    assert project.edit({"trial.evaluate.command": "cat {checkpoint}"}).run().returncode == 0
    assert [entry["seed"] for entry in project.journal("start")] == [0, 1, 2, 3]
    assert project.result()["cost"]["full_runs"] == 4
    assert {run["metric"] for run in project.result()["confirming"]} == {0.91}


def test_an_error_that_quotes_a_line_hides_its_secret(project):
    project.config.write_text('{"lr": 0.1, "api_key": "KeyInTheConfig" oops}')
    done = project.run()
    assert done.returncode == 2
    assert '"api_key": "***"' in done.stderr
