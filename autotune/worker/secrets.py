"""Text without the secrets of the environment."""

from __future__ import annotations

import os
from collections.abc import Mapping

from autotune.values.secrets import URL_PASSWORD, secrets_in
from autotune.worker.guardian import MASK


def redact(text: str, env: Mapping[str, str] | None = None) -> str:
    """Hides the secrets of this process's environment and of `env`, and the password in any URL."""
    for secret in sorted(secrets_in(os.environ, env or {}), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return URL_PASSWORD.sub(rf"\1{MASK}", text)
