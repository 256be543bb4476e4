import json
import re
import subprocess

import pytest
import yaml
from optuna.trial import TrialState

import autotune
from tests.support.project import Project
from tests.support.toy import Toy


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_failing_config_is_recovered_confirmed_and_exported(tmp_path, engine):
    project = Project(tmp_path / "my repo 仓库", failure="rise", pace=0.01, ranks=1)
    users_config = project.config.read_bytes()

    done = project.run("--json", engine=engine, parallel=2)

    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result) == (0, "recovered", project.result())
    assert [(c["knob"], c["from"], c["to"]) for c in result["changes"]] == [("fp32_ops", [], ["Softmax"])]
    assert yaml.safe_load((project.out / "best.yaml").read_text()) == json.loads(users_config) | {
        "fp32_ops": ["Softmax"]
    }
    assert project.config.read_bytes() == users_config
    assert project.survivors() == []
    assert "no effect" not in " ".join(result["cautions"])

    confirming = {run["trial"]: run["seed"] for run in result["confirming"]}
    assert len(set(confirming.values())) >= 3
    assert set(confirming) <= {entry["trial"] for entry in project.journal("end")}
    earlier_seeds = {entry["seed"] for entry in project.journal("start") if entry["trial"] < min(confirming)}
    assert earlier_seeds.isdisjoint(confirming.values())

    first = project.study().trials[0]
    assert first.state is TrialState.PRUNED
    assert first.system_attrs["autotune"]["outcome"]["findings"][0]["evidence"] == first.user_attrs["reason"] != ""
    assert 0 not in {entry["trial"] for entry in project.journal("end")}


def test_a_config_that_was_fine_is_left_unchanged(tmp_path):
    project = Project(tmp_path, failure="none")
    result = autotune.run(project.target, out=project.out, engine="local", parallel=1)
    assert (result.verdict, result.changes) == ("recovered", ())
    assert result == autotune.read_result(project.out)
    assert (project.out / "best.yaml").read_bytes() == project.config.read_bytes()


def test_an_unreachable_reference_is_not_recovered(project):
    done = project.edit({"reference.value": 0.99}).run()
    assert (done.returncode, project.result()["verdict"]) == (1, "not-recovered")
    assert "Not recovered." in done.stdout
    assert project.result()["ruled_out"]
    assert not (project.out / "best.yaml").exists()


def test_without_a_seed_knob_the_verdict_is_inconclusive(project):
    done = project.edit({"trial.knobs.seed": None}).run()
    assert (done.returncode, project.result()["verdict"]) == (1, "inconclusive")
    assert "seed" in " ".join(project.result()["next_steps"])
    assert (project.out / "best.yaml").exists()

    assert project.edit({"trial.knobs.seed": {"key": "seed"}}).run().returncode == 0


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_stock_sampler_is_followed_by_shrinking_and_confirming(project, sampler):
    project.edit({"sampler": sampler, "pruner": "median", "search.lr": {"low": 0.01, "high": 1.0, "log": True}})
    result = autotune.run(project.target, out=project.out, engine="local", parallel=1)
    assert [(change.knob, change.after) for change in result.changes] == [("fp32_ops", ("Softmax",))]
    assert "explore" in {trial.user_attrs["purpose"] for trial in project.study().trials}


def test_the_budget_is_kept(project):
    project.edit({"budget.trials": 4}).run()
    assert len(project.journal("start")) <= 4
    assert project.result()["verdict"] != "recovered"


def test_a_trial_can_be_rerun_by_hand(tmp_path):
    project = Project(tmp_path / "my repo", failure="none")
    project.run()
    trial = project.out / "trials" / "1"
    again = subprocess.run(["bash", trial / "command.sh"], capture_output=True, text=True, check=True)
    assert again.stdout == (trial / "train.log").read_text()


def test_a_dry_run_starts_and_writes_nothing(project):
    done = project.run("--dry-run", "--json")
    assert done.returncode == 0
    assert json.loads(done.stdout)["plan"]
    assert not project.out.exists()
    assert project.journal("start") == []


def test_a_dry_run_counts_days_by_the_reference_logs_times(project):
    lines = (
        f"[2026-01-0{day} 00:00:00] mindcv.utils.callbacks INFO - Epoch: [{day}/5], batch: [20/20], "
        f"loss: {1 / day:.6f}, lr: 0.100000, time: 1.0s\n"
        for day in range(1, 6)
    )
    (project.path / "gpu.log").write_text("".join(lines))
    assert "4 full runs: 20.0 days" in project.edit({"reference.log": "gpu.log"}).run("--dry-run").stdout


def test_a_job_that_stops_early_like_its_reference_is_scored_and_its_reading_is_said_once(tmp_path, capfd):
    def log(epochs):
        return "".join(f"Epoch {e}/50 - loss: {1 / e:.3f} - val_acc: {90 - 9 / e**3:.2f}\n" for e in range(1, epochs))

    (tmp_path / "gpu.log").write_text(log(12))
    (tmp_path / "npu.log").write_text(log(9))
    target = {
        "reference": {"metric": "val_acc", "mode": "max", "log": "gpu.log", "tolerance": 0.5},
        "trial": {"command": "cat npu.log", "knobs": {"lr": {"env": "LR"}}, "env": {"LR": 1}},
        "search": {"lr": [1, 2]},
    }
    (tmp_path / "target.yaml").write_text(yaml.safe_dump(target))
    result = autotune.run(tmp_path / "target.yaml", out=tmp_path / "run", engine="local", parallel=1, progress=True)
    assert (result.changes, result.cost.stopped_early) == ((), 0)
    assert result.verdict != "not-recovered"
    assert "".join(capfd.readouterr()).count("Took `loss` as the loss") == 1


def test_a_trial_gets_a_card_unless_the_target_chooses_and_a_study_keeps_what_it_had(tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    toy = Toy(tmp_path, before="print(repr(os.environ.get('ASCEND_RT_VISIBLE_DEVICES')), file=open('masks', 'a'))")
    cards, target = ("--resources", "NPU=2,GPU=0"), toy.edit({"budget.trials": 1}).target.read_text()

    def plan(edits):
        said = toy.edit(edits).run("--dry-run", *cards).stdout
        toy.target.write_text(target)
        return re.findall(r"each trial gets (\d \w+)", said)

    assert plan({"trial.command": "torchrun --nproc_per_node 2 train.py {config}"}) == ["2 NPU"]
    assert plan({"trial.resources": {"CPU": 1}}) == plan({"trial.env.ASCEND_RT_VISIBLE_DEVICES": "1"}) == []
    assert toy.run(*cards).stdout.count("each trial gets 1 NPU") == 1
    status, message = toy.edit({"budget.trials": 2}).answer("--resources", "NPU=0")
    assert (status, "needs 1 NPU" in message) == (3, True)

    toy.out = tmp_path / "begun without cards"
    toy.edit({"budget.trials": 1}).run("--resources", "NPU=0,GPU=0")
    assert toy.edit({"budget.trials": 2}).run(*cards).returncode == 1
    assert (tmp_path / "masks").read_text().split() == ["'0'", "''", "''"]
