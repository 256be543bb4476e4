import copy
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import configs


def rewrite(text, values, name="config.yaml"):
    return configs.parse(text, Path(name)).rewrite(values)


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("a:   1   # why\nb: 2\n", {"a": 3}, "a:   3   # why\nb: 2\n"),
        ("\ufeff# 学习率 😀\r\nlr: 0.1\r\n", {"lr": 1e-5}, "\ufeff# 学习率 😀\r\nlr: 1.0e-05\r\n"),
        ("a: 'O2'\nb: \"O2\"\nc: O2\n", dict.fromkeys("abc", "O0"), "a: 'O0'\nb: \"O0\"\nc: O0\n"),
        ("a: '1024'\n", {"a": 128}, "a: 128\n"),
        ("a: x\nb: x\nc: x\n", {"a": "1e-5", "b": "no", "c": "k: v #"}, 'a: "1e-5"\nb: "no"\nc: \'k: v #\'\n'),
        ("a: False\nb: false\n", {"a": True, "b": True}, "a: True\nb: true\n"),
        ("a: False\n", {"b": True}, "a: False\nb: True\n"),
        ("lr: 1e-5\n", {"lr": 0.00001}, "lr: 1e-5\n"),
        ("a: # none\nb: 1\n", {"a": 2}, "a: 2 # none\nb: 1\n"),
        ("a: 1\n---\na: help\n---\na: [1]\n", {"a": 2, "b": 3}, "a: 2\nb: 3\n---\na: help\n---\na: [1]\n"),
        ("a: 1\na: 2\n", {"a": 3}, "a: 1\na: 3\n"),
        ("a: !!float 1\nb: !!python/tuple [1, 2]\n", {"a": 0.5}, "a: 0.5\nb: !!python/tuple [1, 2]\n"),
        ("a: |\n  text\n\nb: 1\n", {"a": "x"}, "a: x\n\nb: 1\n"),
        ("ops:\n  - A  # mine\nb: 1\n", {"ops": ("A", "B")}, "ops:\n  - A  # mine\n  - B\nb: 1\n"),
        ("ops: ['A']  # mine\n", {"ops": ("A", "B")}, "ops: ['A', 'B']  # mine\n"),
        ("ops:  # pins\n- A\n- B\nb: 1\n", {"ops": ()}, "ops: []  # pins\nb: 1\n"),
        ("s:\r\n  type: D\r\n  v: 2\r\nb: 1\r\n", {"s": 8}, "s: 8\r\nb: 1\r\n"),
        ("s: 8 # scale\n", {"s": {"type": "D", "v": 2}}, "s: {type: D, v: 2} # scale\n"),
        ("a:\r\n    b: 1 # c\r\nd: 1", {"a.e.f": 2}, "a:\r\n    b: 1 # c\r\n    e:\r\n      f: 2\r\nd: 1"),
        ("a: {b: 1,}\n", {"a.c": 2}, "a: {b: 1, c: 2,}\n"),
        ("# only a comment\n", {"a": 1}, "# only a comment\na: 1\n"),
        ("opt.lr: 1\ns:\n- lr: 1\n- lr: 2\n", {"opt.lr": 2, "s.1.lr": 3}, "opt.lr: 2\ns:\n- lr: 1\n- lr: 3\n"),
        ("a: &x 1\nb: *x\n", {"b": 2}, "a: &x 1\nb: 2\n"),
        ("a: &x 1\nb: *x\n", {"a": 2}, "a: &x 2\nb: 1\n"),
        ("a: &x 1\nb: *x\n", {"a": 2, "b": 2}, "a: &x 2\nb: *x\n"),
        ("a: &x {k: 1}\nb:\n  <<: *x\n", {"b.k": 2}, "a: &x {k: 1}\nb:\n  <<: *x\n  k: 2\n"),
        ("a: &x {k: 1}\nb:\n  <<: *x\n", {"a.k": 2}, "a: &x {k: 2}\nb:\n  <<: *x\n  k: 1\n"),
        ("a: &x {k: 1}\nb: *x\n", {"b.k": 2}, "a: &x {k: 1}\nb: {<<: *x, k: 2}\n"),
        ("a:\n  k: &x 1\nb: *x\n", {"a": 5}, "a: 5\nb: 1\n"),
    ],
)
def test_only_the_changed_values_differ(before, values, after):
    assert rewrite(before, values) == after


def test_json_keeps_its_layout_and_stays_json():
    before = '\ufeff{\r\n\t"face": "\\ud83d\\ude00",\r\n\t"lr": 1e-4,\r\n\t"fp16": {\r\n\t\t"on": true\r\n\t}\r\n}'
    after = rewrite(before, {"lr": 1e-5, "fp16.scale": 0, "bf16.on": False}, "ds.json")
    assert after == before.replace("1e-4", "1e-05").replace(
        "true\r\n\t}", 'true,\r\n\t\t"scale": 0\r\n\t},\r\n\t"bf16": {"on": false}'
    )


names = st.sampled_from(["a", "b", "lr", "学习率", "on", "x y"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
trees = st.recursive(scalars, lambda t: st.lists(t, max_size=3) | st.dictionaries(names, t, max_size=3), max_leaves=6)


@st.composite
def edits(draw):
    """Data in which some parts are shared, so that a dump has anchors, and the same data with some keys set."""
    data = draw(st.dictionaries(names, trees, min_size=1, max_size=4))
    data["shared"] = {"again": data[draw(st.sampled_from(list(data)))]}
    expected, values = json.loads(json.dumps(data)), {}
    for first in draw(st.lists(names | st.just("shared"), min_size=1, max_size=3, unique=True)):
        steps, section = [first, *draw(st.lists(names | st.just("again"), max_size=2))], expected
        for step in steps[:-1]:
            if not isinstance(section.get(step), dict):
                section[step] = {}
            section = section[step]
        values[".".join(steps)] = draw(trees)
        section[steps[-1]] = copy.deepcopy(values[".".join(steps)])
    return data, values, expected


@settings(max_examples=100)
@given(edits(), st.sampled_from([None, False, True]), st.sampled_from(["\n", "\r\n"]), st.integers(2, 4))
def test_pyyaml_reads_back_exactly_the_wanted_data(edit, flow, line_end, indent):
    data, values, expected = edit
    text = "# head" + line_end + yaml.safe_dump(data, default_flow_style=flow, line_break=line_end, indent=indent)
    after = rewrite(text, values)
    assert yaml.safe_load(after) == expected
    assert after.startswith("# head")
    assert after.count("\n") == after.count(line_end)


@given(edits(), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_json_reads_back_exactly_the_wanted_data(edit, indent, only_ascii):
    data, values, expected = edit
    assert json.loads(rewrite(json.dumps(data, indent=indent, ensure_ascii=only_ascii), values, "c.json")) == expected
