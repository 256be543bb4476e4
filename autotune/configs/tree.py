"""YAML or JSON text as a tree of values that remember where they stand.

`yaml.compose` would not do: it forgets where an alias stood, and it recurses without a limit.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml

from autotune.core.errors import BadInputError

MOST_BYTES = 1 << 20
MOST_VALUES = 100_000  # with every alias expanded
MOST_DEPTH = 50
BOM = "\ufeff"

_STANDARD = "tag:yaml.org,2002:"
_TYPED = {_STANDARD + name for name in ("null", "bool", "int", "float")}
_HARMLESS = _TYPED | {"!", *(_STANDARD + name for name in ("str", "map", "seq"))}
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # PyYAML alone takes 1e-5 for a string.
_NOT_YAML = re.compile(r"[\t\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_RESOLVER: Any = yaml.resolver.Resolver()
_CONSTRUCTOR: Any = yaml.constructor.SafeConstructor()
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Steps = tuple[Any, ...]  # keys and indices, from the root down


@dataclass(eq=False)
class YamlNode:
    """One value, and its place in the text."""

    start: int  # its anchor and tag included
    end: int
    line: int
    column: int
    value: Any = None
    written: str | None = None  # a scalar's text, before it was given a type
    quote: str = ""
    flow: bool = False
    anchor: str | None = None
    alias_of: YamlNode | None = None
    size: int = 1
    depth: int = 0
    children: dict[Any, YamlNode] = field(default_factory=dict)  # by key or index; merged keys are only in `value`
    key: YamlNode | None = None

    def walk(self) -> Iterator[YamlNode]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def nearest(self, steps: Steps) -> tuple[YamlNode, Steps]:
        """The deepest node that is written out along `steps`, and the steps left over."""
        if steps and steps[0] in self.children:
            return self.children[steps[0]].nearest(steps[1:])
        return self, steps


def read_text(path: Path) -> str:
    """The file as it is, with its BOM and its line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise BadInputError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB. Is it the right file?")
        return content.decode()
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


@functools.lru_cache(maxsize=4096)  # A rewrite reads the same words again after each edit.
def scalar(text: str) -> Any:
    """What an unquoted word means: a number, a boolean, None or itself."""
    if _EXPONENT.fullmatch(text):
        return float(text)
    try:
        return _construct(_RESOLVER.resolve(yaml.ScalarNode, text, (True, False)), text)
    except ValueError:
        return text


def listed(value: Any) -> list[Any]:
    """The items of a value that may be a list, a single item or nothing."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _construct(tag: str, text: str) -> Any:
    return _CONSTRUCTOR.yaml_constructors[tag](_CONSTRUCTOR, yaml.ScalarNode(tag, text)) if tag in _TYPED else text


def parse_tree(text: str, path: Path, *, strict: bool = False) -> YamlNode:
    """The first document of `text`, which has no BOM.

    A training config is read as its repo would read it: the last of two equal keys holds, and a foreign tag is
    passed over. `strict` refuses both, and a second document.
    """
    try:
        if path.suffix.lower() == ".json":
            # The YAML parser gives only the positions, so what it would refuse is masked by text of the same length.
            masked = re.sub(r"\\u[dD][89a-fA-F]", r"\\u00", _NOT_YAML.sub(" ", text))
            root = _Builder(masked, path, strict).document()
            root.value = json.loads(text)
            return root
        return _Builder(text, path, strict).document()
    except json.JSONDecodeError as error:
        raise BadInputError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        raise BadInputError(_syntax_message(error, text, path)) from None
    except yaml.YAMLError:
        raise BadInputError(f"{path} holds control characters. Save it as plain UTF-8 text.") from None


def _syntax_message(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    lines = text.splitlines() or [""]
    unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if unclosed else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[number]
    if "nesting" in (error.problem or ""):
        fix = f"The limit is {MOST_DEPTH} levels."
    elif "\t" in line:
        fix = "Indent with spaces, not tabs."
    elif "escape" in (error.problem or ""):
        fix = "Put text that has backslashes in single quotes."
    elif re.search("[\xa0\u3000]", text):
        fix = "The file has no-break or full-width spaces, as pasted text often does. Replace them with plain ones."
    elif "：" in line:
        fix = "Write the full-width colon as ': '."
    else:
        fix = "Check the indentation and the brackets, and quote a value that holds ': ' or a {placeholder}."
    return f"{path}, line {number + 1}: cannot be parsed: {error.problem}. {fix}\n    {line.strip()[:200]}"


class _Builder:
    def __init__(self, text: str, path: Path, strict: bool) -> None:
        self._text, self._path, self._strict = text, path, strict
        self._events: Iterator[Any] = yaml.parse(text, _PARSER)
        self._anchors: dict[str, YamlNode] = {}
        self._values = 0

    def document(self) -> YamlNode:
        root = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                later = self._node(event, 0)
                if root and later.value is not None:
                    raise self._refuse(later, "a second YAML document starts here. Remove the '---' above it.")
                root = root or later
                if not self._strict:
                    break
        return root or YamlNode(len(self._text), len(self._text), 1, 0)

    def _refuse(self, node: YamlNode, message: str) -> BadInputError:
        return BadInputError(f"{self._path}, line {node.line}: {message}")

    def _node(self, event: Any, depth: int) -> YamlNode:
        mark = event.start_mark
        node = YamlNode(mark.index, event.end_mark.index, mark.line + 1, mark.column)
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias:
            self._follow(node, event.anchor)
        self._values += node.size
        if self._values > MOST_VALUES:
            raise self._refuse(node, f"over the limit of {MOST_VALUES:,} values, counting what aliases stand for.")
        if depth + node.depth > MOST_DEPTH:
            raise self._refuse(node, f"nested deeper than the limit of {MOST_DEPTH} levels.")
        if is_alias:
            return node
        if self._strict and event.tag and event.tag not in _HARMLESS:
            raise self._refuse(node, f"the tag {event.tag.replace(_STANDARD, '!!')} is not read. Write a plain value.")
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(node, event)
        else:
            self._collection(node, event, depth)
        if event.anchor in self._anchors:
            raise self._refuse(node, f"the anchor &{event.anchor} is defined twice. Rename one.")
        if event.anchor:
            node.anchor = event.anchor
            self._anchors[event.anchor] = node
        return node

    def _follow(self, node: YamlNode, anchor: str) -> None:
        if anchor not in self._anchors:
            raise self._refuse(node, f"*{anchor} is an alias of nothing complete above it. If it is text, quote it.")
        node.alias_of = source = self._anchors[anchor]
        node.value, node.written, node.size, node.depth = source.value, source.written, source.size, source.depth

    def _scalar(self, node: YamlNode, event: Any) -> None:
        node.written = event.value
        node.quote = event.style if event.style in ("'", '"') else ""
        if event.style in ("|", ">"):
            node.end = node.start + len(self._text[node.start : node.end].rstrip())
        try:
            node.value = scalar(event.value) if event.implicit[0] else _construct(event.tag, event.value)
        except (ValueError, LookupError):
            raise self._refuse(node, f"{event.value[:40]!r} is not what its tag says. Remove the tag.") from None

    def _collection(self, node: YamlNode, opening: Any, depth: int) -> None:
        node.flow, parts = bool(opening.flow_style), []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            parts.append(self._node(event, depth + 1))
        node.end = cast(Any, event).end_mark.index if node.flow else parts[-1].end
        node.size += sum(part.size for part in parts)
        node.depth = 1 + max((part.depth for part in parts), default=0)
        if isinstance(opening, yaml.SequenceStartEvent):
            node.children, node.value = dict(enumerate(parts)), [part.value for part in parts]
            return
        for key, child in zip(parts[::2], parts[1::2], strict=True):
            if key.written is None:
                raise self._refuse(key, "a key must be a plain word. Quote a value that begins with '{' or '['.")
            if self._strict and (first := node.children.get(key.value)) and first.key:
                raise self._refuse(key, f"duplicate key '{key.written}', first on line {first.key.line}. Keep one.")
            child.key = key
            node.children[key.value] = child
        node.value = self._merged(node) | {key: child.value for key, child in node.children.items() if key != "<<"}

    def _merged(self, node: YamlNode) -> dict[Any, Any]:
        if "<<" not in node.children:
            return {}
        merge = node.children["<<"]
        sources = merge.value if isinstance(merge.value, list) else [merge.value]
        if not all(isinstance(source, dict) for source in sources):
            raise self._refuse(merge, "'<<' takes a mapping, or a list of them.")
        return {key: value for source in reversed(sources) for key, value in source.items()}
