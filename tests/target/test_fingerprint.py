import re
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

from autotune.target.fingerprint import EFFECTS, Effect, edits, fingerprint
from autotune.target.schema import TargetSection
from autotune.target.source_files import code_digests
from tests.target.project import load


def keys_without_a_row(model, prefix=""):
    for name, field in model.model_fields.items():
        key, kinds = prefix + name, (field.annotation, *typing.get_args(field.annotation))
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        if key not in EFFECTS:
            yield from keys_without_a_row(sections[0], f"{key}.") if sections else [key]


def test_every_key_declares_its_effect_on_a_resume():
    class Extended(TargetSection):
        retries: int = 0

    assert list(keys_without_a_row(Extended)) == ["retries"]


def test_the_manual_has_the_same_table():
    page = (Path(__file__).parents[2] / "docs" / "run.md").read_text()
    rows = {effect: re.search(rf"^\|(.*)\| {effect.value} \|$", page, re.MULTILINE)[1] for effect in Effect}
    assert {key: effect for effect, row in rows.items() for key in re.findall(r"`(.*?)`", row)} == EFFECTS


@pytest.mark.parametrize(
    ("edit", "differing"),
    [
        ({"top": "budget: {trials: 5}\nconfirm: {runs: 4}", "edits": {"0.5": "2", "O0, ": "O1, "}}, set()),
        ({"edits": {"loss (": "loss=("}}, {"trial.log.loss"}),
        ({"edits": {"train.py": "other.py"}}, {"trial.command"}),
        ({"edits": {"metric: acc": "metric: f1"}}, {"reference.metric"}),
        ({"config": "amp_level: O2\noptimizer: {lr: 0.1}\nseed: 1\n"}, {"trial.config"}),
        ({"trial": "env: {A: 1}"}, {"trial.env"}),
    ],
)
def test_an_edit_is_found_under_its_key(tmp_path, edit, differing):
    assert set(edits(fingerprint(load(tmp_path)), load(tmp_path, **edit))) == differing


def test_a_fingerprint_holds_no_secret(tmp_path):
    command = {"{config}": "{config} --hub_token s3cret --api-key=s4cret --db pg://me:s5cret@host/db"}
    env = "env: {HF_TOKEN: s6cret, DB_PASS: s7cret, SECRET_KEY: s8cret}"
    assert "cret" not in str(fingerprint(load(tmp_path, command, trial=env)))


def test_what_an_older_study_lacks_or_masked_is_adopted(tmp_path):
    target = load(tmp_path, {"{config}": "{config} --pad_token padding"})
    older = {label: text.replace("padding", "***") for label, text in fingerprint(target).items() if text}
    del older["trial.workdir"], older["trial.log.loss"]
    assert edits(older, target) == {}
    assert set(edits(older, load(tmp_path, {"{config}": "{config} --pad_token padding --fast"}))) == {"trial.command"}


def test_the_code_is_what_the_command_runs_and_imports(tmp_path):
    files = {
        "run.sh": "cd $ROOT && torchrun $ROOT/tools/fit.py $@ && python -m scoring",
        "tools/fit.py": "import os, local\nfrom net.blocks import Block\ndef late():\n    import lazy",
        "tools/local.py": "syntax error",
        "net/__init__.py": "",
        "net/blocks.py": "from . import ops",
        "net/ops.py": "import net.blocks",
        "src/lazy.py": "",
        "scoring/__main__.py": "",
    }
    for name, text in (files | {"net/unused.py": "", "notes.md": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(code_digests(load(tmp_path, {"python train.py": "bash run.sh"}))) == set(files)
