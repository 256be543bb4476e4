import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.serialize import from_json, to_json
from autotune.core.snapshot import Export
from autotune.export import apply, best_text, command_line, config_patch, open_export
from autotune.export.patch import masked, patch_of, patched
from tests.export.support import export
from tests.target.project import CONFIG, load

WITH_KEYS = CONFIG.replace("lr: 1e-3", "lr: 1e-3\napi_key: FirstKey\ndb: {password: SecondKey}  # ******")


def test_the_commands_secrets_are_left_to_the_shell(tmp_path):
    edits = {"python train.py": "echo --hf-token=s3cret2 --token s3cret3"}
    answer = export(load(tmp_path, edits, trial="env: {HF_TOKEN: s3cret1, DB: 'pg://me:s3cret4@host/db', MODE: A}"))
    assert "s3cret" not in repr(answer)
    assert command_line(answer).startswith('HF_TOKEN="${HF_TOKEN}" DB="${DB}" MODE=A echo')
    shell = {name: f"<{name}>" for name in answer.secret_names}
    printed = subprocess.check_output(command_line(answer), shell=True, env=shell, text=True)
    assert printed == "--hf-token=<HF_TOKEN_2> --token <TOKEN> --config config.yaml\n"


def test_apply_keeps_the_configs_secrets_as_they_are_today(tmp_path):
    stored, config = export(load(tmp_path, config=WITH_KEYS), {"lr": 0.5}), tmp_path / "config.yaml"
    assert "Key" not in to_json(stored)
    rotated = WITH_KEYS.replace("FirstKey", "ThirdKey")
    config.write_text(rotated)
    answer = open_export(stored, RunFolder(tmp_path / "run"))
    subprocess.run(["git", "apply", "--check"], input=config_patch(answer).encode(), cwd=tmp_path, check=True)
    assert apply(answer) == [config]
    assert config.read_text() == rotated.replace("1e-3", "0.5")
    assert apply(open_export(stored, RunFolder(tmp_path / "run"))) == []


def test_a_secret_that_only_the_environment_names_is_not_stored_from_the_config(tmp_path):
    text = CONFIG.replace("lr: 1e-3", "lr: 1e-3  # see s3cret1")
    stored = export(load(tmp_path, config=text, trial="env: {HF_TOKEN: s3cret1}"), {"lr": 0.5})
    assert "s3cret" not in to_json(stored)
    apply(stored)
    assert (tmp_path / "config.yaml").read_text() == text.replace("1e-3", "0.5")


def test_a_placeholder_is_never_written_into_the_config(tmp_path):
    knobs = "mode: {values: {a: {}, b: {keys: {hub: s3cret1}}}}"
    stored = export(load(tmp_path, knobs=knobs, trial="env: {HF_TOKEN: s3cret1}"), {"mode": "b"})
    assert "s3cret" not in to_json(stored) + best_text(stored)
    with pytest.raises(BadInputError, match="puts a secret into"):
        apply(stored)
    assert (tmp_path / "config.yaml").read_text() == CONFIG


def test_format_1_stored_the_masked_texts_and_no_digest(tmp_path):
    before, config = "lr: 1\nkey: <secret 1>\n" + "\n" * 9 + "hub: x/<secret 2>\n", tmp_path / "c.yaml"
    after = before.replace("lr: 1", "lr: 2")
    fields = {"recipe": {"lr": 2}, "best": after, "command": "", "config_before": before, "config_after": after}
    fields |= {"patch": patch_of(before, after, config, tmp_path), "config_path": str(config), "workdir": str(tmp_path)}
    answer = open_export(from_json(Export, json.dumps(fields)), RunFolder(tmp_path / "run"))
    own = before.replace("<secret 1>", "First").replace("<secret 2>", "Second")
    config.write_text(f"{own}more: 1\n")
    assert best_text(answer) == after
    with pytest.raises(BadInputError, match="has changed since"):
        apply(answer)
    config.write_text(own)
    assert (apply(answer), apply(answer), config.read_text()) == ([config], [], own.replace("lr: 1", "lr: 2"))


SECRETS = ["alpha1", "alpha12", "b.*(c)", "\\1x"]
WORDS = st.sampled_from([*SECRETS, "\n", "\r\n", "\n" * 8, "***", "é:", "\n\\", "\n@@ -1 +1 @@\n", "\n-", "lr"])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(WORDS, max_size=16), st.sampled_from(["2", "\nmore\n", ""]), st.sampled_from(["", "\n", "lr"]))
def test_a_masked_patch_gives_any_text_its_secrets_back_in_both_directions(words, value, end):
    before = " ".join([*words, end])
    after = before.replace("lr", value)
    patch = patch_of(masked(before, SECRETS), masked(after, SECRETS), Path("c.yaml"), Path())
    assert "alpha" not in patch
    assert (patched(before, patch), patched(after, patch, reverse=True)) == (after, before)
