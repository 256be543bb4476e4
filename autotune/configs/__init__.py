"""Read a user's config, follow its bases, and splice new values into its text.

Nothing here knows what a key means, and nothing here writes a file.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.configs.splice import splice
from autotune.configs.tree import BOM, Steps, listed, parse_tree, read_text
from autotune.core.errors import BadInputError

MOST_FILES = 64  # a config and all its bases

_BASE_KEYS = ("__BASE__", "_BASE_", "_base_", "base_config")
_SHALLOW_BASE_KEY = "base_config"  # Several bases under this key replace each other's sections whole.
_OPAQUE_SUFFIXES = (".prototxt", ".pbtxt", ".py", ".toml", ".ini", ".sh")
_ABSENT = object()


@dataclass(frozen=True)
class Config:
    path: Path
    text: str  # with its BOM and its line ends
    data: Mapping[Any, Any] = field(default_factory=dict)  # the first document, bases merged
    base_key: str | None = None

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() == ".json"

    @property
    def is_opaque(self) -> bool:
        """True for a file that is neither YAML nor JSON, which has no keys unless a reader of its own finds them."""
        return self.path.suffix.lower() in _OPAQUE_SUFFIXES

    @property
    def has_keys(self) -> bool:
        return bool(self.data) or not self.is_opaque

    def get(self, dotted: str, default: Any = None) -> Any:
        value: Any = self.data
        for step in _steps(self.data, dotted):
            if step not in _keys(value):
                return default
            value = value[step]
        return value

    def __contains__(self, dotted: str) -> bool:
        return self.get(dotted, _ABSENT) is not _ABSENT

    def leaves(self) -> dict[str, Any]:
        """Every value that is not a mapping, by its dotted key."""
        return dict(_leaves(self.data, ""))

    def rewrite(self, values: Mapping[str, object], *, relocated: bool = False) -> str:
        """The text with these values in it. A `relocated` copy names its bases by absolute path."""
        if self.is_opaque:
            if values:
                raise BadInputError(f"{self.path}: cannot set {', '.join(values)}: only YAML and JSON are rewritten.")
            return self.text
        body = self.text.removeprefix(BOM)
        wanted = parse_tree(body, self.path).value or {}
        if relocated and self.base_key in wanted:
            named = wanted[self.base_key]
            if absolute := [str(base) for base in _bases(self.path, named)]:
                wanted = {**wanted, self.base_key: absolute if isinstance(named, list) else absolute[0]}
        for dotted, value in values.items():
            if repr(self.get(dotted, _ABSENT)) != repr(_plain(value)):
                wanted = _with(wanted, self.data, _steps(self.data, dotted), _plain(value))
        return self.text[: len(self.text) - len(body)] + splice(body, wanted, self.path)


def load(path: Path, *, base_key: str | None = None) -> Config:
    """With no `base_key`, a well-known one is followed if it names files that exist."""
    return parse(read_text(path), path, base_key=base_key)


def parse(text: str, path: Path, *, base_key: str | None = None) -> Config:
    """Reads `text` as `load` would if it stood at `path`."""
    config = Config(Path(os.path.normpath(path.absolute())), text)
    if config.is_opaque:
        return config
    own = _mapping(text, path)
    base_key = base_key or next((key for key in _BASE_KEYS if _names_files(config.path, own.get(key))), None)
    return Config(config.path, text, _inherit(own, config.path, base_key, [path]), base_key)


def _mapping(text: str, path: Path) -> dict[Any, Any]:
    value = parse_tree(text.removeprefix(BOM), path).value
    if not isinstance(value, dict | None):
        raise BadInputError(f"{path} is not a config: it should hold 'key: value' pairs, with a plain space after ':'.")
    return value or {}


def _bases(path: Path, named: Any) -> list[Path]:
    names = listed(named or None)
    return [Path(os.path.realpath(path.parent / os.path.expanduser(str(name)))) for name in names]  # noqa: PTH111


def _names_files(path: Path, named: Any) -> bool:
    return bool(named) and all(map(os.path.isfile, _bases(path, named)))


def _inherit(own: dict[Any, Any], path: Path, base_key: str | None, seen: list[Path]) -> dict[Any, Any]:
    inherited: dict[Any, Any] = {}
    for base in _bases(path, own.get(base_key) if base_key else None):
        seen.append(base)
        if len(seen) > MOST_FILES:
            raise BadInputError(f"{seen[0]}: {base_key}: its bases form a circle, or exceed {MOST_FILES} files.")
        if not base.is_file():
            raise BadInputError(f"{path}: {base_key}: there is no file {base}. A base is relative to its config.")
        data = _inherit(_mapping(read_text(base), base), base, base_key, seen)
        inherited = inherited | data if base_key == _SHALLOW_BASE_KEY else _merge(inherited, data)
    return _merge(inherited, own)


def _merge(base: dict[Any, Any], over: dict[Any, Any]) -> dict[Any, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both else value
    return merged


def _keys(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Mapping) else list(range(len(value))) if isinstance(value, list) else []


def _steps(data: Any, dotted: str) -> Steps:
    """The keys and indices that a dotted key stands for. A key may itself hold dots, or be a number."""
    names = {str(key): key for key in _keys(data)}
    parts = dotted.split(".")
    for count in range(len(parts), 0, -1):
        head, rest = ".".join(parts[:count]), ".".join(parts[count:])
        if head in names:
            return (names[head], *(_steps(data[names[head]], rest) if rest else ()))
    return tuple(parts)


def _with(own: Any, merged: Any, steps: Steps, value: Any) -> Any:
    """The data with `value` at `steps`. It is copied along the way, so that what an anchor shares is left alone."""
    if not steps:
        return value
    step, rest = steps[0], steps[1:]
    below = merged[step] if step in _keys(merged) else None
    if isinstance(merged, list) and isinstance(step, int):
        items = list(own if isinstance(own, list) else merged)  # A list is never inherited in part.
        items[step] = _with(items[step], below, rest, value)
        return items
    entries = dict(own) if isinstance(own, dict) else {}
    entries[step] = _with(entries.get(step), below, rest, value)
    return entries


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return float(value) if isinstance(value, float) else value  # This converts NumPy's floats.


def _leaves(data: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
