"""The wheel, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.project import AUTOTUNE, Project

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("installed")


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment with the wheel, which borrows our dependencies but not our editable install."""
    home = tmp_path_factory.mktemp("installed")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, ROOT)
    venv.create(home / "env", symlinks=True)
    python = home / "env" / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *home.glob("*.whl"))
    packages = next((home / "env").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import autotune; print(autotune.__file__)", cwd=home).startswith(str(packages))
    return python.parent


def test_it_searches_on_ray_with_a_named_space_and_writes_the_report(installed, tmp_path):
    project = Project(tmp_path, failure="none").edit({"search": "schedule"})
    result = json.loads(call(installed / "autotune", "run", "target.yaml", "--json", cwd=project.path))
    assert result["verdict"] == "recovered"
    assert "Recovered" in (project.path / "runs" / "scripted" / "report.html").read_text()


def test_it_copies_out_the_mindspore_demo(installed, tmp_path):
    call(installed / "autotune", "init", "--demo", "downsampler", cwd=tmp_path)
    assert "Searching:" in call(installed / "autotune", "check", *tmp_path.rglob("target.yaml"), cwd=tmp_path)


def test_it_has_the_kit(installed, tmp_path):
    assert call(installed / "python", "-c", "import autotune_kit as k; print(k.get('lr', 3))", cwd=tmp_path) == "3\n"


def test_shell_completion_offers_commands_and_options(installed):
    def complete(line):
        words = {"_AUTOTUNE_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return call(installed / "autotune", env=os.environ | words).split()

    assert sorted(complete("autotune d")) == ["dashboard", "diagnose", "doctor"]
    assert complete("autotune run --dr") == ["--dry-run"]


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *AUTOTUNE[1:], "--help"], capture_output=True, text=True
    )
    names = {line.split("|")[-1].strip() for line in imports.stderr.splitlines()}
    assert "typer" in names
    assert names.isdisjoint({"optuna", "ray", "numpy", "pydantic", "scipy", "yaml", "rich"})
