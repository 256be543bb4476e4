"""Edit a config's text until it means the wanted data, leaving every other character as it is."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from autotune.configs.tree import Steps, YamlNode, parse_tree, scalar
from autotune.core.errors import BadInputError

_MOST_EDITS = 1000
_Edit = tuple[int, int, str]  # start, end, new text


def splice(text: str, wanted: dict[Any, Any], path: Path) -> str:
    """Edits the first difference away, reads the text again, and repeats.

    Reading again proves the result, and it deals with anchors: when a change reaches an alias that should have
    kept its value, that is simply the next difference.
    """
    root = parse_tree(text, path)
    for _ in range(_MOST_EDITS):
        steps = _difference(root.value or {}, wanted)
        if steps is None:
            return text
        for start, end, new in sorted(_Splicer(text, path, root).edits(steps, wanted), reverse=True):
            text = text[:start] + new + text[end:]
        try:
            before, root = root, parse_tree(text, path)
        except BadInputError:
            break
        if repr(root.value) == repr(before.value):
            break
    key = ".".join(map(str, steps or ()))
    raise BadInputError(f"{path}: cannot change {key} in place. Write it as a plain 'key: value' of its own.")


def line_end(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def flow_text(value: Any) -> str:
    """One line of YAML that PyYAML reads back as `value`, inside brackets or outside."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow_text(key)}: {flow_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow_text, value)) + "]"
    needs_quotes = isinstance(value, str) and (not value.isprintable() or scalar(value) != value)
    style = '"' if needs_quotes else None
    line = yaml.safe_dump([value], default_flow_style=True, default_style=style, allow_unicode=True, width=sys.maxsize)
    return line.strip()[1:-1]


def _difference(have: Any, want: Any) -> Steps | None:
    """The way to the first value that differs, if any."""
    if isinstance(have, dict) and isinstance(want, dict) and have.keys() <= want.keys():
        keys = list(want)
    elif isinstance(have, list) and isinstance(want, list) and len(have) == len(want):
        have, keys = dict(enumerate(have)), list(range(len(want)))
    else:
        return None if type(have) is type(want) and repr(have) == repr(want) else ()
    for key in keys:
        below = _difference(have[key], want[key]) if key in have else ()
        if below is not None:
            return (key, *below)
    return None


class _Splicer:
    def __init__(self, text: str, path: Path, root: YamlNode) -> None:
        self._text, self._root = text, root
        self._is_json = path.suffix.lower() == ".json"
        self._newline = line_end(text)

    def edits(self, steps: Steps, wanted: Any) -> list[_Edit]:
        node, rest = self._root.nearest(steps)
        for step in steps[: len(steps) - len(rest)]:
            wanted = wanted[step]
        if rest and not isinstance(node.value, list):
            return [self._add_key(node, rest[0], wanted[rest[0]])]
        if node.children and isinstance(node.value, list) and isinstance(wanted, list):
            kept = len(node.value)
            if _difference(node.value, wanted[:kept]) is None:
                return [self._add_item(node, wanted[kept])]
        return self._replace(node, wanted) + self._orphans(node)

    def _written(self, value: Any, like: YamlNode | None = None) -> str:
        if self._is_json:
            return json.dumps(value, ensure_ascii=False)
        if like and isinstance(value, str) and like.quote and value.isprintable():
            return json.dumps(value, ensure_ascii=False) if like.quote == '"' else "'" + value.replace("'", "''") + "'"
        if isinstance(value, bool):
            models = (node for node in (like, *self._root.walk()) if node and isinstance(node.value, bool))
            return str(value) if next(models, self._root).written in ("True", "False") else flow_text(value)
        return flow_text(value)

    def _replace(self, node: YamlNode, value: Any) -> list[_Edit]:
        new = (f"&{node.anchor} " if node.anchor else "") + self._written(value, node)
        if node.start == node.end:
            return [(node.start, node.end, (" " if self._text[node.start - 1] in ":-" else ": ") + new)]
        if node.flow or not node.children or node.key is None:
            return [(node.start, node.end, new)]
        # A block moves up beside its key, and a comment there stays.
        colon = self._text.index(":", node.key.end) + 1
        key_line_end = self._end_of_line(colon)
        comment = re.search(r"\s+#.*", self._text[colon:key_line_end])
        return [(colon, self._end_of_line(node.end), f" {new}{comment[0] if comment else ''}")]

    def _orphans(self, replaced: YamlNode) -> list[_Edit]:
        """The edits that write out each alias whose anchor is removed with the replaced text."""
        inside = set(replaced.walk())
        return [
            (node.start, node.end, flow_text(node.value))
            for node in self._root.walk()
            if node not in inside and node.alias_of in inside and node.alias_of is not replaced
        ]

    def _add_item(self, node: YamlNode, value: Any) -> _Edit:
        last = node.children[len(node.children) - 1]
        if node.flow:
            return self._add_in_brackets(node, self._written(value, last))
        dashes = re.findall(r"^([ -]*)-(?:\s|$)", self._text[self._start_of_line(node.start) : last.start], re.M)
        return self._add_lines(node, [" " * min(map(len, dashes)) + f"- {self._written(value, last)}"])

    def _add_key(self, node: YamlNode, key: Any, value: Any) -> _Edit:
        entry = f"{self._written(key)}: {self._written(value)}"
        if node.alias_of:
            return node.start, node.end, f"{{<<: {self._text[node.start : node.end]}, {entry}}}"
        if node.flow:
            return self._add_in_brackets(node, entry)
        indent = next((child.key.column for child in node.children.values() if child.key), 0)
        return self._add_lines(node, self._block(key, value, indent))

    def _block(self, key: Any, value: Any, indent: int) -> list[str]:
        head = f"{' ' * indent}{flow_text(key)}:"
        if not (isinstance(value, dict) and value):
            return [f"{head} {self._written(value)}"]
        return [head, *(line for name, item in value.items() for line in self._block(name, item, indent + 2))]

    def _add_lines(self, node: YamlNode, lines: list[str]) -> _Edit:
        at = self._end_of_line(node.end)
        if not node.children and at == self._start_of_line(at):  # The document is empty.
            return at, at, "".join(line + self._newline for line in lines)
        return at, at, "".join(self._newline + line for line in lines)

    def _add_in_brackets(self, node: YamlNode, entry: str) -> _Edit:
        if not node.children:
            return node.end - 1, node.end - 1, entry
        last = max(node.children.values(), key=lambda child: child.end)
        start = (last.key or last).start
        before = self._text[self._start_of_line(start) : start]
        return last.end, last.end, f", {entry}" if before.strip() else f",{self._newline}{before}{entry}"

    def _start_of_line(self, at: int) -> int:
        return self._text.rfind("\n", 0, at) + 1

    def _end_of_line(self, at: int) -> int:
        found = re.compile(r"[\r\n]").search(self._text, at)
        return found.start() if found else len(self._text)
