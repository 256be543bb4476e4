"""Every script with every knob: the exported file trains to the same digits as the trial, or neither can."""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch

from autotune.core.attach import Observed
from autotune.export.hook import hook_source
from tests.kit.attach_torch import idioms, scripts
from tests.kit.attach_torch.test_knobs import LOOPS, assert_same

pytestmark = pytest.mark.xdist_group("torch")
SCRIPTS = {name: loop[0] for name, loop in LOOPS.items()} | {
    loop.__name__: loop.train for loop in idioms.Loop.__subclasses__() if loop is not idioms.Exported
}
LINE = inspect.getsourcelines(scripts.Layer.forward)[1] + 1
RECIPES = [
    {"amp_level": "O0"},
    {"amp_level": "O1"},
    {"amp_dtype": "bf16"},
    {"fp32_ops": ["Block"], "cpu_ops": ["*stem"]},
    {"fp32_ops": [f"tests/kit/attach_torch/scripts.py:{LINE}", "tests/kit/attach_torch/scripts.py:Block.forward"]},
    {"fp32_ops": ["op:linear"], "loss_scale": 8, "drop_overflow": False},
    {"loss_scale": "dynamic", "lr_factor": 0.3, "warmup": 3},
]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_hook_file_trains_as_the_trial_did(attached, hooked, trial, name):
    script = SCRIPTS[name]
    plain, changed = script()[0], 0
    for knobs in RECIPES:
        if name == "UpdatedInBackward" and "loss_scale" in knobs:  # which is refused
            continue
        result = attached(script, **knobs)
        assert trial.values("detached") == [], knobs
        assert_same(hooked(script, **knobs), result)
        changed += result[0] != plain
    assert changed >= (1 if name == "fp32" else 4)


@pytest.mark.parametrize("name", [name for name in LOOPS if name != "fp32"])
@pytest.mark.parametrize("knobs", [RECIPES[0], *RECIPES[3:6]], ids=["O0", "module", "source", "operator"])
def test_each_kind_of_pin_holds_in_each_loop(attached, trial, name, knobs):
    model = attached(LOOPS[name][0], **{key: knobs[key] for key in knobs if key in ("fp32_ops", "amp_level")})[1]
    assert getattr(model, "net", model).blocks[1].fc.ran_in == torch.float32
    assert trial.values("in_force")[-1]["not_applied"] == {}


def test_a_scale_reaches_a_script_that_calls_autograd_itself(attached, hooked):
    def script():
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 1), torch.randn(64, 8)
        optimizer = torch.optim.Adam(model.parameters(), 0.05, eps=1e-20)
        for _ in range(40):
            with scripts.autocast():
                loss = (model(x).float() - x.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            torch.autograd.backward(loss * 1e-9)
            optimizer.step()
        return loss.item()

    assert hooked(script, loss_scale=65536) == attached(script, loss_scale=65536) < script() / 10


def test_the_whole_file_is_plain_python_for_its_framework_alone():
    knobs = {knob: value for recipe in RECIPES for knob, value in recipe.items()}
    tree = ast.parse(
        hook_source(knobs | {"fp32_ops": ["a", "a.py:1", "op:exp"]}, Observed("torch", {})), feature_version=(3, 7)
    )
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for node in ast.walk(tree)
        if "names" in node._fields and hasattr(node.names[0], "name")
    }
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}
    names = Counter(
        getattr(node, "name", None) or ast.unparse(node).split()[0]
        for node in tree.body
        if not isinstance(node, ast.Import | ast.ImportFrom)
    )
    assert max(names.values()) == 1, names.most_common(1)


def test_the_file_holds_only_the_code_of_its_knobs():
    text = partial(hook_source, observed=Observed("torch", {}))
    assert not re.search("autocast|PinError|def scaling|def guard|fnmatch", text({"lr_factor": 0.5}))
    assert "Rewriter" not in text({"fp32_ops": ["head"]})
    assert not re.search("around_updates|run_on_cpu|matches_module|lr_multiplier", text({"fp32_ops": ["a.py:1"]}))


def test_whatever_is_left_out_the_file_defines_every_name_and_method_that_it_uses(tmp_path):
    recipes = [*RECIPES, {"fp32_ops": ["a.py:1"]}, {"cpu_ops": ["op:exp"]}, {"drop_overflow": True}, {"warmup": 2}]
    for number, (framework, knobs) in enumerate(product(("torch", "mindspore"), recipes)):
        (tmp_path / f"fix{number}.py").write_text(text := hook_source(knobs, Observed(framework, {})))
        for name in set(re.findall(r"\b_?(?:knobs|patcher)\.(\w+)", text)) - {"undo", "_replace"}:
            assert re.search(rf"\n    (def )?{name}[(:]", text), (framework, knobs, name)
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821", tmp_path]
    assert (done := subprocess.run(lint, capture_output=True, text=True)).returncode == 0, done.stdout + done.stderr
