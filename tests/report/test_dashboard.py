import json
import re
import select
import shutil
import socket
import socketserver
import subprocess
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import optuna
import psutil
import pytest
from optuna_dashboard import get_note, save_note

import autotune
from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.layout import RunFolder
from autotune.report.running import running_trials
from autotune.study import notes, read_snapshot
from autotune.study.storage import storage_faults
from tests.product.test_stored import STORED
from tests.report.dashboard import api, dashboard, delete, open_page, open_trial, rename, serving
from tests.support.project import AUTOTUNE, Project, wait_until

pytestmark = pytest.mark.xdist_group("report")


@contextmanager
def dashboard_command(folder):
    command = [*AUTOTUNE, "dashboard", folder, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
            yield url
        finally:
            server.terminate()


@contextmanager
def forwarded(url):
    """The same address through another port, as `ssh -L` gives it."""
    port = urlsplit(url).port

    def relay(near, *_):
        with socket.create_connection(("127.0.0.1", port)) as far, suppress(ConnectionError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if source is near else near).sendall(data)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay)
    server.daemon_threads = True
    with serving(server):
        yield url.replace(f":{port}/", f":{server.server_address[1]}/")


def test_a_trial_failed_through_a_forwarded_port_ends_under_ray_and_is_retried(browser, tmp_path):
    edits = {"search.fp32_ops": None, "tried": [{"recipe": {"amp_level": "O2"}, "value": 0.7}]}
    project = Project(tmp_path, ranks=2).edit(edits)
    (project.path / "hold").touch()
    driver = project.start(engine="ray")
    try:
        first = wait_until(lambda: project.journal("start"), 300)[0]
        assert (first["amp_level"], len(project.survivors())) == ("O0", 3)
        wait_until(lambda: running_trials(read_snapshot(project.out))[0].seconds_left)

        with dashboard_command(project.out) as direct, forwarded(direct) as url:
            page = open_page(browser, url.partition("/studies")[0])
            rename(page, "other")
            page.get_by_text(re.compile("Failed to rename study.*is at work on this study")).wait_for()
            delete(page)
            page.get_by_text(re.compile("Failed to delete study.*is at work on this study")).wait_for()
            page = open_trial(browser, url)
            asked = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
            assert {urlsplit(address).netloc for address in asked} == {urlsplit(url).netloc}
            button = page.get_by_role("button", name="Fail Trial")
            assert button.bounding_box()["x"] + button.bounding_box()["width"] <= 1280
            button.click()
            page.get_by_text("Successfully updated trial").wait_for()
            wait_until(lambda: set(first["pids"]).isdisjoint(project.survivors()))
    finally:
        (project.path / "hold").unlink()
        output, complaints = driver.communicate()

    assert (driver.returncode, complaints, project.result()["verdict"]) == (1, "", "inconclusive")
    for words in ("trial 0 cancelled: you ended it in Optuna", "cancelled by hand", "Run the same command again"):
        assert words in output
    assert "O0" not in " ".join(project.result()["ruled_out"])
    assert project.run().returncode == 0
    assert (project.result()["recipe"]["amp_level"], project.survivors()) == ("O0", [])


def test_a_format_1_study_fits_and_keeps_its_owners_note_and_name_on_resuming(browser, tmp_path):
    shutil.unpack_archive(STORED / "format-1.tar.gz", tmp_path, filter="data")
    target, out = tmp_path / "target.yaml", tmp_path / "run"
    with dashboard(out) as url:
        text = open_trial(browser, url).inner_text("body")
        assert all(words in text for words in ("amp_level", "baseline", "stopped at step", '"failure": "nan"'))
        note = api(url, "GET")["note"]
        api(url, "PUT", "/note", {"version": note["version"] + 1, "body": f"Before.\n{note['body']}\nAfter."})
        api(url, "POST", "/rename", {"study_name": "renamed"})

    target.write_text(target.read_text().replace("runs: 1", "runs: 2"))
    autotune.run(target, out=out, engine="local", parallel=1)

    study = optuna.load_study(study_name=None, storage=f"sqlite:///{out / 'study.db'}")
    assert (study.study_name, len(study.trials)) == ("renamed", 5)
    assert (get_note(study).count("\n## "), get_note(study).split()[-2:]) == (1, ["Before.", "After."])


def test_saving_renaming_and_deleting_say_what_happened(browser, run_folder):
    plans = [trial.plan for trial in read_snapshot(run_folder).history]
    with dashboard(run_folder) as url:
        page = open_trial(browser, url)
        for text in ("Once.", "Twice."):
            page.get_by_test_id("EditIcon").first.click()
            editor = page.locator("textarea").first
            editor.fill(f"{editor.input_value()}\n{text}")
            page.get_by_role("button", name="Save").click()
            page.get_by_role("button", name="Save").wait_for(state="hidden")
        page.get_by_text("Success to save the note").first.wait_for()
        assert api(url, "GET")["trials"][0]["note"]["body"].split()[-2:] == ["Once.", "Twice."]

        page.goto(url.partition("/studies")[0])
        rename(page, "renamed")
        page.get_by_text("Success to rename a study").wait_for()
        assert [trial.plan for trial in read_snapshot(run_folder).history] == plans
        study = optuna.load_study(study_name=None, storage=f"sqlite:///{run_folder / 'study.db'}")
        delete(page)
        page.get_by_text("Success to delete a study").wait_for()
        assert "Failed" not in page.inner_text("body")
    with pytest.raises(BrokenSetupError, match="renamed or deleted"), storage_faults(RunFolder(run_folder)):
        study.set_user_attr("verdict", "none yet")


def test_importances_leave_out_knobs_that_never_varied(recovered):
    with dashboard(recovered.out) as url:
        (ranking,) = api(url, "GET", "/param_importances")["param_importances"]
        assert "Recovered: scripted" in api(url, "GET")["note"]["body"]
    finished = recovered.study().get_trials(states=[optuna.trial.TrialState.COMPLETE])
    varied = {name for name, value in finished[0].params.items() if any(t.params[name] != value for t in finished)}
    assert {row["name"] for row in ranking} == varied < set(finished[0].params)


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda note: note, ""),
        (lambda note: note.replace("\n", "\r\n"), ""),
        (lambda note: "Mine.", "Mine."),
        (lambda note: f"Mine.\n\n{note}", "Mine."),
        (lambda note: note.replace("first", "first, says Li"), "The first, says Li"),
    ],
)
def test_a_note_keeps_what_people_wrote(edit, kept):
    study = optuna.create_study()
    notes.save(study, "The first")
    save_note(study, edit(get_note(study)))
    for text in ("The second", "The third"):
        notes.save(study, text)
    ours, _, theirs = get_note(study).partition("(end of autotune)")
    assert ("The third" in ours, theirs.strip()) == (True, kept)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda run: (run / "study.json").unlink(), "holds no study"),
        (lambda run: (run / "study.json").write_text('{"format": 1, "na'), "damaged"),
        (lambda run: (run / "study.json").write_text('{"format": 99}'), "newer autotune"),
        (lambda run: (run / "study.db").unlink(), "study.db is missing"),
        (lambda run: (run / "study.db").write_text("not a database" * 99), "cannot be opened"),
        (lambda run: (run / "study.db").write_text(""), "no study named .* If it was renamed"),
    ],
)
def test_a_folder_that_cannot_be_read_gets_a_clear_message(run_folder, damage, message):
    damage(run_folder)
    with pytest.raises(BadInputError, match=message):
        read_snapshot(run_folder)
