import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.compare import whole_scripts
from tests.support.attached import invoke, python
from tests.support.project import is_alive

pytestmark = pytest.mark.xdist_group("compare-commands")

REFERENCE, PORT = ([sys.executable, str(Path(__file__).with_name(f"{n}_trainer.py"))] for n in ("torch", "mindspore"))
CHECKPOINTS = {"last.ckpt": "a week of training", "last-1_1.ckpt": "another"}


def run_in(folder, *words):
    for name, text in CHECKPOINTS.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        done = invoke(*words)
    assert {path.name: path.read_text() for path in folder.glob("*.ckpt")} == CHECKPOINTS
    pids = folder / "pids"
    assert not (pids.exists() and any(is_alive(int(pid)) for pid in pids.read_text().split()))
    return done


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    status, out, err = run_in(folder, "record", "my ref.npz", "--", *REFERENCE, "overwrite")
    assert status == 0, err
    assert "holds your model's weights and a batch" in out
    assert "autotune compare 'my ref.npz' -- CMD" in out
    assert sorted(path.name for path in folder.iterdir()) == sorted([*CHECKPOINTS, "my ref.npz", "pids"])
    return folder / "my ref.npz"


def test_the_same_script_has_no_finding_and_only_json_is_printed(recording, tmp_path):
    status, out, err = run_in(tmp_path, "compare", "--json", recording, "--", *REFERENCE, "replace")
    found = json.loads(out)
    assert (status, found["findings"], found["unchecked"], found["paired"], found["unpaired"]) == (0, [], [], 3, [])
    assert ("one step" in err, found["emulated"]) == (True, None)


def test_a_port_in_graph_mode_is_told_the_line_to_write(recording, tmp_path):
    status, out, err = run_in(tmp_path, "compare", recording, "--", *PORT)
    assert (status, out.count("\n  ")) == (1, 1), out + err
    assert "1. layer at 1: " in out
    assert "write `alpha=0.01`" in out


def test_a_forked_script_that_never_updates_cannot_be_cleared(tmp_path):
    step = "lambda: (torch.nn.Linear(2, 9)(torch.ones(4, 2)).sum().backward(), open('last.ckpt', 'w'))"
    command = python(f"import multiprocessing as m, torch; m.get_context('fork').Process(target={step}).start()")
    status, out, err = run_in(tmp_path, "record", "ref.npz", "--", *command)
    assert (status, "No optimizer's step was seen" in out) == (0, True), err
    status, out, err = run_in(tmp_path, "compare", "ref.npz", "--", *command)
    assert (status, out.startswith("Cannot tell"), "Unchecked optimizer: no" in out) == (1, True, True), out + err


def test_two_ranks_are_compared_with_each_other_under_ddp_fsdp_and_zero(tmp_path, monkeypatch):
    command = "--", sys.executable, Path(whole_scripts.__file__).with_name("scripts") / "silent.py", "ranks"
    assert invoke("record", tmp_path / "ref.npz", *command)[0] == 0
    status, out, err = invoke("compare", "--json", tmp_path / "ref.npz", *command, "fsdp")
    found, late = json.loads(out), "evaluation: the port's did not come in time"  # A busy machine may give that.
    assert (found["findings"], "ranks" in found["checked"]) == ([], True), out + err
    assert (status, found["unchecked"]) in [(0, []), (1, [late])], out + err
    assert found["left_out"][0].startswith("sharding: ")
    monkeypatch.chdir(Path(__file__).parents[2])
    zero = "--", sys.executable, "-m", "tests.compare.zero_trainer"
    status, out, err = invoke("compare", tmp_path / "ref.npz", *zero)
    assert out.startswith("1 difference") and "`weight_decay=0`" in out, out + err
    assert "Unchecked" not in out.replace(f"Unchecked {late}", ""), out + err
    status, out, err = invoke("compare", "--json", tmp_path / "ref.npz", *command, "unwrapped", "faulty card")
    evidence = [each["evidence"] for each in json.loads(out)["findings"]]
    assert (status, len(evidence)) == (1, 2), out + err
    assert "get different gradients" in evidence[0] and "compute different values" in evidence[1]


def test_a_kit_of_another_version_in_the_users_folder_is_not_imported(recording, tmp_path):
    (tmp_path / "autotune_kit").mkdir()
    (tmp_path / "autotune_kit" / "__init__.py").write_text("raise SystemExit('the copy')")
    code = f"import pathlib, autotune.compare as c; print(c.read_recording(pathlib.Path({str(recording)!r})).framework)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "torch\n"


def test_a_command_that_does_not_train_leaves_the_recording_as_it_was(recording):
    before = recording.read_bytes()
    for command in ("record", "compare"):
        status, out, err = invoke(command, recording, "--", *python("raise KeyError('data')"))
        assert (status, out, "no training step was seen" in err) == (3, "", True)
    assert (recording.read_bytes(), list(recording.parent.glob(".*"))) == (before, [])


@pytest.mark.parametrize(("name", "message"), [("train.py", "is not an .npz file"), ("no/ref.npz", "cannot write")])
def test_a_file_that_cannot_be_written_is_refused_before_the_command_starts(tmp_path, name, message):
    (tmp_path / "train.py").write_text("mine")
    status, _, err = invoke("record", tmp_path / name, "--", "no-such-program")
    assert (status, message in err, (tmp_path / "train.py").read_text()) == (2, True, "mine")


# Its accuracy is 0.5 whatever the recipe. It imports its framework only to be compared, which saves seconds a trial.
STUDIED = """
import os, random
if "AUTOTUNE_ATTACH" in os.environ:
    exec(open({reference!r}).read().replace("LeakyReLU()", "LeakyReLU(0.2)"))
for step in range(1, 21):
    print(f"step {{step}} loss {{1 + 1 / step + random.random() / 100}}")
print("acc 0.5 at", os.environ.get("LEVEL"))
"""


def test_a_study_compares_once_and_tells_the_findings_in_place_of_the_advice(recording, tmp_path):
    (tmp_path / "train.py").write_text(STUDIED.format(reference=REFERENCE[1]))
    trial = {"command": [sys.executable, "train.py", "overwrite"], "start": {"amp_level": "O2"}}
    trial |= {"knobs": {"amp_level": {"env": "LEVEL"}}, "log": {"loss": r"loss (\S+)", "metric": r"acc (\S+)"}}

    def run(command, *options, **more):
        reference = {"metric": "acc", "mode": "max", "value": 0.9, "tolerance": 0.03, **more}
        target = {"reference": reference, "trial": trial, "search": {"amp_level": {"choices": ["O0", "O2"]}}}
        (tmp_path / "target.yaml").write_text(json.dumps(target))
        return invoke(command, tmp_path / "target.yaml", *options)

    study = "run", "--out", tmp_path / "run", "--engine", "local"
    status, out, err = run(*study)
    assert (status, "`autotune record ref.npz --" in out, "`autotune compare ref.npz --" in out) == (1, True, True), err
    assert [run(*words, record="train.py")[0] for words in (study, ["check"])] == [2, 2]
    assert (run("check", record=str(recording))[0], (tmp_path / "pids").exists()) == (0, False)

    status, out, err = run(*study, record=str(recording))
    assert (status, "write `negative_slope=0.01`" in out, "autotune record" in out) == (1, True, False), out + err
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert [(each["kind"], each["module"]) for each in result["comparison"]["findings"]] == [("layer", "1")]
    assert result["summary"].endswith("does not compute what the reference does: layer at 1.")
    assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())

    (tmp_path / "pids").unlink()
    assert ("negative_slope" in run(*study, record=str(recording))[1], (tmp_path / "pids").exists()) == (True, False)
