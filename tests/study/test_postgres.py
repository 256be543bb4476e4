import json
import os

import optuna
import pytest

from tests.support.postgres import PASSWORD, postgres
from tests.support.project import Project, autotune

pytestmark = pytest.mark.xdist_group("postgres")


@pytest.fixture(scope="module")
def url():
    with postgres() as address:
        yield address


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
