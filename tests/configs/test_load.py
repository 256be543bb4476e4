from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import configs
from autotune.core.errors import BadInputError

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / next(iter(files))


def test_a_moved_copy_still_inherits_and_the_export_keeps_its_relative_base(tmp_path):
    child = "__BASE__: ['../base 基础.yaml']  # shared\nopt:\n  momentum: 0.9\n"
    path = write(tmp_path, {"yolo/n.yaml": child, "base 基础.yaml": "opt: {lr: 0.01, warmup: 3}\nepochs: 300\n"})
    config = configs.load(path)
    assert config.get("opt") == {"lr": 0.01, "warmup": 3, "momentum": 0.9}
    assert config.rewrite({"opt.lr": 0.02, "epochs": 300}) == child + "  lr: 0.02\n"
    moved = write(tmp_path, {"moved.yaml": config.rewrite({"opt.lr": 0.02}, relocated=True)})
    assert configs.load(moved).get("opt") == {"lr": 0.02, "warmup": 3, "momentum": 0.9}


@pytest.mark.parametrize(("key", "merged"), [("__BASE__", {"x": 1, "y": 2}), ("base_config", {"y": 2})])
def test_several_bases_merge_as_their_repo_merges_them(tmp_path, key, merged):
    path = write(tmp_path, {"c.yaml": f"{key}: [a.yaml, b.yaml]", "a.yaml": "s: {x: 1}", "b.yaml": "s: {y: 2}"})
    assert configs.load(path, base_key=key).get("s") == merged


def test_a_key_that_holds_null_is_present():
    config = configs.parse("a: {b: null}\nlr: 1e-5\n", Path("c.yaml"))
    assert ("a.b" in config, "a.c" in config, "lr.x" in config) == (True, False, False)
    assert config.get("lr") == 1e-5


def test_a_python_tag_runs_nothing(tmp_path):
    path = write(tmp_path, {"c.yaml": f"a: !!python/object/apply:os.mkdir [{tmp_path}/made]\n"})
    assert configs.load(path).get("a") == [f"{tmp_path}/made"]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"c.yaml": BOMB}, "limit of 100,000 values"),
        ({"c.yaml": "a: " + "[" * 100_000}, "limit (of|is) 50 levels"),
        ({"c.yaml": "#" * (2 << 20)}, "limit of 1 MiB"),
        ({"c.yaml": "a: &a [*a]"}, "line 1: \\*a is an alias"),
        ({"c.yaml": "a: 1\nb: 模型\n".encode("gbk")}, "line 2: this is not UTF-8"),
        ({"c.yaml": "a:\n\tb: 1\n"}, "line 2: .* not tabs"),
        ({"c.yaml": "- a\n"}, "is not a config"),
        ({"c.json": '{\n"a": 1,\n}'}, "not valid JSON"),
        ({"c.yaml": "base: gone.yaml"}, "there is no file .*gone.yaml"),
        ({"c.yaml": "base: d.yaml", "d.yaml": "base: c.yaml"}, "circle"),
    ],
    ids=range(10),
)
def test_a_bad_config_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(BadInputError, match=message) as refusal:
        configs.load(write(tmp_path, files), base_key="base")
    assert next(iter(files)) in str(refusal.value)


PIECES = ["a", "b", ": ", ":", "\n", "  ", "- ", "[", "]", "{", "}", ",", "&x ", "*x", "<<", "1", "'", "#", "|", "? "]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*PIECES, "a: ", "\nb: ", "\n  a: ", "!!int ", "---"]), max_size=12).map("".join))
def test_any_text_is_refused_clearly_or_can_be_rewritten(text):
    try:
        after = configs.parse(text, Path("c.yaml")).rewrite({"a": 7, "b.c": 8})
    except BadInputError:
        return
    config = configs.parse(after, Path("c.yaml"))
    assert (config.get("a"), config.get("b.c")) == (7, 8)
