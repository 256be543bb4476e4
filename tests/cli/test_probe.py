import json
import shlex
import sys

import pytest

from tests.support.attached import SQUARES, invoke, python, scripted
from tests.support.project import is_alive

ENDLESS = "import itertools, time\nfor n in itertools.count(1): print(f'step {n} loss {1 / n:.4f}'); time.sleep(0.001)"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_names_the_module_of_an_unedited_script_and_writes_nothing(tmp_path):
    status, out, _ = invoke("probe", "--steps", 2, "--json", "--", *SQUARES, 10**9)
    found = json.loads(out)
    assert (status, [suspect["module"] for suspect in found["suspects"]], found["steps"]) == (1, ["pool"], 2)
    assert list(tmp_path.iterdir()) == []


def test_it_prints_the_evidence_and_the_next_command_and_ends_every_process(tmp_path):
    command = ["sh", "-c", f"setsid sleep 300 & echo $! > pid; echo starting; {shlex.join(scripted())}; sleep 300"]
    status, out, err = invoke("probe", "--", *command)
    assert status == 1
    assert "  attention: it overflows\n" in out
    assert f"autotune init --reference REFERENCE_LOG -- {shlex.join(command)}\n" in out
    assert err.startswith("starting\n")
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_script_that_gives_up_on_its_fault_still_gets_its_suspects():
    status, out, _ = invoke("probe", "--", "sh", "-c", f"{shlex.join(scripted(steps=1))}; exit 9")
    assert (status, "  attention:" in out, "cut off: the command exited with status 9" in out) == (1, True, True)


@pytest.mark.parametrize(("scale", "status"), [(None, 0), (1024, 1)])
def test_a_remark_is_no_finding_but_a_needed_scale_is(scale, status):
    remarks = [{"module": "head", "evidence": "near the limit"}]
    command = scripted(probe={"suspects": [], "remarks": remarks, "needed_scale": scale})
    code, out, _ = invoke("probe", "--json", "--", *command)
    found = json.loads(out)
    assert (code, found["suspects"], found["loss_scale"], found["remarks"]) == (status, [], scale, remarks)


def test_a_loss_that_is_not_finite_is_a_finding_even_with_no_suspect():
    status, out, _ = invoke("probe", "--steps", 10, "--", *scripted(probe={"suspects": []}))
    assert (status, "the loss is not finite all the same" in out) == (1, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "cannot start 'no-such-program'"),
        (["true"], "got into no Python"),
        (python(ENDLESS, "-I"), "got into no Python"),
        ([sys.executable, "-u", "-I", SQUARES[1], str(10**9)], "run with -I"),
        (["env", "PYTHONPATH=", sys.executable, "-c", ENDLESS], "resets PYTHONPATH"),
        (python(ENDLESS), "imported PyTorch or MindSpore"),
        (python("raise KeyError('data')"), "no training step was seen: the command exited with status 1: KeyError"),
        (scripted(unsupported=["fp32_ops"]), "could not be probed: the model is compiled"),
        (scripted(probe={"suspects": [], "failure": "out of memory"}), "could not be probed: out of memory"),
        (scripted(detaches=2, probe={"suspects": []}), "attach failed inside the trainer"),
    ],
)
def test_what_was_not_probed_is_never_an_all_clear(command, cause):
    status, out, err = invoke("probe", "--json", "--", *command)
    assert (status, out) == (3, "")
    assert cause in err
