"""Whatever a command does to the user's files, in whichever language, they are as they were afterwards."""

import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.worker import protection
from autotune.worker.supervised import Invocation, Supervised
from autotune.worker.supervisor.backups import REMOVE, TRUNCATE, Backups
from tests.support.project import autotune, wait_until

PYTHON = f"{shlex.quote(sys.executable)} -S -c"
HARMS = {
    "redirect": "echo new > out/train.log",
    "append": "echo new >> out/train.log",
    "tee": "echo new | tee out/train.log",
    "remove": "rm -r out",
    "remove and remake": "rm -r out; mkdir out; echo new > out/best.pt",
    "folder for a file": "rm out/best.pt; mkdir out/best.pt; echo new > out/best.pt/shard",
    "move a folder and write there": "mv out old; echo new > old/train.log; mv old out",
    "replace": "echo new > draft; mv draft out/best.pt",
    "through a link": "echo new > out/latest",
    "through a hard link": "cp -al out work; mv work/best.pt work/a; echo new > work/a; rm -r work",
    "replace by a hard link": "rm out/best.pt; ln out/train.log out/best.pt; rm out/best.pt",
    "a hard link of its own": "mkdir scratch; echo > scratch/a; ln scratch/a scratch/b; rm -r scratch out",
    "relink": "ln -sfn train.log out/latest",
    "truncate": f"{PYTHON} 'import os; os.truncate(\"out/best.pt\", 1)'",
    "in place": "echo n | dd of=out/best.pt conv=notrunc",
    "another folder": "cd out/deep && echo new > ../best.pt",
    "rotate": "mv out old; mkdir out; rm -r old; for n in 1 2 3 4; do echo > out/$n; echo > out/$n; done; rm out/*",
    "mode": "chmod 200 out/best.pt; rm out/best.pt",
    "thread": f'{PYTHON} \'import threading; threading.Thread(target=open, args=("out/best.pt", "w")).start()\'',
    "no environment": "env -i setsid /bin/sh -c 'echo new > out/best.pt' & wait",
}
ON_AN_OLD_KERNEL = """
import sys
from pathlib import Path
from tests.worker.test_protection import run
assert run(Path(sys.argv[1]), "grep -q 'TracerPid:.[1-9]' /proc/self/status && " + sys.argv[2]).exit_code == 0
"""


@pytest.fixture
def project(tmp_path):
    out = tmp_path / "project" / "out"
    (out / "deep" / "empty").mkdir(parents=True)
    for name in ("best.pt", "train.log", "deep/模型.bin"):
        (out / name).write_text(f"the user's {name}")
    (out / "best.pt").chmod(0o640)
    (out / "latest").symlink_to("best.pt")
    return out.parent


def state(folder):
    def of(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_file() and (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)

    return {path: of(path) for path in folder.rglob("*")}


def supervise(project, script, backups, lock, **env):
    (log := project.parent / "ours" / "log").parent.mkdir(exist_ok=True)
    command = Invocation(["sh", "-c", script], project, {**os.environ, **env}, log, backups, [lock])
    with Supervised(command) as supervised:
        while not supervised.gone:
            supervised.wait(1)
    return supervised


def run(project, script, **env):
    with protection.undoing_changes() as (backups, lock):
        return supervise(project, script, backups, lock, **env)


@pytest.mark.parametrize("harm", HARMS)
def test_a_short_command_leaves_the_users_files_as_they_were(project, harm, capsys):
    before = state(project)
    assert run(project, HARMS[harm]).exit_code == 0
    assert state(project) == before
    assert "back as they were" in capsys.readouterr().err


def test_any_sequence_of_changes_is_undone(project):
    before = state(project)
    for seed in range(10):
        run(project, "; ".join(f"({harm})" for harm in random.Random(seed).sample(list(HARMS.values()), 5)))
        after = state(project)
        assert {path: after.get(path) for path in before} == before, seed


def test_another_name_of_an_overwritten_file_gets_it_back_too(project):
    os.link(project / "out" / "best.pt", project / "epoch-9.pt")
    before = state(project)
    assert run(project, "echo new > out/best.pt").exit_code == 0
    assert state(project) == before


def test_ptrace_protects_as_well_where_seccomp_cannot_notify(project):
    before = state(project)
    harms = "; ".join(HARMS[name] for name in ("thread", "redirect", "no environment", "remove"))
    command = ["setarch", "--uname-2.6", sys.executable, "-c", ON_AN_OLD_KERNEL, project, f"({harms})"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "back as they were" in done.stderr
    assert (done.returncode, state(project)) == (0, before)


def test_the_command_sees_its_own_writes_and_leaves_its_data_but_no_checkpoint(project):
    script = "echo new > out/best.pt; grep -q new out/best.pt && echo 1 > data.pt && echo 1 > last.pt"
    assert run(project, script).exit_code == 0
    assert sorted(path.name for path in project.iterdir()) == ["data.pt", "out"]


def test_a_change_is_prevented_when_there_is_no_room_for_its_copy(project, tmp_path):
    (project / "out" / "best.pt").write_bytes(b"1" * 200_000)
    before, small = state(project), tmp_path / "small"
    small.mkdir()
    python = shlex.quote(sys.executable)
    inner = f"mount -t tmpfs -o size=100k none {small} && TMPDIR={small} {python} -m autotune probe"
    command = ["unshare", "--mount", "sh", "-c", f"{inner} -- sh -c 'echo new > out/best.pt'"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert (done.returncode, state(project)) == (3, before)
    assert "best.pt': No space left on device" in done.stderr


def test_the_files_are_put_back_when_autotune_itself_is_killed(project):
    before = state(project)
    script = "echo new > out/best.pt; touch ../harmed; sleep 60"
    probe = subprocess.Popen([sys.executable, "-m", "autotune", "probe", "--", "sh", "-c", script], cwd=project)
    wait_until((project.parent / "harmed").exists)
    probe.kill()
    probe.wait()
    assert wait_until(lambda: state(project) == before)


def test_a_save_from_native_code_is_undone_whoever_replaced_torch_save_needs_torch(project):
    before = state(project)
    (script := project.parent / "train.py").write_text(
        "import torch\n"
        "torch.save = torch.serialization.save  # as importing torch_npu does\n"
        "model = torch.nn.Linear(2, 1); optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for step in range(50):\n"
        "    torch.save(model.state_dict(), 'out/best.pt')\n"
        "    optimizer.zero_grad(); model(torch.ones(4, 2)).mean().backward(); optimizer.step()\n"
    )
    assert autotune("record", "../ref.npz", "--", sys.executable, script, cwd=project).returncode == 0
    assert state(project) == before


def test_a_study_keeps_additions_and_puts_back_what_was_replaced_once_no_trial_runs(project, tmp_path):
    out, backups = project / "out", tmp_path / "backups"
    with protection.holding(backups) as lock:
        for trial in (1, 2):
            script = f"echo {trial} > out/best.pt; echo {trial} >> out/train.log; echo {trial} > new.pt"
            supervise(project, f"{script}; echo 1 | dd of=out/deep/模型.bin conv=notrunc", backups, lock)
        assert protection.restore(backups) == []
    put_back, updated = protection.restore(backups)
    assert (out / "best.pt").read_text() == "the user's best.pt"
    assert (out / "train.log").read_text() == "the user's train.log1\n2\n"
    assert (project / "new.pt").read_text() == "2\n"
    assert "best.pt" in put_back
    assert [path.read_text() for path in (backups / "replaced").iterdir()] == ["2\n"]
    assert Path(updated.rpartition(" is ")[2].rstrip(".")).read_text() == "the user's deep/模型.bin"


def test_a_command_may_not_remove_the_copies(project, tmp_path):
    before, backups = state(project), tmp_path / "runs" / "backups"
    with protection.holding(backups) as lock:
        assert "another --out" in supervise(project, "rm -r out ../runs", backups, lock).aborted.line
    protection.restore(backups)
    assert state(project) == before


def test_each_node_copies_a_file_of_its_own_but_a_shared_file_is_copied_once(project, tmp_path, monkeypatch):
    def node(name):
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", name, "", "", "")))
        return Backups(str(backups))

    (backups := tmp_path / "backups").mkdir()
    own, shared = project / "out" / "train.log", project / "out" / "best.pt"
    for name in "ab":
        node(name).before_change(str(own), REMOVE)
        node(name).before_change(str(shared), TRUNCATE)
        os.utime(shared, (2**32, 2**32))
    copied = [(change.host, Path(change.path).name) for change in node("a").new_changes() if change.copy]
    assert copied == [("a", "train.log"), ("a", "best.pt"), ("b", "train.log")]
