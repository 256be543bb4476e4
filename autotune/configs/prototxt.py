"""Caffe's text format as a config. Protobuf's tokenizer reads it, so no schema is needed and any fork's fields pass."""

import json
import re
from collections.abc import Mapping
from typing import Any

from autotune.configs import Config
from autotune.configs.splice import line_end
from autotune.core.errors import BadInputError

SUFFIXES = (".prototxt", ".pbtxt")
_DEEPEST = 32

_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_PIECE = re.compile(rf"#.*|{_STRING}|[{{<]|[}}>]|(?P<name>\w+)\s*:\s*(?P<value>{_STRING}|[\w.+-]+)")


class Prototxt(Config):
    """A field that repeats is a list. Only top-level scalars are rewritten."""

    def rewrite(self, values: Mapping[str, object], *, relocated: bool = False) -> str:
        texts = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
        if nested := [name for name in texts if "." in name]:
            raise BadInputError(f"{self.path}: cannot set {nested[0]}: only top-level fields are rewritten.")
        missing, depth = dict(texts), 0

        def edit(piece: re.Match[str]) -> str:
            nonlocal depth
            depth += (piece[0] in "{<") - (piece[0] in "}>")
            if depth or piece["name"] not in texts:
                return piece[0]
            missing.pop(piece["name"], None)
            return piece[0][: piece.start("value") - piece.start()] + texts[piece["name"]]

        text = _PIECE.sub(edit, self.text)
        newline = line_end(text)
        added = "".join(f"{name}: {value}{newline}" for name, value in missing.items())
        return text + (newline if added and text and not text.endswith("\n") else "") + added


def read(config: Config) -> Prototxt:
    from google.protobuf import text_format

    try:
        data = _message(text_format.Tokenizer(config.text.lstrip("\ufeff").splitlines()), None, 0)
    except text_format.ParseError as error:
        raise BadInputError(f"{config.path} is not valid prototxt, at line:column {error}") from None
    return Prototxt(config.path, config.text, data)


def _message(tokens: Any, closer: str | None, depth: int) -> dict[str, Any]:
    if depth > _DEEPEST:
        raise tokens.ParseError(f"it is nested more than {_DEEPEST} deep")
    fields: dict[str, list[Any]] = {}
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens, depth))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens, depth))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _value(tokens: Any, depth: int) -> Any:
    for opener, closer in ("{}", "<>"):
        if tokens.TryConsume(opener):
            return _message(tokens, closer, depth + 1)
    if tokens.token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if re.fullmatch(r"[+-]?\d+", tokens.token):
        return tokens.ConsumeInteger()
    return tokens.ConsumeFloat() if re.match(r"[+-]?\.?\d", tokens.token) else tokens.ConsumeIdentifier()
