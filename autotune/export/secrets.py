"""An export is stored without its secrets, and takes those of a config back from the user's own file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from autotune.core.secrets import redact, secrets_in
from autotune.core.snapshot import Export

_PLACEHOLDER = re.compile(r"<secret (\d+)>")
_CONFIG_TEXTS = ("best", "patch", "config_before", "config_after")


def from_shell(name: str) -> str:
    return f"${{{name}}}"


def without_secrets(export: Export, secrets: Mapping[str, str]) -> Export:
    """`secrets` gives each the name of a variable. In the command they are left to the user's shell."""
    whole = [name for name, text in export.env if secrets_in({name: text})]
    other_values = [text for name, text in export.env if name not in whole]
    names = _variable_names(secrets, [*export.argv, *other_values], dict(export.env))
    references = {secret: from_shell(name) for secret, name in names.items()}
    env = ((name, from_shell(name) if name in whole else _replaced(text, references)) for name, text in export.env)
    return replace(
        _with_texts(export, {secret: f"<secret {number}>" for number, secret in enumerate(secrets, 1)}),
        argv=tuple(_replaced(word, references) for word in export.argv),
        env=tuple(env),
        elsewhere=tuple(redact(line, secrets) for line in export.elsewhere),
        secret_names=tuple(dict.fromkeys((*whole, *names.values()))),
    )


def _variable_names(secrets: Mapping[str, str], words: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """For each secret in these words, a name that no other value has."""
    names: dict[str, str] = {}
    for secret, name in secrets.items():
        if any(secret in word for word in words):
            is_taken = name in names.values() or env.get(name, secret) != secret
            names[secret] = f"{name}_{len(names) + 2}" if is_taken else name
    return names


def has_placeholders(export: Export) -> bool:
    return bool(_PLACEHOLDER.search(export.config_before))


def with_secrets(export: Export, texts: Iterable[str]) -> Export:
    """From the first of `texts` that is the config, with or without the recipe. With none, the placeholders stay."""
    for text in texts if has_placeholders(export) else ():
        for masked in (export.config_before, export.config_after, export.best):
            if match := re.fullmatch(_pattern_of(masked), text):
                return _with_texts(export, {f"<secret {name[1:]}>": found for name, found in match.groupdict().items()})
    return export


def _pattern_of(masked: str) -> str:
    first, *rest = _PLACEHOLDER.split(masked)
    pattern, seen = re.escape(first), set()
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        pattern += (f"(?P=s{number})" if number in seen else f"(?P<s{number}>[^\r\n]+?)") + re.escape(text)
        seen.add(number)
    return pattern


def _with_texts(export: Export, replacements: Mapping[str, str]) -> Export:
    best, patch, before, after = (_replaced(getattr(export, name), replacements) for name in _CONFIG_TEXTS)
    return replace(export, best=best, patch=patch, config_before=before, config_after=after)


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    """In one pass, the longest first, since one secret may hold another."""
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(pattern, lambda match: replacements[match[0]], text) if replacements else text
