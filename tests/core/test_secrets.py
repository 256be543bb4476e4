import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.secrets import redact, secrets_in_text

FORMS = ["--{} {}", "--{}={}", "export {}='{}'", "{}: {}", '{{"a": 1, "{}": "{}", "b": 2}}', "bash -c 'x --{} {}'"]
NAMES = ["hf_token", "hub-token", "api_key", "apiKey", "wandb.api-key", "DB_PASS", "client_secret", "OBS_SK"]


@given(st.sampled_from(FORMS), st.sampled_from(NAMES), st.from_regex(r"[A-Z][\w/+.-]{7,40}", fullmatch=True))
def test_a_secret_is_found_however_it_is_set(form, name, value):
    text = form.format(name, value)
    assert redact(text, secrets_in_text(text)) == form.format(name, "***")


@pytest.mark.parametrize(
    "text",
    [
        "--pad_token padding --eos-token endoftext tokenizer.unk_token=unknown image_token: <image>",
        "token_mixer: attention\nmetric_key: validation_accuracy\nmax_token: 1000000000\nuse_auth_token: true",
        "--token_file /etc/token --hf_token $HF_TOKEN --api_key ${KEY} --use_auth_token --verbose ssh://git@host/x",
    ],
)
def test_settings_are_no_secrets(text):
    assert secrets_in_text(text) == {}


def test_a_key_or_a_url_is_secret_by_its_value():
    text = "wandb_key: 3f9a1c77be204d58aa01 https://ghp_0123456789abcdefgh@host/x pg://me:s3cret@host"
    assert redact(text, secrets_in_text(text)) == "wandb_key: *** https://***@host/x pg://me:***@host"
