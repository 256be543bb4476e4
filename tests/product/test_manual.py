"""The manual's commands run, its target files are valid and its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import typer.main

from autotune import configs
from autotune.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"), ROOT / "launch" / "README.md"])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def as_data(text):
    return dict(configs.parse(text, Path("example.yaml")).data) if re.search(r"^\w+:", text, re.MULTILINE) else {}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            path = page.parent / name if name else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append((page.name, link))
    assert broken == []


def test_every_command_and_option_in_the_manual_exists():
    commands, text = typer.main.get_command(app).commands, "\n".join(page.read_text() for page in PAGES)
    text = text.replace("\\\n", "")
    mentions = re.findall(r"(?:^|`|\| )autotune (\w+) ([^`|;&#\n]*-[^`|;&#\n]*)", text, re.MULTILINE)
    mentions = [(name, rest) for name, rest in mentions if " --" in f" {rest}"]
    assert len(mentions) > 20
    for name, rest in mentions:
        known = {flag for option in commands[name].params for flag in option.opts} | {"--help"}
        assert {
            word.partition("=")[0] for word in shlex.split(rest.partition("-- ")[0]) if word.startswith("--")
        } <= known, (name, rest)


def test_every_target_file_in_the_manual_is_valid():
    schema = json.loads((ROOT / "autotune" / "target" / "target.schema.json").read_text())
    whole = as_data(blocks(ROOT / "docs" / "target.md", "yaml")[0])
    examples = [as_data(block) for page in PAGES for block in blocks(page, "yaml")]
    parts = [example for example in examples if example.keys() & whole.keys()]
    assert len(parts) > 3
    for part in parts:  # a fragment is laid over the whole example
        sections = {key: whole[key] | part[key] for key in ("reference", "trial") if key in part}
        jsonschema.validate(whole | part | sections, schema)


def test_the_python_example_runs(project, monkeypatch, capsys):
    monkeypatch.chdir(project.path)
    exec(blocks(ROOT / "docs" / "run.md", "python")[0])
    assert capsys.readouterr().out == "fp32_ops () ('Softmax',)\n"


@pytest.mark.timeout(900)
def test_the_walkthrough_recovers_the_mindspore_demo_on_ray(tmp_path):
    page = ROOT / "docs" / "walkthrough.md"
    author = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    env = os.environ | author | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    done = subprocess.run(
        ["bash", "-ec", "".join(blocks(page, "sh"))], cwd=tmp_path, env=env, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("There is a fault.") == 2
    assert "the loss fell, and is now rising" in done.stdout
    assert "No difference was found" in done.stdout
    folder = tmp_path / "downsampler"
    result = json.loads((folder / "runs" / "downsampler" / "result.json").read_text())
    assert [(change["knob"], change["to"]) for change in result["changes"]] == [
        ("fp32_ops", ["model.py:MSSSIM.compare"])
    ]
    assert (result["reference"]["tolerance"], result["cost"]["stopped_early"] >= 1) == (0.01, True)
    assert "begin_fp32(x, y" in (folder / "model.py").read_text()
    assert subprocess.check_output(["git", "status", "--short", "runs"], cwd=folder) == b""
