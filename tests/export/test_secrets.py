import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.core.layout import RunFolder
from autotune.core.recipe import Recipe
from autotune.core.snapshot import Export
from autotune.export import apply, has_placeholders, open_export, with_secrets
from autotune.export.secrets import without_secrets
from tests.export.support import export
from tests.target.project import CONFIG, load

WITH_KEYS = CONFIG.replace("lr: 1e-3", "lr: 1e-3\napi_key: FirstKey\ndb: {password: SecondKey}  # ******")


def test_the_commands_secrets_are_left_to_the_shell(tmp_path):
    edits = {"python train.py": "echo --hf-token=s3cret2 --token s3cret3"}
    answer = export(load(tmp_path, edits, trial="env: {HF_TOKEN: s3cret1, DB: 'pg://me:s3cret4@host/db', MODE: A}"))
    assert "s3cret" not in repr(answer)
    assert answer.command.startswith('HF_TOKEN="${HF_TOKEN}" DB="${DB}" MODE=A echo')
    shell = {name: f"<{name}>" for name in answer.secret_names}
    printed = subprocess.check_output(answer.command, shell=True, env=shell, text=True)
    assert printed == "--hf-token=<HF_TOKEN_2> --token <TOKEN> --config config.yaml\n"


def test_apply_keeps_the_configs_secrets_as_they_are_today(tmp_path):
    stored, config = export(load(tmp_path, config=WITH_KEYS), {"lr": 0.5}), tmp_path / "config.yaml"
    assert "Key" not in repr(stored)
    rotated = WITH_KEYS.replace("FirstKey", "ThirdKey")
    config.write_text(rotated)
    answer = open_export(stored, RunFolder(tmp_path / "run"))
    subprocess.run(["git", "apply", "--check"], input=answer.patch.encode(), cwd=tmp_path, check=True)
    assert apply(answer) == [config]
    assert config.read_text() == rotated.replace("1e-3", "0.5")
    assert apply(open_export(stored, RunFolder(tmp_path / "run"))) == []


def test_an_edited_config_gives_no_secrets(tmp_path):
    stored = export(load(tmp_path, config=WITH_KEYS), {"lr": 0.5})
    assert has_placeholders(with_secrets(stored, [WITH_KEYS + "more: 1\n"]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["alpha1", "alpha12", "b.*(c)", "\\1x", " ", "\n", "\r\n", "***", "é: "]), max_size=12))
def test_any_text_gets_its_secrets_back(parts):
    before = " ".join(parts)
    plain = Export(Recipe({}), f"# header\n{before}", "", config_before=before, config_after=f"{before}\nlr: 1")
    stored = without_secrets(plain, dict.fromkeys(["alpha1", "alpha12", "b.*(c)", "\\1x"], "TOKEN"))
    assert "alpha" not in repr(stored)
    assert with_secrets(stored, [before]) == plain
