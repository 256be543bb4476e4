import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.core.trial import Ending, Fault
from autotune.study import read_snapshot
from tests.support.attached import SQUARES, invoke, python, scripted, study
from tests.support.project import AUTOTUNE

TOY = """
import random, sys
random.seed(1)
for step in range(1, {steps}): print(f"step {{step}} loss {{random.gauss(1 / step + 1, 0.001)}}")
print("acc", random.gauss(0.9 if "2" in sys.argv else 0.5, 0.002))
"""
PATTERNS = {"log": {"step": r"step (\d+)", "loss": r"loss (\S+)", "metric": r"acc (\S+)"}}


def outcomes_in(folder):
    return [trial.outcome for trial in read_snapshot(folder / "run", None).history]


def changes_in(out):
    return {change["knob"]: (change["from"], change["to"]) for change in json.loads(out)["changes"]}


def test_an_unedited_script_is_recovered_and_each_export_reproduces_it(tmp_path):
    script = tmp_path / "train.py"
    script.write_bytes(Path(SQUARES[1]).read_bytes())
    status, out, err = study(tmp_path, [sys.executable, "train.py", "30"], value=0.99, search={"fp32_ops": "auto"})
    assert (status, changes_in(out)) == (0, {"fp32_ops": ([], ["train.py:11"])}), err
    confirming = [outcomes_in(tmp_path)[run["trial"]] for run in json.loads(out)["confirming"]]
    assert [run.attach.in_force.pins for run in confirming] == [{"train.py:11": "float32"}] * 3
    assert len({run.attach.in_force.weights for run in confirming}) == 3

    by_hand = {"cwd": tmp_path, "env": {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}}
    line = invoke("export", tmp_path / "run", "--command")[1]
    assert line.startswith("autotune exec ")
    executed = subprocess.check_output(line, shell=True, **by_hand)
    assert float(executed.split()[-1]) == pytest.approx(0.99, abs=0.03)
    assert invoke("export", tmp_path / "run", "--hook", script)[0] == 2
    assert invoke("export", tmp_path / "run", "--hook", tmp_path / "fp16_fix.py")[0] == 0
    (tmp_path / "hooked").mkdir()
    (tmp_path / "fp16_fix.py").rename(tmp_path / "hooked/fp16_fix.py")
    (tmp_path / "hooked/train.py").write_text(f"import fp16_fix\n{script.read_text()}")
    assert invoke("export", tmp_path / "run", "--apply")[0] == 0
    for folder in (tmp_path, tmp_path / "hooked"):
        assert subprocess.check_output([sys.executable, "train.py", "30"], **by_hand | {"cwd": folder}) == executed


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovered")
    status, out, err = study(folder, scripted())
    assert status == 0, err
    return folder, out


def test_the_scripts_own_values_are_observed_and_kept_across_a_resume(recovered):
    folder, out = recovered
    start = {"amp_level": "O1", "fp32_ops": [], "cpu_ops": [], "loss_scale": "dynamic", "lr_factor": 1, "warmup": 0}
    assert json.loads(out)["recipe"] == start | {"fp32_ops": ["attention"]}
    assert study(folder, scripted())[1] == out
    snapshot = read_snapshot(folder / "run", None)
    assert snapshot.history[0].plan.recipe.to_json() == start
    assert snapshot.problem.space["amp_level"].choices == ("O0", "O1")
    last = json.loads(invoke("status", folder / "run", "--json")[1])["trials"][-1]
    assert last["in_force"]["pins"] == {"attention": "float32"}


def test_a_script_that_prints_no_loss_is_stopped_early(recovered):
    baseline = outcomes_in(recovered[0])[0]
    assert baseline.ending is Ending.DIVERGED
    assert baseline.curve.last_step < 30


def test_the_export_holds_only_the_change(recovered):
    run = recovered[0] / "run"
    assert invoke("export", run)[1].splitlines()[-1] == "fp32_ops: [attention]"
    assert invoke("export", run, "--kit", recovered[0])[0] == 2
    assert "could not import" in invoke("export", run, "--hook", recovered[0] / "my-fix.py")[2]


def test_exec_returns_the_commands_status_and_is_never_a_silent_no_op(recovered, capfd):
    run = recovered[0] / "run"
    assert invoke("exec", run, "--", "sh", "-c", 'echo "$AUTOTUNE_ATTACH"; exit 7')[0] == 7
    assert json.loads(capfd.readouterr().out) == {"knobs": {"fp32_ops": ["attention"]}}
    assert "have not been applied" in invoke("exec", run, "--", *python("pass", "-I"))[2]
    assert invoke("exec", run, "--", *scripted())[::2] == (0, "")
    assert invoke("exec", run, "--", "no-such-program")[0] == 3


def test_exec_passes_a_signal_on(recovered):
    command = [*AUTOTUNE, "exec", recovered[0] / "run", "--", "sh", "-c", "sleep 0.2; echo ready; exec sleep 300"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert (process.wait(), process.stdout.read()) == (128 + signal.SIGTERM, b"")


def test_the_study_goes_on_without_an_unsupported_knob(tmp_path):
    search = {"fp32_ops": "auto", "amp_level": ["O0"]}
    status, out, _ = study(tmp_path, scripted(unsupported=["fp32_ops"]), search=search)
    assert (status, changes_in(out)) == (0, {"amp_level": ("O1", "O0")})
    assert any("cannot apply fp32_ops" in line and "is compiled" in line for line in json.loads(out)["cautions"])


def test_a_script_that_gives_up_before_its_first_update_is_still_searched(tmp_path):
    status, out, _ = study(tmp_path, scripted(gives_up=True), search={"amp_level": ["O0"]})
    assert (status, changes_in(out)) == (0, {"amp_level": ("O1", "O0")})


def test_a_change_that_did_not_take_effect_is_no_answer(tmp_path):
    search = {"fp32_ops": {"subset_of": ["attention"]}}
    assert study(tmp_path, scripted(ignores=["fp32_ops"]), search=search)[0] == 1
    later = {(outcome.ending, outcome.fault, outcome.detail) for outcome in outcomes_in(tmp_path)[1:]}
    assert (Ending.INVALID, Fault.REFUSED, "fp32_ops did not take effect: the script undid it") in later


def test_a_bad_pin_is_bad_input(tmp_path):
    status, _, err = study(tmp_path, scripted(), trial={"start": {"fp32_ops": ["atention"]}})
    assert (status, len(outcomes_in(tmp_path))) == (2, 1)
    assert "target.yaml: fp32_ops: 'atention' matches no module. Nearest: attention" in err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["echo", "acc 0.9"], "got into no Python"),
        (python(TOY.format(steps=10**9), "-I"), "run with -I"),
        (["sh", "-c", f"PYTHONPATH= {shlex.join(python(TOY.format(steps=5)))}"], "resets PYTHONPATH"),
        (python(TOY.format(steps=10**9)), "imported PyTorch or MindSpore"),
        (python("raise KeyError('data')"), "before any training step, the command exited with status 1: KeyError"),
    ],
)
def test_a_command_that_attach_cannot_see_into_ends_the_study_in_its_first_trial(tmp_path, command, cause):
    status, _, err = study(tmp_path, command, trial=PATTERNS)
    assert (status, len(outcomes_in(tmp_path))) == (3, 1)
    assert cause in err


def test_the_users_own_knobs_are_searched_in_a_loop_that_no_hook_sees(tmp_path):
    (tmp_path / "train.py").write_text(TOY.format(steps=40))
    trial = {"knobs": {"gain": {"flag": "--gain"}}, **PATTERNS}
    search = {"gain": [2], "loss_scale": [1024]}
    status, out, _ = study(tmp_path, [sys.executable, "train.py", "--gain", "1"], trial=trial, search=search)
    assert (status, changes_in(out)) == (0, {"gain": (1, 2)})
    assert any("saw no training step" in line for line in json.loads(out)["cautions"])
