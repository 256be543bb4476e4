import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import optuna
import pytest

from tests.support.project import Project, autotune

pytestmark = pytest.mark.xdist_group("postgres")
PASSWORD = "correct-horse-91"


@pytest.fixture(scope="module")
def url():
    programs = Path(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))).parent
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as home, socket.socket() as free:
        Path(home, "password").write_text(PASSWORD)
        if user:
            shutil.chown(home, user)
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()

        def call(program, *args):
            subprocess.run([programs / program, "-D", "data", *args], cwd=home, user=user, check=True)

        call("initdb", "-U", "tuner", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {home} -F")
        yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        call("pg_ctl", "stop", "-m", "immediate")


def test_a_study_lives_in_postgres_and_its_password_in_no_file(url, tmp_path):
    project = Project(tmp_path / "first").edit({"confirm.runs": 1})
    first = project.run("--storage", url)
    second = project.edit({"confirm.runs": 3}).run("--storage", url)
    status = autotune("status", project.out, "--json", env=os.environ | {"AUTOTUNE_STORAGE": url})
    locked_out = autotune("status", project.out)
    wrong = project.run("--storage", url.replace(PASSWORD, PASSWORD + "x"))

    assert [done.returncode for done in (first, second, status, locked_out, wrong)] == [1, 0, 0, 3, 3]
    assert "--storage" in locked_out.stderr
    study = optuna.load_study(study_name="scripted", storage=url.replace("postgresql", "postgresql+psycopg", 1))
    assert len(study.trials) == len(json.loads(status.stdout)["trials"]) == len(project.journal("start"))
    assert not (project.out / "study.db").exists()
    for done in (first, second, status, locked_out, wrong):
        assert PASSWORD not in done.stdout + done.stderr
    assert [path for path in project.out.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []

    namesake = Project(tmp_path / "second", failure="none")
    assert namesake.run("--storage", url).returncode == 0
    assert namesake.result()["changes"] == []
