"""A window of a long run, and trials that go on after an interruption."""

import json
import math
import signal
import sys
from unittest import mock

import pytest

from autotune.core.trial import Fault
from autotune.study import read_snapshot
from autotune.study.trial_store import TrialStore
from tests.support.project import wait_until
from tests.support.toy import CURED, Toy

LONG_JOB = """\
import json, math, random, sys
config, first = json.load(open(sys.argv[1])), int(sys.argv[3]) if sys.argv[2:] else 0
print(json.dumps({"event": "start", "pids": [], **config}), file=open("journal.jsonl", "a"))
random.seed(config["seed"])
for step in range(first + 10, 20001, 10):
    drift = max(0, step - 12000) / 1000 * (config["loss_scale"] != 1024)
    print(f"step {step} loss {(1 + 4 * math.exp(-step / 2000) + drift) * random.gauss(1, 0.05):.4f}", flush=True)
    step > 13000 and __import__("time").sleep(0.01)
"""


@pytest.fixture
def long_job(tmp_path):
    toy = Toy(tmp_path)
    toy.script.write_text(LONG_JOB)
    lines = (f"step {step} loss {1 + 4 * math.exp(-step / 2000):.4f}\n" for step in range(10, 20001, 10))
    (tmp_path / "gpu.log").write_text("".join(lines))
    reference = {"log": "gpu.log", "window": [11500, 13000], "tolerance": "3%"}
    checkpoint = {"args": "--from 11500"}
    return toy.edit(
        {"reference": reference, "trial.steps": 20000, "trial.from_checkpoint": checkpoint, "trial.log.metric": None}
    )


def test_a_late_fault_is_cured_and_confirmed_for_under_half_a_run(long_job):
    assert long_job.answer() == CURED
    result = long_job.result()
    assert result["window"] == [11500, 13000]
    assert "steps 11500 to 13000 only: the whole run was not tried" in result["summary"]
    assert len({run["seed"] for run in result["confirming"]}) >= 3
    assert 0.2 < result["cost"]["full_runs"] < 0.5


def test_a_trial_that_begins_elsewhere_is_noticed_and_can_be_mended(long_job):
    for args, words in [([], "began at step 0"), ("--from 12500", "began at step 12500")]:
        status, message = long_job.edit({"trial.from_checkpoint.args": args}).answer()
        assert status == 3
        assert words in message
    assert long_job.edit({"trial.from_checkpoint.args": "--from 11000"}).answer() == CURED


def test_one_report_of_a_trial_that_began_late_is_not_taken_for_the_steps_before(long_job):
    long_job.edit({"trial.from_checkpoint.args": "--from 12900", "reference.tolerance": "0.5%"})
    status, message = long_job.answer()
    assert (status, "began at step 12900" in message, long_job.runs) == (3, True, 1)


def test_a_checkpoint_that_has_left_the_reference_already_rules_nothing_out(long_job):
    long_job.replace(long_job.script, "+ drift)", "+ drift + 0.5)")
    assert long_job.answer()[0] == "inconclusive"
    assert ("parted before the window" in long_job.said, long_job.result()["ruled_out"]) == (True, [])


def test_a_window_without_the_fault_says_so(long_job):
    long_job.edit({"reference.window": [5000, 6500], "trial.from_checkpoint.args": "--from 5000"})
    assert long_job.answer() == ("inconclusive", {})
    assert "not reproduced" in long_job.said


def test_a_checkpoint_that_restores_the_seed_needs_the_users_word(long_job):
    long_job.replace(long_job.script, 'config["seed"]', "0")
    assert long_job.answer()[0] == "inconclusive"
    assert "accept: [same-seed]" in long_job.said
    assert long_job.edit({"accept": "same-seed"}).answer() == CURED
    assert "repeats on your own seed" in long_job.said


@pytest.mark.parametrize(
    ("edit", "key"),
    [
        ({"reference.window": [13000, 11500]}, "reference.window"),
        ({"reference.window": [19000, 25000], "trial.steps": None}, "reference.window"),
        ({"reference.window": [11500, 11520]}, "reference.window"),
        ({"reference.tolerance": 0.5}, "reference.tolerance"),
        ({"trial.resume": {"checkpoint": "../last.ckpt", "args": []}}, "trial.resume.checkpoint"),
    ],
)
def test_a_mistaken_key_is_named_before_any_trial(long_job, edit, key):
    status, message = long_job.edit(edit).answer()
    assert (status, long_job.runs) == (2, 0)
    assert key in message


def resumable(path, interruption):
    """It saves every ten steps. The first run of the right recipe meets `interruption` at step 35."""
    toy = Toy(
        path,
        before="first = int(open(sys.argv[4]).read()) if sys.argv[3:] else 0\n"
        "good and print(first, file=open('starts', 'a'), flush=True)",
        step="step % 10 or open(f'{sys.argv[2]}/{step}.ckpt', 'w').write(str(step))\n"
        f"    if good and step == 35 and not os.path.exists('met'): os.mkdir('met'); {interruption}",
    )
    toy.replace(toy.script, "range(1,", "range(first + 1,")
    toy.replace(toy.target, "{config}", "{config} {out}")
    resume = {"checkpoint": "{out}/*.ckpt", "args": "--resume {checkpoint}"}
    return toy.edit({"trial.resume": resume, "trial.cleanup": "*.ckpt"})


def check_resumed(toy, starts, steps):
    assert (toy.path / "starts").read_text().split()[: len(starts)] == starts
    history = read_snapshot(toy.out).history
    resumed = next(trial.outcome for trial in history if trial.outcome.metric and trial.plan.recipe["loss_scale"] > 1)
    assert [step for step, _ in resumed.curve.loss] == list(range(1, 41))
    assert resumed.cost.steps == steps


@pytest.mark.parametrize(
    ("spoiled", "starts", "steps"),
    [((), ["0", "30"], 45), ((30,), ["0", "20"], 55), ((20, 30), ["0", "0"], 40)],
    ids=["newest", "the one before", "afresh"],
)
def test_a_lost_trial_goes_on_from_the_newest_checkpoint_that_loads(tmp_path, spoiled, starts, steps):
    spoil = f"[(time.sleep(0.02), open(f'{{sys.argv[2]}}/{{n}}.ckpt', 'w').write('half')) for n in {spoiled}]"
    toy = resumable(tmp_path, f"{spoil}; os.kill(os.getpid(), 9)")
    assert toy.answer() == CURED
    check_resumed(toy, starts, steps)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_a_trial_goes_on_after_its_driver_has_ended(tmp_path, sent):
    toy = resumable(tmp_path, "time.sleep(900)")
    driver = toy.start()
    wait_until((tmp_path / "met").exists)
    driver.send_signal(sent)
    driver.communicate()
    assert toy.answer() == CURED
    check_resumed(toy, ["0", "30"], 45)


def test_a_study_of_days_says_so_first(tmp_path):
    toy = Toy(tmp_path).edit({"reference.log": "gpu.log"})
    lines = (f"2026-01-0{day} 00:00:00 step {8 * day} loss {1 / day}\n" for day in range(1, 6))
    (tmp_path / "gpu.log").write_text("".join(lines))
    first = json.loads(toy.run("--dry-run", "--json").stdout)["plan"][0]
    assert all(words in first for words in ("days", "autotune probe", "reference.window"))
    assert first in toy.run().stdout.splitlines()[0]

    window = {"log": "gpu.log", "window": [8, 32], "tolerance": "3%"}  # 24 steps of 3 hours, in each of four runs
    toy.out = tmp_path / "window"
    assert "12.0 days" in toy.edit({"reference": window}).run("--dry-run").stdout.splitlines()[0]


def test_a_resumed_trial_that_ends_as_its_driver_dies_is_paid_for_once(tmp_path):
    toy = resumable(tmp_path, "os.kill(os.getpid(), 9)")
    end = TrialStore.end

    def die(store, number, outcome):
        return sys.exit(1) if outcome.inherited else end(store, number, outcome)

    with mock.patch.object(TrialStore, "end", die):
        toy.run()
    assert toy.answer() == CURED
    lost = next(t.outcome for t in read_snapshot(toy.out).history if t.outcome.fault is Fault.LOST)
    assert lost.cost.steps == 0
    check_resumed(toy, ["0", "30"], 45)
