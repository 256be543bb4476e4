"""A resumed study gives the answer that a new folder would, or refuses the edit."""

import re
import shutil
import subprocess

import pytest

from tests.support.toy import CURED, Toy


def refusal(toy):
    status, message = toy.answer()
    assert status == 2
    return message


def test_stored_curves_are_scored_against_todays_reference(tmp_path):
    toy = Toy(tmp_path).by_curve()
    assert toy.answer() == CURED
    assert "trial.log.loss" in refusal(toy.edit({"trial.log.loss": r"step (\d+)"}))
    toy.edit({"trial.log.loss": r"loss (\S+)$"}).by_curve(0.5)
    assert toy.answer()[0] == "not-recovered"


def test_a_trial_whose_curve_is_gone_runs_again_only_if_its_score_needs_it(tmp_path):
    toy = Toy(tmp_path).by_curve()
    toy.answer()
    runs = toy.runs
    for curve in toy.out.glob("trials/*/curve.json"):
        curve.unlink()
    assert (toy.answer(), toy.runs) == (CURED, runs)
    assert toy.by_curve(0.5).answer()[0] == "not-recovered"
    assert toy.runs > runs


def test_a_stop_for_trailing_is_judged_again_and_proves_nothing_of_a_knob(tmp_path):
    toy = Toy(tmp_path, before="random.seed(0)").by_curve(1 / 1.2)
    assert toy.answer()[0] == "not-recovered"
    assert "no effect" not in toy.said
    assert toy.edit({"reference.tolerance": "30%"}).answer() == CURED


def test_the_best_score_follows_a_mended_mode(tmp_path):
    toy = Toy(tmp_path, step="step == 5 and print('acc 10')").edit({"reference.take": "best", "reference.mode": "min"})
    assert "reference.mode" in refusal(toy)
    assert toy.edit({"reference.mode": "max"}).answer() == CURED


def test_edits_that_change_what_the_trials_mean_are_refused(tmp_path):
    toy = Toy(tmp_path / "repo").edit({"trial.env": {"PAD_TOKEN": "padding", "HF_TOKEN": "hf_first123"}})
    assert toy.answer() == CURED
    shutil.copytree(toy.path, tmp_path / "repo" / "other", ignore=shutil.ignore_patterns("run"))
    target, runs = toy.target.read_text(), toy.runs
    for edit, label in [
        ({"trial.workdir": "other"}, "trial.workdir"),
        ({"trial.steps": 80}, "trial.steps"),
        ({"trial.env.PAD_TOKEN": "another"}, "another"),
        ({"trial.knobs.gain": {"env": "GAIN"}, "trial.start.gain": 5}, "trial.start.gain"),
        ({"trial.evaluate": {"command": "true", "metric": r"(\d)"}}, "trial.evaluate"),
    ]:
        assert label in refusal(toy.edit(edit))
        toy.target.write_text(target)

    toy.edit({"trial.knobs.gain": {"env": "GAIN"}, "trial.env.HF_TOKEN": "hf_second456", "trial.steps": 41})
    moved = Toy(tmp_path / "moved")
    shutil.copytree(toy.path, moved.path, dirs_exist_ok=True)
    assert (moved.answer(), moved.runs) == (CURED, runs)


def test_another_order_of_the_candidates_costs_no_run(tmp_path):
    toy = Toy(tmp_path, before="good = {'A', 'C'} <= set(config['ops'])")
    toy.config.write_text('{"loss_scale": 1, "ops": [], "seed": 1}')
    toy.edit({"trial.knobs.fp32_ops": {"key": "ops"}, "search": {"fp32_ops": {"subset_of": ["A", "B", "C"]}}})
    assert toy.answer() == ("recovered", {"fp32_ops": ["A", "C"]})
    runs = toy.runs
    toy.edit({"search.fp32_ops.subset_of": ["C", "B", "A"]})
    assert (toy.answer(), toy.runs) == (("recovered", {"fp32_ops": ["C", "A"]}), runs)


def test_an_edit_to_the_code_needs_the_users_word_each_time(tmp_path):
    toy = Toy(tmp_path, before="import model")
    model = tmp_path / "model.py"
    for path in (model, tmp_path / "plot.py"):
        path.write_text("width = 1\n")
    assert toy.answer() == CURED
    (tmp_path / "plot.py").write_text("width = 2\n")
    assert toy.answer() == CURED

    model.write_text("width = 2\n")
    name = re.search(r"model\.py.*accept: \[(\S+)\]", refusal(toy), re.DOTALL)[1]
    assert toy.edit({"accept": [name]}).answer() == CURED
    assert "harmless" in toy.said
    assert "model.py" in toy.said
    model.write_text("width = 3\n")
    assert "model.py" in refusal(toy)


def test_an_edit_while_the_study_runs_makes_it_inconclusive(tmp_path):
    toy = Toy(tmp_path, after="config['seed'] > 2 and print('#', file=open('train.py', 'a'))")
    assert toy.answer()[0] == "inconclusive"
    assert "train.py" in toy.said


def test_a_dry_run_plans_the_study_that_would_resume(tmp_path):
    toy = Toy(tmp_path).edit({"confirm.runs": 1})
    toy.answer("--seed", "7")
    toy.edit({"confirm.runs": 3})
    assert toy.run("--dry-run").stdout == toy.run("--dry-run", "--seed", "7").stdout
    assert "trial 0" in toy.run("--dry-run").stdout
    assert (toy.answer(), [entry["seed"] for entry in toy.journal("start")]) == (CURED, [1, 1, 8, 9, 10])
    assert toy.edit({"trial.steps": 80}).run("--dry-run").returncode == 2


@pytest.mark.parametrize("stated", [None, 40])
def test_take_curve_needs_a_whole_run(tmp_path, stated):
    toy = Toy(tmp_path, before="steps = 40 if good else 10").by_curve().edit({"trial.steps": stated})
    assert toy.edit({"trial.evaluate": {"command": "echo 90", "metric": r"(\d+)"}}).answer() == CURED


def test_an_edit_to_a_module_that_is_imported_by_a_computed_name_is_noticed(tmp_path):
    toy = Toy(tmp_path, before="import importlib; importlib.import_module('models.' + 'small')")
    (tmp_path / "models").mkdir()
    for name in ("__init__", "small"):
        (tmp_path / "models" / f"{name}.py").write_text("")
    assert toy.answer() == CURED
    (tmp_path / "models" / "small.py").write_text("depth = 2")
    status, message = toy.answer()
    assert (status, "models/small.py" in message) == (2, True)


def test_an_edit_to_a_tracked_target_file_draws_no_caution(tmp_path):
    toy = Toy(tmp_path).edit({"budget.trials": 1})
    git = "git init -q && git add target.yaml && git -c user.name=a -c user.email=a@b.invalid commit -qm start"
    subprocess.run(git, shell=True, cwd=tmp_path, check=True)
    toy.answer()
    assert toy.edit({"budget.trials": 30}).answer() == CURED
    assert "git" not in toy.said.replace(str(tmp_path), "")
