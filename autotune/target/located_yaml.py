"""A file that the user wrote, and errors that point into it."""

import difflib
import os
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from autotune.configs.tree import BOM, Steps, YamlNode, parse_tree, read_text
from autotune.core.errors import BadInputError

_MOST_ERRORS = 10
_KEPT_AS_WRITTEN = {"command", "args", "env"}  # 010, 1.10 and `on` must reach a process as they were typed.
_PLAIN_WORDS = {
    "dict_type": "should hold 'key: value' pairs",
    "model_type": "should hold 'key: value' pairs",
    "list_type": "should be a list, such as [a, b]",
    "string_type": "should be text. Quote a value that begins with '{' or '['",
    "string_too_short": "should not be empty",
    "float_parsing": "should be a number, such as 0.3 or 1e-5",
    "int_parsing": "should be a whole number",
}
_SHAPES = {
    "knobs": "{key: optimizer.lr}, {flag: --lr} or {env: LR}",
    "resources": "{NPU: 8}",
    "budget": "{trials: 30}",
    "confirm": "{runs: 3}",
    "tried": "{recipe: {lr: 0.01}, log: failed.log}",
}


def nearest(word: object, known: Iterable[object], cutoff: float = 0.6) -> str | None:
    names = {str(name).lower(): str(name) for name in known}
    close = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=cutoff)
    return names[close[0]] if close else None


def suggest(word: object, known: Iterable[object]) -> str:
    """A sentence with the nearest name, or else with those that there are."""
    names = [str(name) for name in known]
    if close := nearest(word, names):
        return f"Did you mean '{close}'?"
    return f"Known: {', '.join(names[:20])}{', ...' if names[20:] else ''}." if names else ""


class LocatedYaml:
    """A YAML file's data. Its errors and notes name the file, the line and the key."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.folder = path.absolute().parent.resolve()
        self.notes: list[str] = []
        self._root = parse_tree((text or read_text(path)).removeprefix(BOM), path, strict=True)
        for node in self._root.walk():
            if node.written and "\0" in node.written:
                raise BadInputError(f"{path}, line {node.line}: remove the NUL character.")
        self.data = _data(self._root, False)

    def locate(self, text: str) -> Path:
        """A path as written in this file, made absolute."""
        return Path(os.path.normpath(self.folder / os.path.expanduser(text)))  # noqa: PTH111

    def existing(self, steps: Steps, text: str, *, folder: bool = False) -> Path:
        path = self.locate(text)
        if not (os.path.isdir if folder else os.path.exists)(path):
            beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
            close = nearest(path.name, beside, 0.8)
            fix = f"Did you mean '{close}'?" if close else "Paths are relative to this file."
            raise self.error(steps, f"there is no {'folder' if folder else 'file'} {path}. {fix}")
        return path

    def error(self, steps: Steps, message: str) -> BadInputError:
        return BadInputError(self._placed(steps, message))

    def note(self, steps: Steps, message: str) -> None:
        self.notes.append(f"{_dotted(steps)}: {message}")

    def validated(self, kind: Any, data: Any, at: Steps = ()) -> Any:
        try:
            return TypeAdapter(kind).validate_python(data)
        except ValidationError as failure:
            # A misspelt key comes first: it is also why the right one is missing.
            errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
            lines: dict[Steps, str] = {}
            for error in errors[:_MOST_ERRORS]:
                steps = self._written_steps(at, error["loc"], error["type"] == "missing")
                lines.setdefault(steps, self._placed(steps, _explain(error, kind)))
            raise BadInputError("\n".join(lines.values())) from None

    def _written_steps(self, at: Steps, location: Steps, missing: bool) -> Steps:
        """Pydantic's location, less the steps that it adds for unions and for one value in place of a list."""
        steps = (*at, *location)
        _, rest = self._root.nearest(steps)
        return steps if missing else steps[: len(steps) - len(rest)]

    def _placed(self, steps: Steps, message: str) -> str:
        node, _ = self._root.nearest(steps)
        line = "" if node is self._root else f", line {(node.key or node).line}"
        return f"{self.path}{line}: {_dotted(steps)}{': ' if steps else ''}{message}".rstrip()


def _dotted(steps: Steps) -> str:
    return "".join(f"[{step}]" if type(step) is int else f".{step}" for step in steps).lstrip(".")


def _data(node: YamlNode, as_written: bool) -> Any:
    node = node.alias_of or node
    if isinstance(node.value, list):
        return [_data(child, as_written) for child in node.children.values()]
    if isinstance(node.value, dict):
        own = {key: child for key, child in node.children.items() if key not in ("<<", "keys", "start", "recipe")}
        return node.value | {key: _data(child, as_written or key in _KEPT_AS_WRITTEN) for key, child in own.items()}
    return node.written if as_written and node.value is not None else node.value


def _explain(error: Any, kind: Any) -> str:
    *above, last = error["loc"] or ("",)
    if error["type"] == "extra_forbidden":
        return f"unknown key. {_right_key(last, kind, tuple(above))}"
    if error["type"] == "missing":
        description = _fields_at(kind, tuple(above))[last].description
        return f"is missing. Add it: {description[0].lower()}{description[1:]}"
    if error["type"] == "value_error":
        return f"{error['ctx']['error']}."
    message = _PLAIN_WORDS.get(error["type"], error["msg"].removeprefix("Input "))
    if error["type"] in ("dict_type", "model_type") and (shape := _SHAPES.get(_section_of(error["loc"]))):
        message += f", as in {shape}"
    return f"{message}; found {repr(error['input'])[:60] if error['input'] is not None else 'nothing'}."


def _section_of(location: Steps) -> str:
    """The section that holds an entry of `knobs` or `tried`. For any other key, it is the key itself."""
    if location[:2] == ("trial", "knobs") or location[:1] == ("tried",):
        return str(location[-2]) if location[1:] else ""
    return str(location[-1]) if location else ""


def _right_key(key: str, kind: Any, above: Steps) -> str:
    here = _fields_at(kind, above)
    homes = [home for home in _dotted_keys(kind, ()) if home[-1] == key]
    if homes and not nearest(key, here, 0.8):
        return f"It belongs at {' or '.join(map(_dotted, homes))}: check its indentation."
    return suggest(key, here)


def _models_in(kind: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind
    for argument in typing.get_args(kind):
        yield from _models_in(argument)


def _fields_at(kind: Any, steps: Steps) -> dict[str, Any]:
    """The keys of the section at `steps`."""
    if typing.get_origin(kind) in (dict, list):
        steps = steps[1:]  # This step is a name or an index of the user's own.
    model = next(_models_in(kind))
    return _fields_at(model.model_fields[steps[0]].annotation, steps[1:]) if steps else dict(model.model_fields)


def _dotted_keys(kind: Any, above: Steps) -> Iterator[Steps]:
    if typing.get_origin(kind) not in (dict, list):
        for model in _models_in(kind):
            for name, field in model.model_fields.items():
                yield (*above, name)
                yield from _dotted_keys(field.annotation, (*above, name))
