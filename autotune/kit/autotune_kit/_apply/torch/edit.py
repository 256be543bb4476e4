"""The edit that pins a statement, `with keep_fp32():`, or a function, `@keep_fp32()`."""

from __future__ import annotations

import ast
import re
import tokenize
from typing import Callable, Iterator

from autotune_kit._apply.knobs import PinError
from autotune_kit._apply.source import FUNCTION_NODES, Site, SourceFile

HELPER = "helper"  # the file that an edited source imports
HELPER_NAME = "keep_fp32"


def edit_source(source: SourceFile, sites: list[Site], call: Callable[[Site], str] = lambda _: "keep_fp32()") -> None:
    """`call` gives the expression that makes a site's context."""
    blocks: list[Site] = []
    for site in sorted((part for site in sites for part in _parts(source, site)), key=lambda site: site.first):
        before = blocks[-1] if blocks else None
        is_next = before and before.last + 1 == site.first and before.node.col_offset == site.node.col_offset
        if before and is_next and call(before) == call(site) and _is_plain(before) and _is_plain(site):
            blocks[-1] = before._replace(last=site.last)
        else:
            blocks.append(site)
    lines = source.lines
    texts = [token for token in source.tokens if token.type != tokenize.NEWLINE]
    in_strings = {line for token in texts for line in range(token.start[0] + 1, token.end[0] + 1)}
    for site in reversed(blocks):  # Inner sites come first.
        indent = lines[site.first - 1][: site.node.col_offset]
        if site.is_function:
            lines[site.first - 1] = f"{indent}@{call(site)}\n{lines[site.first - 1]}"
            continue
        if _yields(site.node):  # The generator's consumer must not run within the pin.
            lines[site.first - 1] = re.sub(r"\byield\b ?", "pinned_item = ", lines[site.first - 1], count=1)
        step = "\t" if "\t" in indent else "    "
        for number in set(range(site.first, site.last + 1)) - in_strings:
            lines[number - 1] = re.sub(r"(?m)^(?=[ \t]*\S)", step, lines[number - 1])
        lines[site.first - 1] = f"{indent}with {call(site)}:\n{lines[site.first - 1]}"
        if _yields(site.node):
            lines[site.last - 1] += f"{indent}yield pinned_item\n"


def _parts(source: SourceFile, site: Site) -> Iterator[Site]:
    """A generator is pinned statement by statement, around its `yield`s."""
    node = site.node
    if not _yields(node) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield) and node.value.value):
        yield site
    elif source.statements_in(site):
        for inner in source.statements_in(site):
            if not _yields(inner.node) or source.statements_in(inner) or _is_yield_statement(source, inner):
                yield from _parts(source, inner)
    else:
        raise PinError(f"fp32_ops: {site.pin!r} suspends its function, and cannot be pinned. Pin what it calls.")


def _is_yield_statement(source: SourceFile, site: Site) -> bool:
    return bool(re.match(r"\s*yield\b\s*(?!from\b)[^\s#]", source.lines[site.first - 1]))


def _is_plain(site: Site) -> bool:
    return not site.is_function and not _yields(site.node)


def _yields(node: ast.AST) -> bool:
    inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, (*FUNCTION_NODES, ast.Lambda)))
    return isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await)) or any(map(_yields, inner))
