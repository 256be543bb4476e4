"""Whole studies of jobs that break a premise, and of ordinary ones that look like them."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import autotune
from tests.support.toy import CURED, Toy

STEADY = "loss = 0.2 + 2 * 0.9 ** (step + learnt)"  # no recipe is stopped early


def test_other_units_stop_the_study_after_one_run_which_is_kept(tmp_path):
    toy = Toy(tmp_path, loss=STEADY).edit({"reference.value": 0.9, "reference.tolerance": 0.01})
    status, message = toy.answer()
    assert (status, toy.runs) == (2, 1)
    assert "percentage" in message
    assert "percentage" in (toy.out / "report.html").read_text()
    assert "units differ by a factor of 100" in (toy.out / "report.html").read_text()  # Plotly has the word too
    assert not (toy.out / "best.yaml").exists()
    assert toy.edit({"reference.value": 90, "reference.tolerance": 1}).answer() == CURED
    assert [entry["loss_scale"] for entry in toy.journal("start")].count(1) == 1


def test_a_missing_last_evaluation_is_that_recipes_failure(tmp_path):
    step = "step in (10, 20, 30) and print('acc', random.gauss(90, 0.1))"
    assert Toy(tmp_path, loss=STEADY, step=step, after="good or sys.exit()").answer() == CURED


def test_a_job_that_never_evaluates_at_its_end_needs_the_users_word(tmp_path):
    step = "step in (10, 20, 30) and print('acc', random.gauss(90 if good else 70, 0.1))"
    toy = Toy(tmp_path, loss=STEADY, step=step, after="sys.exit()")
    assert toy.answer()[0] == "inconclusive"
    assert "accept: [final-evaluation]" in toy.said
    assert toy.edit({"accept": "final-evaluation"}).answer() == CURED
    assert "before the run's end" in toy.said


def test_a_seed_that_does_nothing_is_inconclusive_until_it_is_mended(tmp_path):
    toy = Toy(tmp_path).edit({"trial.knobs.seed": {"env": "UNREAD"}})
    assert toy.answer()[0] == "inconclusive"
    assert "the seed had no effect" in toy.said
    assert toy.edit({"trial.knobs.seed": {"key": "seed"}}).answer() == CURED


def test_a_knob_that_does_nothing_rules_nothing_out(tmp_path):
    toy = Toy(tmp_path, loss=STEADY).edit({"trial.knobs.loss_scale": {"env": "UNREAD"}, "trial.start.loss_scale": 1})
    assert toy.answer()[0] == "inconclusive"
    assert "trial.knobs.loss_scale" in toy.said


@pytest.mark.parametrize("folder", ["repo/saved", "elsewhere"])
def test_a_trial_that_resumes_from_anothers_checkpoint_stops_the_study(tmp_path, folder):
    path = tmp_path / folder / "last.json"
    before = f"learnt = json.load(open('{path}')) if os.path.exists('{path}') else 0"
    toy = Toy(tmp_path / "repo", before=before, loss=STEADY, after=f"json.dump(learnt + 40, open('{path}', 'w'))")
    path.parent.mkdir()
    status, message = toy.answer()
    assert (status, toy.runs) == (2, 2)
    assert "checkpoint" in message
    assert (str(path) in message) == (folder != "elsewhere")


def test_a_cached_model_a_counter_and_an_unread_checkpoint_are_ordinary(tmp_path):
    before = (
        "[os.path.exists(name) or open(name, 'w').write('0') for name in ('pretrained.pth', 'count')]\n"
        "open('pretrained.pth').read(); count = int(open('count').read()); open('count', 'w').write(str(count + 1))"
    )
    after = "open('best.ckpt', 'w').write('1'); open('best.ckpt').read()"
    assert Toy(tmp_path, before=before, loss=STEADY, after=after).answer() == CURED


def test_trials_that_share_a_log_run_one_at_a_time(tmp_path):
    toy = Toy(tmp_path, before="sys.stdout = open('all.log', 'a')").edit({"trial.log.files": "all.log"})
    assert toy.answer(parallel=2) == CURED
    assert "one at a time" in toy.said


def test_a_short_reference_curve_is_warned_of_and_limits_the_verdict(tmp_path):
    toy = Toy(tmp_path, loss=STEADY).by_curve(steps=10)
    assert "steps 1 to 10 of 40" in toy.run("--dry-run").stdout
    toy.answer()
    assert "steps 1 to 10 of 40" in toy.said


@pytest.mark.parametrize(("logs", "factor"), [(["reference.log"] * 2, 1), ("reference.log", 0)])
def test_take_curve_refuses_several_logs_and_a_loss_of_zero(tmp_path, logs, factor):
    toy = Toy(tmp_path).by_curve(factor).edit({"reference.log": logs})
    status, message = toy.answer()
    assert (status, toy.runs, toy.out.exists()) == (2, 0, False)
    assert "reference.log" in message


def test_study_db_alone_holds_every_trial_and_no_shared_file_holds_a_secret(tmp_path):
    toy = Toy(tmp_path, before="print(sys.argv, config); good or sys.exit(f'refused {config}')")
    toy.config.write_text('{"loss_scale": 1, "seed": 1, "wandb": {"api_key": "KeyInTheConfig"}}')
    toy.replace(toy.target, "{config}", "{config} --hf-token TokenInTheCommand")
    result = autotune.run(toy.target, out=toy.out, engine="local", parallel=1)

    with closing(sqlite3.connect(shutil.copy(toy.out / "study.db", tmp_path / "copy.db"))) as copy:
        assert copy.execute("select count(*) from trials").fetchone() == (result.cost.trials,)
    files = [path for path in toy.out.rglob("*") if path.is_file() and path.name not in ("config.json", "best.yaml")]
    assert [path.name for path in files if b"InTheC" in path.read_bytes()] == []
    assert "KeyInTheConfig" in (toy.out / "best.yaml").read_text()


@pytest.mark.parametrize(("value", "status"), [(None, 2), (75.3, 2), (90, 0)])
def test_a_goal_from_a_log_that_was_cut_short_is_refused_even_if_it_is_copied(tmp_path, value, status):
    (tmp_path / "gpu.log").write_text("step 10/40 loss 0.9\nacc 60\nstep 20/40 loss 0.44\nacc 75.3\n")
    toy = Toy(tmp_path).edit({"reference.log": "gpu.log", "reference.value": value})
    assert toy.run("--dry-run").returncode == status
