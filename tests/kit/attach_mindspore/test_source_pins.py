import ast
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import pytest
from autotune_kit._apply.mindspore.edit import HELPER_NAME, edit_source
from autotune_kit._apply.source import SourceFile

from autotune.core.attach import Observed
from autotune.core.recipe import Recipe
from autotune.export.hook import hook_source
from autotune.export.joining import joined

pytestmark = pytest.mark.xdist_group("mindspore")
both_modes = pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE], ids=["graph", "pynative"])
ZOO = Path(__file__).parents[3] / "benchmarks/zoo"

# In fp16 the square of 300 overflows, and 2049 is 2048.
FORMS = """\
import mindspore as ms
from mindspore import nn, ops

def mean_square(x):
    total = 0
    for part in (x, x):
        total += part * part
    return total / 600

class Forms(nn.Cell):
    def __init__(self):
        super().__init__()
        self.odd = ms.Parameter(ms.Tensor([[2049.0]]), name="odd")
        self.matmul = ops.MatMul()

    def construct(self, x):
        square = x * x  # region
        unrelated = x + 1
        root, same = ops.sqrt(square), (  # region
            square / x
        )
        gap = self.odd - 2048  # weight
        cast = (x + 1749).half().astype(ms.float16) - 2048  # cast
        return self.matmul(root / 300, x), same, gap, cast, mean_square(x), unrelated

ms.set_context(mode=MODE)
results = [float(each) for each in Forms().to_float(ms.float16)(ms.Tensor([[300.0]]))]
"""
RIGHT = [300, 300, 1, 1, 300, 301]
PINS = [f"train.py:{number}" for number, line in enumerate(FORMS.splitlines(), 1) if "  # " in line]
PINS.append("train.py:mean_square")


def edited(text, pins, **options):
    source = SourceFile(text)
    edit_source(source, source.find(pins), **options)
    return "".join(source.lines)


@both_modes
def test_pinned_lines_and_functions_compute_in_fp32_inside_a_half_cell(attached, script_file, trial, mode):
    script = script_file(FORMS.replace("MODE", str(mode)))
    assert attached(script, fp32_ops=PINS)["results"] == RIGHT
    assert sorted(trial.values("acted")) == sorted(PINS)
    assert [wrong == right for wrong, right in zip(script()["results"], RIGHT, strict=True)] == [False] * 5 + [True]


def test_the_edit_of_the_users_own_source_gives_the_same(script_file, tmp_path, monkeypatch):
    (tmp_path / "fp32_pins.py").write_text(joined(["mindspore.fp32"], "A helper."))
    monkeypatch.syspath_prepend(tmp_path)
    text = edited(FORMS.replace("MODE", str(ms.GRAPH_MODE)), PINS)
    assert script_file(f"from fp32_pins import {HELPER_NAME}\n{text}")()["results"] == RIGHT
    assert "        square = as_fp32(x) * as_fp32(x)  # region\n" in text  # Later lines need `x` as it was.


def test_the_edit_only_adds_lines_where_no_later_line_needs_the_operands_and_is_made_once():
    text = (ZOO / "bearings.py").read_text()
    once = edited(text, ["a.py:21", "a.py:22"])[:-1]
    assert [line.strip() for line in once.splitlines() if line not in text.splitlines()] == [
        "outer_dtype = begin_fp32(load, mean)",
        "load = as_fp32(load)",
        "rms = ops.sqrt(ops.relu(power - as_fp32(mean) * as_fp32(mean)))",
        "rms = end_fp32(rms, outer_dtype)",
    ]
    assert edited(once, ["a.py:23"])[:-1] == once


@pytest.mark.parametrize(
    "body",
    [
        "y = x * 2\nreturn x, y",
        "for _ in range(2):\n    z = x\n    y = x * 2",
        "later = lambda: x\ny = x * 2",
        "x[0] = x * 2",
        "ops.assign(x, x * 2)",
        "y = shared * x.shape[0] * 2",
    ],
)
def test_a_variable_that_other_code_still_sees_is_not_replaced(body):
    text = "import ops\ndef f(x):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    (number,) = (number for number, line in enumerate(text.splitlines(), 1) if "* 2" in line)
    after = edited(text, [f"a.py:{number}"])
    assert "as_fp32(" in after
    assert not re.search(r"(x|shared) = as_fp32\(\1\)\n", after)


def test_a_pinned_cast_gives_an_fp32_buffer_and_an_update_in_place_is_not_lost(attached, script_file):
    script = script_file("""\
        import mindspore as ms
        table = ms.Tensor([2049.0], ms.float16)
        total, seen = ms.Parameter(ms.Tensor([0.0], ms.float16)), [ms.Tensor([0.0], ms.float16)]
        ms.ops.assign_add(total, ms.Tensor([1.0], ms.float16))
        seen.append(total * 2)
    """)
    names = attached(script, fp32_ops=["train.py:2", "train.py:5"])
    assert (float(names["table"]), float(names["total"]), len(names["seen"])) == (2049, 1, 2)


@both_modes
def test_a_pinned_product_escapes_the_level_auto(attached, script_file, mode):
    script = script_file(f"""\
        import mindspore as ms
        class Square(ms.nn.Cell):
            def construct(self, x):
                return ms.ops.matmul(x, x)
        ms.set_context(mode={mode})
        result = float(ms.amp.auto_mixed_precision(Square(), "auto")(ms.Tensor([[300.0]])))
    """)
    assert attached(script, fp32_ops=["train.py:4"])["result"] == 90000 != script()["result"]


def test_whatever_is_pinned_in_real_code_it_still_parses_and_a_trial_keeps_its_line_numbers():
    rng = random.Random(0)
    for path in [*sorted(ZOO.glob("*.py"))[::3], Path(ast.__file__).with_name("fractions.py")]:
        source = SourceFile(text := path.read_text())
        pins = [f"a.py:{site.first}" for site in rng.sample(source.sites, len(source.sites) // 3)]
        compile(edited(text, pins), path, "exec")
        compile(noting := edited(text, pins, noting="noted_pin"), path, "exec")
        assert noting.count("\n") == text.count("\n") + 1


@pytest.mark.parametrize("name", ["rooms", "bearings", "ozone"])
def test_the_zoos_faults_are_named_and_cured(attached, script_file, trial, tmp_path, name):
    truth = json.loads((ZOO / "truth.json").read_text())[name]
    script, lines = script_file((ZOO / f"{name}.py").read_text()), [f"train.py:{line}" for line in truth["lines"]]
    with pytest.raises(SystemExit):
        attached(script, updates=2)
    found = trial.values("probe")[-1]
    if truth["kind"] == "scale":
        fix = {"loss_scale": found["needed_scale"]}
    else:
        assert found["faulty"] == [f"train.py:{truth['function']}"]
        assert {found["ranking"][0]["line"], found["ranking"][0]["rounded_at"]} <= set(lines)
        fix = {"fp32_ops": lines}
    # MindSpore's compiler keeps state between scripts, so the fixed one gets a process of its own, as a user's has.
    (tmp_path / "fix.py").write_text(hook_source(fix, Observed("mindspore", Recipe({}))))
    command = [sys.executable, "-c", "import fix, runpy; runpy.run_path('train.py', run_name='__main__')"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    score = float(re.findall(rf"{truth['metric']} (\S+)", printed)[-1])
    assert score == pytest.approx(truth["reference"][0], abs=truth["tolerance"])
