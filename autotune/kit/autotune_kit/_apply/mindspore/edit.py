"""Edits pinned statements so that they compute in fp32. A graph is compiled from source text, so the text must change.

    outer_dtype = begin_fp32(x)                 # added
    x = as_fp32(x)                              # added
    scale = ops.rsqrt((x * x).mean(-1))
    scale = end_fp32(scale, outer_dtype)        # added

An operand that later code still needs in half precision is widened where it is read instead. Pinned statements in one
block form a region, whose results are rounded only as they leave it. The edit uses plain calls alone, since the graph
compiler gives wrong results for a lambda inside a loop.
"""

from __future__ import annotations

import ast
import builtins
import re
from itertools import groupby
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from autotune_kit._apply.source import FUNCTION_NODES, Site, SourceFile

HELPER = "fp32"
HELPER_NAME = "as_fp32, begin_fp32, end_fp32, in_fp32"

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)
_SCOPES = (*FUNCTION_NODES, ast.ClassDef)
_CONDITIONAL_NODES = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_REPEATED_NODES = (ast.For, ast.While, ast.Lambda, *FUNCTION_NODES)
# These calls change their first operand, which therefore must not be replaced by a widened copy.
_IN_PLACE = re.compile(r"assign|scatter|inplace|^(append|extend|insert|pop|update|set_?\w+|\w+_)$", re.IGNORECASE)
_PRODUCT = re.compile(r"matmul|mm$|conv|dense|linear|einsum")  # The level `auto` rounds their operands again.
_DTYPE_NAME = re.compile(r"type$|^(b?float(16|32)|half)$")
_NO_TENSOR = ("self", "shape", "ndim", "size", "training")


class TextChange(NamedTuple):
    line: int
    column: int  # in bytes
    text: str
    removed: int = 0
    operand: str = ""  # the variable that it widens, which needs no change if the region has widened it already


def edit_source(source: SourceFile, sites: list[Site], noting: str = "", moved: Sequence[str] = ()) -> None:
    """`noting` names a function that is told of each pin that runs; with it, every line keeps its number.

    `moved` are the pins that `cpu_ops` holds.
    """
    editor = RegionEditor(source, sites, noting, moved)
    editor.edit_scope(source.tree)
    for line, column, text, removed, _ in sorted(editor.changes, key=lambda change: change[:2])[::-1]:
        old = source.lines[line - 1].encode()
        source.lines[line - 1] = (old[:column] + text.encode() + old[column + removed :]).decode()


def dotted_name(node: Any) -> str:
    """Returns a name such as `self.window`, or nothing for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


class RegionEditor:
    def __init__(self, source: SourceFile, sites: list[Site], noting: str, moved: Sequence[str]) -> None:
        self.changes: list[TextChange] = []
        self._source, self._sites, self._noting, self._moved = source, sites, noting, set(moved)
        imports = (node for node in ast.walk(source.tree) if isinstance(node, (ast.Import, ast.ImportFrom)))
        self._imported = {(name.asname or name.name).split(".")[0] for node in imports for name in node.names}
        self._operands: list[str] = []  # that the current region is certain to read
        self._widened: list[str] = []  # the variables that it has bound, and that are therefore in fp32
        self._written: set[str] = set()  # the variables whose tensors it changes in place

    def edit_scope(self, scope: Any) -> None:
        body = scope.body[ast.get_docstring(scope) is not None :]
        statements = list(_statements_in(body))
        simple = [index for index, node in enumerate(body) if isinstance(node, _SIMPLE_STATEMENTS)]
        is_whole = all(self._pins_of(node) for node in statements if isinstance(node, _SIMPLE_STATEMENTS))
        if isinstance(scope, FUNCTION_NODES) and simple and is_whole:
            self._edit_block([*body[: simple[0]], *body[simple[-1] + 1 :]], scope)
            self._edit_region(body[simple[0] : simple[-1] + 1], scope, [each.arg for each in scope.args.args])
        else:
            self._edit_block(body, scope)
        for node in statements:
            if isinstance(node, _SCOPES):
                self.edit_scope(node)

    def _pins_of(self, node: Any) -> list[str]:
        """A statement that yields would leave its caller in fp32, and one in an exported region is pinned already."""
        pins = [site.pin for site in self._sites if site.first <= node.lineno <= site.last]
        above = "".join(self._source.lines[: node.lineno - 1]) if pins and not self._noting else ""
        return [] if pins and (_yields(node) or above.rfind("begin_fp32(") > above.rfind("end_fp32(")) else pins

    def _edit_block(self, block: list[Any], scope: Any) -> None:
        for is_simple, group in groupby(block, lambda node: isinstance(node, _SIMPLE_STATEMENTS) and not _yields(node)):
            nodes = list(group)
            pinned = [index for index, node in enumerate(nodes) if is_simple and self._pins_of(node)]
            if pinned:  # A statement between them would otherwise get operands of mixed types.
                self._edit_region(nodes[pinned[0] : pinned[-1] + 1], scope, [])
            for inner in (inner for node in nodes for inner in _blocks_of(node)):
                self._edit_block(inner, scope)

    def _edit_region(self, region: list[Any], scope: Any, parameters: list[str]) -> None:
        statements, opening, bound = list(_statements_in(region)), len(self.changes), set()
        self._operands, self._widened, self._written = [name for name in parameters if name != "self"], [], set()
        for node in statements:
            known = len(self._operands)
            if isinstance(node, _SIMPLE_STATEMENTS):
                self._edit_statement(node)
            new = self._operands[known:] if node in region else []
            self._operands[known:] = [name for name in new if name.split(".")[0] not in bound]
            bound.update(_names_in([node], ast.Store))
            self._widened += _variables_bound_by(node) if node in region else []
        first, operands = region[0], list(dict.fromkeys(self._operands[::-1]))[::-1]
        inside = {part for node in region for part in ast.walk(node)}
        outside = [part for part in ast.walk(scope) if part not in inside and part is not scope]
        read = [part for part in outside if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)]
        free = {*self._widened, *_unneeded_after(region, scope, outside)} - self._written
        wrapped = {change.operand for change in self.changes[opening:]}
        inputs = [name for name in operands if name in free & wrapped]
        leaving = [name for name in dict.fromkeys(self._widened) if any(part.id == name for part in read)]
        indent = self._source.lines[first.lineno - 1][: first.col_offset]
        gap = "; " if self._noting or indent.strip() else f"\n{indent}"
        start = f"outer_dtype = begin_fp32({', '.join(operands)}){gap}"
        start += f"{', '.join(inputs)} = {', '.join(f'as_fp32({name})' for name in inputs)}{gap}" if inputs else ""
        kept = [change for change in self.changes[opening:] if change.operand not in inputs]
        self.changes[opening:] = [TextChange(first.lineno, first.col_offset, start), *kept]
        if not isinstance(region[-1], ast.Return):
            names = ", ".join(leaving)
            end = f"{names} = end_fp32({f'({names})' if leaving[1:] else names}, outer_dtype)"
            self._after(region[-1], gap + (end if leaving else "end_fp32()"))

    def _edit_statement(self, node: Any) -> None:
        is_return, is_moved = isinstance(node, ast.Return), bool(self._moved & set(self._pins_of(node)))
        if node.value is None:
            self._after(node, " end_fp32()" * is_return)
            return
        noted = self._pins_of(node) if self._noting else []
        calls = [*(f"{self._noting}({pin!r}, " for pin in noted), *["end_on_cpu(begin_on_cpu(), "] * is_moved]
        before, after = "end_fp32(" * is_return + "".join(calls), ")" * len(calls) + ", outer_dtype)" * is_return
        if before and isinstance(node.value, ast.Tuple):
            before, after = f"{before}(", f"){after}"
        for target in filter(None, [*getattr(node, "targets", ()), getattr(node, "target", None)]):
            self._written.update(_names_in([target], ast.Load))
            if isinstance(node, ast.AugAssign) and isinstance(target, ast.Name) and target.id not in self._widened:
                self._before(node, f"{target.id} = as_fp32({target.id}); ")
        self._before(node.value, before)
        self._widen(node.value, is_certain=True)
        self._after(node.value, after)

    def _before(self, node: Any, text: str, removed: int = 0, operand: str = "") -> None:
        self.changes.append(TextChange(node.lineno, node.col_offset, text, removed, operand))

    def _after(self, node: Any, text: str, removed: int = 0, operand: str = "") -> None:
        self.changes.append(TextChange(node.end_lineno, node.end_col_offset - removed, text, removed, operand))

    def _widen(self, node: Any, is_certain: bool, wraps: bool = True) -> None:
        """Widens each value that the expression reads. One that `is_certain` to be read may be read ahead too."""
        name = dotted_name(node.value if isinstance(node, ast.Subscript) else node)
        root, last = name.split(".")[0], name.split(".")[-1]
        is_known = last in _NO_TENSOR or name in self._widened or (name != "input" and hasattr(builtins, name))
        if name and not is_known and (root not in self._imported or _DTYPE_NAME.search(last)):
            variable = "" if isinstance(node, ast.Subscript) else re.sub(r"\.m?T$", "", name)
            self._operands += [variable or name] * is_certain
            if wraps and last != "float32":
                self._before(node, "as_fp32(", operand=variable)
                self._after(node, ")", operand=variable)
        elif isinstance(node, ast.Constant) and node.value in ("float16", "bfloat16"):
            self._before(node, '"float32"', removed=len(repr(node.value)))
        elif isinstance(node, ast.Call):
            self._widen_call(node, is_certain)
        elif not (name or isinstance(node, (ast.Compare, ast.JoinedStr, ast.arguments))):
            for child in ast.iter_child_nodes(node):
                if child not in (getattr(node, "target", None), getattr(node, "slice", None)):
                    self._widen(child, is_certain and not isinstance(node, _CONDITIONAL_NODES))

    def _widen_call(self, call: Any, is_certain: bool) -> None:
        callee, receiver = dotted_name(call.func), getattr(call.func, "value", None)
        method, owner = getattr(call.func, "attr", callee), dotted_name(receiver)
        is_imported = callee.split(".")[0] in self._imported
        is_method = isinstance(call.func, ast.Attribute) and owner != "self" and not is_imported
        is_layer = not (is_method or is_imported or hasattr(builtins, callee))  # It may return half for fp32 inputs.
        is_in_place = bool(_IN_PLACE.search(method))
        line, end = self._source.lines[call.func.end_lineno - 1].encode(), call.func.end_col_offset
        is_plain = call.args and line[end : end + 1] == b"(" and not isinstance(call.args[0], ast.GeneratorExp)
        is_wrapped = is_plain and not is_in_place and (is_layer or (is_imported and _PRODUCT.search(method)))
        if is_wrapped:
            self._before(call, "in_fp32(")
            self.changes.append(TextChange(call.func.end_lineno, end, ", ", removed=1))
        operands = [*[receiver] * is_method, *call.args, *(keyword.value for keyword in call.keywords)]
        self._written.update(_names_in(operands[:is_in_place], ast.Load))
        for operand in operands[is_in_place:]:
            self._widen(operand, is_certain, wraps=not (is_wrapped and operand in call.args))
        if is_method and method in ("half", "bfloat16", "float"):
            self._after(call.func, "float", removed=len(method))
            self._operands += [f'"{method}"'] * is_certain


def _unneeded_after(region: list[Any], scope: Any, outside: list[Any]) -> set[str]:
    """Returns a function's own variables that no later line, loop or closure reads, and that the region never binds."""
    later: list[Any] = [part for part in outside if isinstance(part, ast.Name) and part.lineno >= region[0].lineno]
    later += [part for part in outside if isinstance(part, _REPEATED_NODES)]
    if not isinstance(scope, FUNCTION_NODES) or any(isinstance(part, (ast.Global, ast.Nonlocal)) for part in outside):
        return set()
    assigned = [name for node in _statements_in(scope.body) for name in _variables_bound_by(node)]
    needed = {*_names_in(later, ast.Load), *_names_in([*later, *region], ast.Store)}
    return {*(each.arg for each in scope.args.args), *assigned} - needed


def _names_in(nodes: Iterable[Any], use: type) -> list[str]:
    """`use` is `ast.Load` or `ast.Store`."""
    parts = (part for node in nodes for part in ast.walk(node))
    return list(dict.fromkeys(part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, use)))


def _yields(node: Any) -> bool:
    return any(isinstance(part, (ast.Yield, ast.YieldFrom, ast.Await)) for part in ast.walk(node))


def _variables_bound_by(node: Any) -> list[str]:
    """Returns the variables that are certain to have a value after a simple statement."""
    has_value = isinstance(node, _SIMPLE_STATEMENTS) and node.value is not None
    targets = [*getattr(node, "targets", ()), getattr(node, "target", None)] if has_value else []
    return _names_in(filter(None, targets), ast.Store)


def _blocks_of(node: Any) -> list[list[Any]]:
    """Returns the blocks of a compound statement. Those of a function or a class are another scope."""
    clauses = [] if isinstance(node, _SCOPES) else [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [getattr(clause, field, []) for clause in clauses for field in ("body", "orelse", "finalbody")]


def _statements_in(block: list[Any]) -> Iterator[Any]:
    for statement in block:
        yield statement
        for inner in _blocks_of(statement):
            yield from _statements_in(inner)
