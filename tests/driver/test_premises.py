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
    assert str(path) in message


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


SAVES = "json.dump(acc, open('saved/best.pt', 'w'))"
TESTS_THE_SAVED = "acc = json.load(open('saved/best.pt'))"


def with_checkpoint(toy, name="saved/best.pt", text="90.0"):
    (path := toy.path / name).parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_the_users_checkpoint_is_put_back_and_the_confirming_runs_is_kept(tmp_path):
    toy = Toy(tmp_path, loss=STEADY, after=SAVES)
    theirs = with_checkpoint(toy, text="trained for a week")
    assert toy.answer() == CURED
    assert theirs.read_text() == "trained for a week"
    assert "best.pt" in toy.said
    for run in toy.result()["confirming"]:
        kept = toy.out / "trials" / str(run["trial"]) / "out/saved/best.pt"
        assert float(kept.read_text()) == pytest.approx(run["metric"], abs=1e-3)


@pytest.mark.parametrize("mode", "wa")
def test_a_reference_log_that_the_trainer_writes_stays_the_reference(tmp_path, mode):
    toy = Toy(tmp_path, loss=STEADY, after=f"print('acc', acc, file=open('gpu.log', '{mode}'))")
    log = with_checkpoint(toy, "gpu.log", text := "step 40 loss 0.2\nacc 90.0\n")
    toy.edit({"reference.value": None, "reference.log": "gpu.log", "budget.trials": 1}).answer()
    assert log.read_text() == text
    log.write_text("step 40 loss 0.2\nacc 70.0\n")  # by a run of the port by hand
    status, message = toy.edit({"budget.trials": 30}).answer()
    (copy,) = (toy.out / "reference-logs").iterdir()
    assert (status, str(copy) in message) == (2, True)
    shutil.copy(copy, log)
    assert toy.answer() == CURED


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("saved/best.pt", {"after": TESTS_THE_SAVED}),
        ("saved/net.pt", {"before": "open('saved/net.pt').read()", "after": "open('saved/net.pt', 'w')"}),
        ("saved/net.pt", {"after": "acc = json.load(open('saved/net.pt'))"}),
        ("saved/net-9.pt", {"after": "open('saved/net-7.pt', 'w'); open('saved/net-9.pt').read()"}),
        ("results/summary.txt", {"after": "open('net.pt', 'w'); acc = json.load(open('results/summary.txt'))"}),
        ("saved/first.json", {"before": "print('Found saved/first.json, so skipping stage 1')"}),
    ],
)
def test_a_checkpoint_from_before_the_study_gives_no_verdict(tmp_path, name, lines):
    toy = Toy(tmp_path, loss=STEADY, **lines)
    with_checkpoint(toy, name)
    status, message = toy.answer()
    assert (status, name in message) == (2, True)


@pytest.mark.parametrize(
    ("name", "flag"), [("weights/resnet.pth", ""), ("teacher/best.pt", ""), ("gpu/best.pt", " --from gpu/best.pt")]
)
def test_pretrained_weights_are_ordinary(tmp_path, name, flag):
    before = f"open('{name}').read(); print('{name} already exists, skipping the download of the training data')"
    toy = Toy(tmp_path, loss=STEADY, before=before)
    toy.replace(toy.target, "{config}", "{config}" + flag)
    with_checkpoint(toy, name)
    assert toy.answer() == CURED


def test_a_stage_that_an_earlier_trial_ran_is_not_skipped_in_silence(tmp_path):
    before = (
        "for step in range(1, 1 if os.path.exists('one') else 21): print('step', step, 'loss', 3 - step / 10)\n"
        "good = json.load(open('one')) if os.path.exists('one') else good; json.dump(good, open('one', 'w'))"
    )
    status, message = Toy(tmp_path, loss=STEADY, before=before).answer()
    assert (status, "trial 0 had written" in message) == (2, True)


def test_trials_that_shared_a_checkpoint_side_by_side_run_again_alone(tmp_path):
    wait = "while open('journal.jsonl').read().count('start') < 2: time.sleep(0.01)"
    after = f"{wait}\ntime.sleep(0.3 * (not good)); {SAVES}; time.sleep(0.3 + 0.4 * good); {TESTS_THE_SAVED}"
    toy = Toy(tmp_path, loss=STEADY, after=after)
    (tmp_path / "saved").mkdir()
    assert toy.answer(parallel=2) == CURED
    assert "one at a time" in toy.said


def test_an_edit_to_a_config_that_the_target_does_not_list_is_noticed(tmp_path):
    toy = Toy(tmp_path, loss=STEADY, before="open('model.yaml')", after="json.dump(acc, open('result.json', 'w'))")
    for name, text in {"model.yaml": "base: base.yaml", "base.yaml": "depth: 1", "result.json": "0"}.items():
        (tmp_path / name).write_text(text)
    assert toy.answer() == CURED
    (tmp_path / "result.json").write_text("1")
    assert toy.answer() == CURED
    (tmp_path / "base.yaml").write_text("depth: 2")
    status, message = toy.answer()
    assert (status, "base.yaml" in message) == (2, True)


def test_two_test_sets_that_disagree_are_asked_about_once(tmp_path):
    after = "print(f'[hard] acc {acc:.2f}'); print(f'[easy] acc {random.gauss(90, 0.1):.2f}'); sys.exit()"
    toy = Toy(tmp_path, loss=STEADY, after=after)
    status, message = toy.answer()
    assert (status, toy.runs, "[hard] acc" in message) == (2, 1, True)
    assert toy.edit({"trial.log.metric": r"\[hard\] acc (\S+)"}).answer() == CURED
    assert [entry["loss_scale"] for entry in toy.journal("start")].count(1) == 1


@pytest.mark.parametrize("shows", ["print('loss_scale: 1')", "pass"])
def test_a_flag_that_never_reaches_a_noisy_trainer_rules_nothing_out(tmp_path, shows):
    toy = Toy(tmp_path, loss=STEADY, before=f"random.seed(); {shows}")
    flag = "--loss-scale" if "print" in shows else "--amp-scale"
    toy.edit({"trial.knobs.loss_scale": {"flag": flag}, "trial.start.loss_scale": 1})
    assert toy.answer()[0] == "inconclusive"
    assert "trial.knobs.loss_scale" in toy.said


def test_a_loss_scale_that_acts_as_a_learning_rate_is_named(tmp_path):
    toy = Toy(tmp_path, loss="loss = 0.2 + 2 * 0.98 ** (step * config['loss_scale'] / 256)")
    toy.config.write_text('{"loss_scale": 256, "seed": 1}')
    status, message = toy.edit({"search.loss_scale": [256, 1024]}).answer()
    assert (status, "acts as a learning rate" in message) == (2, True)


def test_a_job_that_stops_on_a_plateau_need_not_say_so_in_english(tmp_path):
    step = "print('acc', random.gauss(90 if good else 70, 0.1)); step == 25 and sys.exit(print('提前结束'))"
    toy = Toy(tmp_path, loss=STEADY, step=step).edit({"trial.steps": None, "trial.log.step": None})
    toy.replace(toy.script, "step {step} ", "step {step}/40 ")
    assert toy.answer() == CURED


def test_a_run_folder_is_as_private_as_the_config_and_holds_no_token(tmp_path):
    toy = Toy(tmp_path, before="print(sys.argv, config); good or sys.exit(f'refused {config} {sys.argv}')")
    toy.config.write_text('{"loss_scale": 1, "seed": 1, "headers": {"Authorization": "Bearer Concealed0123"}}')
    toy.replace(toy.target, "{config}", "{config} https://store.invalid/a?X-Amz-Signature=Concealed4567")
    toy.config.chmod(0o640)
    assert toy.answer() == CURED
    assert toy.out.stat().st_mode & 0o007 == 0
    files = [path for path in toy.out.rglob("*") if path.is_file() and path.name not in ("config.json", "best.yaml")]
    assert [path.name for path in files if b"Concealed" in path.read_bytes()] == []


def test_an_evaluation_of_a_checkpoint_that_the_trial_did_not_write_gives_no_verdict(tmp_path):
    evaluation = {"command": "sh -c 'echo acc $(cat saved/best.pt)'", "metric": r"acc (\S+)"}
    toy = Toy(tmp_path, loss=STEADY).edit({"trial.evaluate": evaluation})
    with_checkpoint(toy)
    status, message = toy.answer()
    assert (status, toy.runs, "saved/best.pt" in message) == (2, 1, True)


def test_a_result_that_an_earlier_trial_stored_is_not_this_trials(tmp_path):
    before = "os.path.exists('done.json') and sys.exit(print('acc', json.load(open('done.json'))))"
    toy = Toy(tmp_path, loss=STEADY, before=before, after="json.dump(acc, open('done.json', 'w'))")
    status, message = toy.edit({"trial.steps": None}).answer()
    assert (status, toy.runs, "done.json" in message) == (2, 2, True)


def test_a_job_with_no_randomness_is_confirmed_by_repeats_on_the_users_word(tmp_path):
    toy = Toy(tmp_path, before="random.seed(config['loss_scale'])")
    assert toy.answer()[0] == "inconclusive"
    assert "accept: [same-seed]" in toy.said
    assert toy.edit({"accept": "same-seed"}).answer() == CURED


def test_an_evaluation_that_prints_two_test_sets_is_asked_about(tmp_path):
    command = "sh -c 'echo [hard] acc $(cat {out}/acc); echo [easy] acc 90.5'"
    toy = Toy(tmp_path, loss=STEADY, after="json.dump(acc, open(sys.argv[1].replace('config.json', 'out/acc'), 'w'))")
    status, message = toy.edit({"trial.evaluate": {"command": command, "metric": r"acc (\S+)"}}).answer()
    assert (status, "Set trial.evaluate.metric" in message) == (2, True)
    assert toy.edit({"trial.evaluate.metric": r"hard. acc (\S+)"}).answer() == CURED


def test_a_flag_that_another_config_may_override_rules_nothing_out(tmp_path):
    toy = Toy(tmp_path, loss=STEADY, before="random.seed(); open('site.json')")
    (tmp_path / "site.json").write_text('{"loss_scale": 1}')
    toy.edit({"trial.knobs.loss_scale": {"flag": "--loss-scale"}, "trial.start.loss_scale": 1})
    assert toy.answer()[0] == "inconclusive"
    assert "site.json sets it too" in toy.said


def test_a_verdict_is_called_emulated_only_if_the_trainer_was(tmp_path):
    toy = Toy(tmp_path / "plain").edit({"trial.emulate": "ascend910a"})
    status, message = toy.answer()
    assert (status, "ascend910a was not emulated" in message) == (3, True)
    tells = "print(json.dumps({'emulated': 1}), file=open(os.environ['AUTOTUNE_EVENTS'], 'a'))"
    toy = Toy(tmp_path / "emulated", before=tells).edit({"trial.emulate": "ascend910a"})
    assert toy.answer() == CURED
    assert toy.result()["emulated"] == "ascend910a"
    assert "emulated ascend910a" in toy.result()["summary"]
    assert "emulated ascend910a" in (toy.out / "report.html").read_text()


def test_a_trainer_that_reads_pretrained_weights_may_remove_its_own_output_folder(tmp_path):
    before = "open('weights/resnet.pth').read(); os.rmdir(sys.argv[1].replace('config.json', 'out'))"
    toy = Toy(tmp_path, loss=STEADY, before=before)
    with_checkpoint(toy, "weights/resnet.pth")
    assert toy.answer() == CURED
