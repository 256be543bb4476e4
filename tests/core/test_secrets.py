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


@pytest.mark.parametrize(
    "text",
    [
        "https://store.invalid/a.tar?Expires=1&Signature=Concealed0123456789",
        "https://store.invalid/a?sv=1&sig=Concealed0123456789%3D&sp=r",
        "Authorization: Bearer Concealed0123456789",
        "-H 'Authorization: Basic Concealed0123456789=='",
        "notify: https://hooks.chat.invalid/services/T1/B2/Concealed0123456789",
    ],
)
def test_a_signed_link_a_webhook_and_a_header_are_secrets(text):
    assert "Concealed" not in redact(text)
    assert any("Concealed0123456789" in secret for secret in secrets_in_text(text))


def test_an_ordinary_link_and_the_word_bearer_are_not():
    text = "https://store.invalid/hooks/a.tar?version=1234567 the bearer carries weights"
    assert redact(text) == text
