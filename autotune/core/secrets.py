"""What counts as a secret, in an environment, a command or a config, and text without it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

MASK = "***"

_WORD = r"(?:TOKEN|SECRETS?|PASSW(?:OR)?D|PASSPHRASE|CREDENTIALS?|WEBHOOK(?:_URL)?|(?:ACCESS|API|PRIVATE|SECRET)_?KEY)"
_ALWAYS_SECRET = re.compile(rf"{_WORD}$|(?:^|_)(?:PASS|AUTH|AK|SK)$|_PWD$")
# `token_mixer: attention` and `metric_key: accuracy` are settings, so under such names the value must look random.
_SOMETIMES_SECRET = re.compile(rf"{_WORD}_|(?:^|_)KEY$")
_LOOKS_RANDOM = re.compile(r"(?=[a-z]*[A-Z\d])[A-Za-z\d]{14}")
_NEVER_SECRET = re.compile(r"_(?:FILE|PATH|DIR|MODE)$|(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK)_?TOKEN$")
_REFERENCE_OR_MARKUP = re.compile(r"\$[{(]?\w+.*|\{.*\}|<.*>|\[.*\]")  # ${HF_TOKEN}, {out}, <image>, [MASK]
_URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]{0,256}:|(?=[^\s:/@]{16,256}@))([^\s/]{1,1024})(?=@)")
# What a signed link, a webhook or an Authorization header holds. A trainer may print one that no setting gave it.
_CREDENTIAL = re.compile(
    r"([?&](?:[\w-]{0,40}(?:signature|token|credential|secret|(?:api|access|auth)[_-]?key(?:id)?)|sig|sign|key|hmac)="
    r"|\bbearer[ +]+(?=[\w.~+/=%-]{0,99}\d|[\w.~+/=%-]{16})"
    r"|://\S{0,99}hooks?\b\S{0,99}/(?=[\w-]{16})|authorization\W{1,5}(?:basic|token) +)([\w.~+/=%-]{6,4096})",
    re.IGNORECASE,
)
_SETTING = re.compile(  # --name value, name=value, name: value, "name": "value"
    r"""(?<![\w.-])(?=(?:(?P<flag>-[\w.-]{1,100})[ \t]+(?!-)|(?P<name>[\w.-]{1,100})["']?[ \t]*[=:][ \t]*)"""
    r"""(?:"(?P<double>[^"\n]{0,4096})"|'(?P<single>[^'\n]{0,4096})'|(?P<bare>[^\s"',;]{1,4096})))"""
)

# Masking a shorter value would eat into the words and numbers of a log.
_SHORTEST = 6
_SHORTEST_NUMBER = 12  # a budget of tokens is no secret


def _is_secret(name: str, value: str) -> bool:
    if _NEVER_SECRET.search(name) or _REFERENCE_OR_MARKUP.fullmatch(value):
        return False
    return bool(_ALWAYS_SECRET.search(name) or (_SOMETIMES_SECRET.search(name) and _LOOKS_RANDOM.search(value)))


def _secrets_among(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in settings:
        if _is_secret(name.upper(), value):
            found.update((line.strip(), name) for line in value.splitlines())
        for _, password in _URL_PASSWORD.findall(value) if "://" in value else ():
            found.update(dict.fromkeys((password, unquote(password)), f"{name}_PASSWORD"))
        found.update((secret, f"{name}_TOKEN") for _, secret in _CREDENTIAL.findall(value) if secret not in found)
    return {
        text: name for text, name in found.items() if len(text) >= (_SHORTEST_NUMBER if text.isdigit() else _SHORTEST)
    }


def secrets_in(*environments: Mapping[str, str]) -> dict[str, str]:
    """Each secret, a line long at most, with the name of a variable that could hold it."""
    return _secrets_among(item for environment in environments for item in environment.items())


def secrets_in_text(text: str) -> dict[str, str]:
    """The secrets in a command line, a config or a script, each with the name of a variable that could hold it."""
    settings = (
        (re.sub(r"[.-]", "_", (m["flag"] or m["name"]).lstrip("-")).upper(), m["double"] or m["single"] or m["bare"])
        for m in _SETTING.finditer(text)
    )
    return _secrets_among([("URL", text), *((name, value) for name, value in settings if value)])


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides these secrets, those of this process's environment, and any password, signature or bearer token."""
    for secret in sorted({*secrets, *secrets_in(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _CREDENTIAL.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}", text))


def shell_word(word: str, secrets: Mapping[str, str]) -> str:
    """The word quoted for a shell, which takes each secret from the variable that `secrets` names."""
    found = sorted((secret for secret in secrets if secret in word), key=len, reverse=True)
    if not found:
        return shlex.quote(word)
    parts = filter(None, re.split(f"({'|'.join(map(re.escape, found))})", word))
    return "".join(f'"${{{secrets[part]}}}"' if part in secrets else shlex.quote(part) for part in parts)
