"""A run folder that its reader cannot write to, such as a colleague's."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("report")
# Root writes whatever a file's mode says, unless it gives that right up.
AS_A_USER = ["setpriv", "--bounding-set", "-dac_override", "--inh-caps", "-dac_override"] * (os.geteuid() == 0)
READER = """
import sys
from autotune.cli.main import app
for folder in sys.argv[1:]:
    for command in ("status", "report", "export"):
        assert not app([command, folder, "--json"], standalone_mode=False)
"""


def documents(text):
    while text := text.lstrip():
        document, end = json.JSONDecoder().raw_decode(text)
        yield document
        text = text[end:]


def test_status_report_and_export_answer_and_leave_the_folder_as_it_was(recovered, run_folder, tmp_path):
    at_rest, in_use = run_folder, shutil.copytree(run_folder, tmp_path / "in use #2")
    with closing(sqlite3.connect(in_use / "study.db")) as writer:
        with writer:  # This change is in the write-ahead log only, as a running driver's are.
            writer.execute("DELETE FROM trial_system_attributes WHERE trial_id = 1")
        paths = {path for folder in (at_rest, in_use) for path in (folder, *folder.rglob("*"))}
        for path in paths:
            path.chmod(path.stat().st_mode & ~0o222)
        command = [*AS_A_USER, sys.executable, "-c", READER, at_rest, in_use]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)})
        assert {path for folder in (at_rest, in_use) for path in (folder, *folder.rglob("*"))} == paths
        for path in paths:
            path.chmod(path.stat().st_mode | 0o200)

    assert done.returncode == 0, done.stderr
    assert "Restore" not in done.stderr
    status, report, export, later_status, *_ = documents(done.stdout)
    assert (status["verdict"], export["recipe"]) == ("recovered", recovered.result()["recipe"])
    assert len(status["trials"]) == len(later_status["trials"]) + 1 == recovered.result()["cost"]["trials"]
    assert f'href="{at_rest}/trials/0/train.log"' in Path(report["report"]).read_text()
