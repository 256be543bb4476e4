"""Finds the statements and functions that pins name in a file's text."""

from __future__ import annotations

import ast
import hashlib
import tokenize
from typing import Any, Callable, Iterator, List, Mapping, NamedTuple, Sequence

from autotune_kit._apply.entries import nearest_names
from autotune_kit._apply.knobs import PinError

FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
LAYOUT_TOKENS = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


class Site(NamedTuple):
    """A statement that begins its line, with all that it encloses. A function begins at `def`, below any decorator."""

    node: Any
    first: int  # Lines count from 1.
    last: int
    scope: str  # the enclosing functions and classes, as in `Net.forward`; a function's includes the function
    in_function: bool
    pin: str = ""

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, FUNCTION_NODES)

    @property
    def is_top_level(self) -> bool:
        return not (self.in_function or self.is_function)


class SourceFile:
    def __init__(self, text: str) -> None:
        self.lines = [line + "\n" for line in text.split("\n")]  # An edit may put several lines into one item.
        self.tree = ast.parse(text)
        self.tokens = list(tokenize.generate_tokens(iter(self.lines).__next__))
        self._extents: dict[int, tuple[int, int]] = {}  # for each line of code, the logical line that it is part of
        first = 0
        for token in self.tokens:
            if token.type == tokenize.NEWLINE and first:
                self._extents.update(dict.fromkeys(range(first, token.start[0] + 1), (first, token.start[0])))
                first = 0
            elif token.type not in LAYOUT_TOKENS:
                first = first or token.start[0]
        self.sites = list(self._sites_in(self.tree, "", False))

    def find(self, pins: Sequence[str], anchors: Mapping[str, str] | None = None) -> list[Site]:
        """A pin that has an anchor is found by its code, wherever that has moved within its function."""
        known = anchors or {}
        found = ((self._anchored(pin, known[pin]) if pin in known else self._named(pin), pin) for pin in pins)
        return [site._replace(pin=pin) for site, pin in found]

    def anchor(self, site: Site) -> str:
        """Returns the site's scope, a digest of its code, and its place among the equal statements in that scope."""
        twins = [twin.first for twin in self._with_code(site.scope, self._digest(site))]
        return f"{site.scope or '<module>'} {self._digest(site)} {twins.index(site.first) + 1}/{len(twins)}"

    def statements_in(self, site: Site) -> list[Site]:
        """Returns the statements directly inside a function or a compound statement, without a docstring."""
        inner: list[Site] = []
        for each in self.sites:
            is_text = isinstance(each.node, ast.Expr) and type(each.node.value).__name__ in ("Constant", "Str")
            if (inner[-1].last if inner else site.first) < each.first <= site.last and not is_text:
                inner.append(each._replace(pin=site.pin))
        return inner

    def _named(self, pin: str) -> Site:
        place = pin.rpartition(":")[2]
        if place.isdecimal():
            around = [site for site in self.sites if site.first <= int(place) <= site.last]
            if not around or int(place) not in self._extents:
                raise PinError(f"fp32_ops: {pin!r} names a line that holds no statement.")
            return around[-1]
        functions = {site.scope: site for site in self.sites if site.is_function}
        name = place.replace(".<locals>", "")
        if name not in functions:
            raise PinError(f"fp32_ops: {pin!r} names no function. The nearest are: {nearest_names(name, functions)}")
        return functions[name]

    def _anchored(self, pin: str, anchor: str) -> Site:
        scope, digest, place = anchor.split()
        number, total = map(int, place.split("/"))
        twins = self._with_code(scope.replace("<module>", ""), digest)
        if len(twins) != total:
            raise PinError(
                f"The code that {pin} pinned, in {scope}, has changed since the fix was confirmed. "
                "Undo that edit, or find the fix again with `autotune probe` and export a new one."
            )
        return twins[number - 1]

    def _with_code(self, scope: str, digest: str) -> list[Site]:
        return [site for site in self.sites if site.scope == scope and self._digest(site) == digest]

    def _digest(self, site: Site) -> str:
        """Comments, spacing and the kind of quotes do not change a site's digest."""
        own = (token for token in self.tokens if site.first <= token.start[0] <= site.last)
        code = "".join("".join(token.string for token in own if token.type not in LAYOUT_TOKENS).split())
        return hashlib.sha256(code.replace("'", '"').encode()).hexdigest()[:12]

    def _sites_in(self, parent: ast.AST, scope: str, in_function: bool) -> Iterator[Site]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.expr):
                continue
            name = node.name if isinstance(node, (*FUNCTION_NODES, ast.ClassDef)) else ""
            inner = ".".join(filter(None, (scope, name)))
            if isinstance(node, ast.stmt):
                first = self._extents[node.lineno][0]
                while self.lines[first - 1].lstrip().startswith("@"):  # Python 3.7 counts from the decorator.
                    first = min(line for line in self._extents if line > self._extents[first][1])
                line = self.lines[first - 1]
                if node.col_offset == len(line) - len(line.lstrip()) and line.split()[0].split("(")[0] != "elif":
                    last = self._extents[max(getattr(part, "lineno", 0) for part in ast.walk(node))][1]
                    yield Site(node, first, last, inner, in_function)
            yield from self._sites_in(node, inner, in_function or isinstance(node, FUNCTION_NODES))


# A framework's way to pin sites: it changes `source.lines` in place, and keeps the length of that list.
Edit = Callable[[SourceFile, List[Site]], None]
