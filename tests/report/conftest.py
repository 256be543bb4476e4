import shutil

import pytest

import autotune
from tests.support.browser import chromium
from tests.support.project import Project


@pytest.fixture(scope="package")
def shared_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    yield shared_browser
    for context in shared_browser.contexts:
        context.close()


@pytest.fixture(scope="package")
def recovered(tmp_path_factory):
    """A project whose study has ended. Its trainer prints a secret."""
    project = Project(tmp_path_factory.mktemp("report") / "my repo").edit({"trial.env": {"HUB_TOKEN": "hunter2-Zx81"}})
    command = project.target.read_text().replace("command: ", "command: sh -c 'echo login $HUB_TOKEN; exec \"$@\"' - ")
    project.target.write_text(command)
    assert autotune.run(project.target, out=project.out, engine="local", parallel=1).verdict == "recovered"
    return project


@pytest.fixture
def run_folder(recovered, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(recovered.out, tmp_path / "run", ignore=shutil.ignore_patterns("study.db-*"))
