import pytest

import autotune
from tests.support.browser import chromium
from tests.support.project import Project


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def close_pages(browser):
    yield
    for context in browser.contexts:
        context.close()


@pytest.fixture(scope="package")
def studies(tmp_path_factory):
    """A finished project for each verdict."""
    edits = {
        "recovered": {"reference.log": "gpu.log"},
        "inconclusive": {"confirm.runs": 1},
        "not-recovered": {"reference.value": 0.99},
    }
    projects = {}
    for verdict, changes in edits.items():
        project = projects[verdict] = Project(tmp_path_factory.mktemp(verdict)).edit(changes)
        lines = [f"step {step} loss {0.3 + 2 * 0.94**step:.4f}" for step in range(1, 101)]
        (project.path / "gpu.log").write_text("\n".join([*lines, "eval accuracy 0.9\n"]))
        assert autotune.run(project.target, out=project.out, engine="local", parallel=1).verdict == verdict
    return projects
