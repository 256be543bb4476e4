"""Which values in an environment are secret."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY)(?:_|$)|(?:^|_)(?:PASS|AUTH|AK|SK)$"
    r"|_PWD$|(?:ACCESS|API|PRIVATE)_KEY",
    re.IGNORECASE,
)
_NAMES_A_PLACE = re.compile(r"_(?:FILE|PATH|DIR|MODE)$", re.IGNORECASE)
URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]{0,256}:)([^\s/]{1,1024})(?=@)")

# Masking a shorter value would eat into the words and numbers of a log.
_SHORTEST = 6
_SHORTEST_NUMBER = 8
_SHORTEST_BARE_KEY = 16  # METRIC_KEY=accuracy is no secret


def secrets_in(*environments: Mapping[str, str]) -> dict[str, str]:
    """Each secret, a line long at most, with the name of a variable that could hold it."""
    found: dict[str, str] = {}
    for environment in environments:
        for name, value in environment.items():
            is_long_key = name.upper().endswith("_KEY") and len(value) >= _SHORTEST_BARE_KEY
            if (is_long_key or _SECRET_NAME.search(name)) and not _NAMES_A_PLACE.search(name):
                found.update((line.strip(), name) for line in value.splitlines())
            for _, password in URL_PASSWORD.findall(value) if "://" in value else ():
                found.update(dict.fromkeys((password, unquote(password)), f"{name}_PASSWORD"))
    return {
        text: name for text, name in found.items() if len(text) >= (_SHORTEST_NUMBER if text.isdigit() else _SHORTEST)
    }
