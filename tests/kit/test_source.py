"""The edit that pins a line, on real source text."""

import argparse
import ast
import inspect

from autotune_kit._apply.knobs import PinError
from autotune_kit._apply.source import SourceFile
from autotune_kit._apply.torch.edit import edit_source
from hypothesis import given, settings
from hypothesis import strategies as st

TEXT = inspect.getsource(argparse._ActionsContainer) + inspect.getsource(argparse._AttributeHolder)


class WithoutPins(ast.NodeTransformer):
    def visit_With(self, node):
        self.generic_visit(node)
        return node.body if ast.unparse(node.items[0]) == "keep_fp32()" else node

    def visit_FunctionDef(self, node):
        node.decorator_list = [each for each in node.decorator_list if ast.unparse(each) != "keep_fp32()"]
        return self.generic_visit(node)


def sites_at(source, lines):
    for line in lines:
        try:
            yield from source.find([f"a.py:{line}"])
        except PinError:
            assert source.lines[line - 1].strip()[:1] in ("", "#")


@settings(max_examples=15)
@given(st.lists(st.integers(1, TEXT.count("\n")), min_size=1, max_size=30))
def test_pinning_any_lines_adds_pins_and_changes_nothing_else(lines):
    source = SourceFile(TEXT)
    sites = list(sites_at(source, lines))
    moved = SourceFile(f"import fix\n{TEXT}")
    for site in sites[:3]:
        assert moved.find(["pin"], {"pin": source.anchor(site)})[0].first == site.first + 1
    edit_source(source, sites)
    edited = "".join(source.lines)
    assert ("keep_fp32" in edited) == bool(sites)
    assert ast.dump(WithoutPins().visit(ast.parse(edited))) == ast.dump(ast.parse(TEXT))
