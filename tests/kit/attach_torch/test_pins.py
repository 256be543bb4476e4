"""Pins of lines, functions, operators and casts."""

import dataclasses
import io
import json
import math
import runpy
import sys
import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from autotune_kit import RecipeError
from autotune_kit._apply import Knobs, Patcher, apply_knobs
from autotune_kit._apply.torch import fp32
from autotune_kit._apply.torch.fp32 import keep_fp32
from autotune_kit._apply.torch.pins import run_on_cpu
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.kit.attach_torch.scripts import HALF, autocast
from tests.kit.conftest import ROOT

pytestmark = pytest.mark.xdist_group("torch")
FULL, BF16 = torch.float32, torch.bfloat16
ZOO = ROOT / "benchmarks/zoo"
FAULTS = {
    name: truth
    for name, truth in json.loads((ZOO / "truth.json").read_text()).items()
    if truth["framework"] == "torch" and truth["lines"]
}


@pytest.fixture
def pinned(attached):
    """Runs a text as train.py, with its lines that end in `# pin` pinned, and returns its globals."""

    def run(text, *pins, **knobs):
        text = "import copy, torch; from torch import nn\n" + textwrap.dedent(text)
        Path("train.py").write_text(text)
        lines = [f"train.py:{number}" for number, line in enumerate(text.split("\n"), 1) if line.endswith("# pin")]
        return attached(partial(runpy.run_path, "train.py"), fp32_ops=[*lines, *pins], **knobs)

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_each_faulty_script_recovers_with_its_lines_pinned(attached, trial, monkeypatch, capsys, name):
    truth, pins = FAULTS[name], [f"{name}.py:{line}" for line in FAULTS[name]["lines"]]
    monkeypatch.chdir(next(ZOO.rglob(f"{name}.py")).parent)
    monkeypatch.setattr(sys, "argv", [name])
    attached(partial(runpy.run_path, f"{name}.py", run_name="__main__"), fp32_ops=pins)
    score = float(capsys.readouterr().out.split()[-1])
    assert score == pytest.approx(sum(truth["reference"]) / 3, abs=truth["tolerance"])
    assert sorted(trial.values("acted")) == sorted(pins)


def test_a_pinned_cast_keeps_master_weights_and_buffers_and_still_computes_in_half(pinned):
    found = pinned("""
        model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
        model.register_buffer("table", torch.tensor([2049.0]))
        model.to(torch.bfloat16)  # pin
        output = model(torch.arange(4))
        output.sum().backward()
        again = model.float()(torch.arange(4))
    """)
    model = found["model"]
    assert (model[1].weight.grad.dtype, model.table.item()) == (FULL, 2049)
    assert (found["output"].dtype, found["again"].dtype) == (BF16, FULL)


def test_a_pinned_loader_gives_master_weights(pinned):
    found = pinned("""
        def load():
            torch.set_default_dtype(torch.bfloat16)
            model = nn.Linear(2, 2)
            torch.set_default_dtype(torch.float32)
            return model
        model = load()  # pin
        output = model(torch.ones(2))
    """)
    assert (found["model"].weight.dtype, found["output"].dtype) == (FULL, BF16)


def test_a_pinned_copy_is_an_fp32_average_and_writes_reach_the_scripts_own_tensors(pinned):
    found = pinned("""
        model = nn.Linear(2, 2).bfloat16()
        average = copy.deepcopy(model)  # pin
        average.weight.data.lerp_(model.weight.data, 0.001)
        sums = torch.zeros(2, 2, dtype=torch.bfloat16)
        sums[0].add_(model.bias.detach() * 0 + 1)  # pin
        sums.view(-1)[torch.tensor([3])] = sums[0, :1] * 2  # pin
    """)
    assert (found["average"].weight.dtype, found["sums"].tolist()) == (FULL, [[1, 1], [0, 2]])


def test_fp32_carries_on_from_a_pin_up_to_the_next_product(pinned):
    found = pinned("""
        x = torch.full((2, 2), 300.0).half()
        squares = x * x  # pin
        carried = (squares + x).sqrt()
        product = nn.Linear(2, 2).half()(carried) @ carried
        attended = nn.functional.scaled_dot_product_attention(carried[None] / 300, x[None] / 300, x[None])
        normed = nn.LayerNorm(2).half()(squares)
    """)
    assert [found[name].dtype for name in ("carried", "product", "attended", "normed")] == [FULL, HALF, HALF, FULL]
    assert found["carried"].isfinite().all()


def test_an_activation_is_widened_once_until_it_is_written_to():
    x = torch.ones(1, dtype=HALF, requires_grad=True) * 3
    with keep_fp32():
        with torch.no_grad():
            detached = x * x
        squares, cast = x * x, x.to(FULL)
        cast.add_(1)
        sums = x + x
        x.add_(1)
        later = x + x
    (first, _), (second, _) = squares.grad_fn.next_functions
    assert first is second is not None
    assert [each.item() for each in (detached, squares, sums, later)] == [9, 9, 6, 8]


def test_a_pin_turns_off_an_npus_autocast_which_pytorch_before_2_4_does_not_count(monkeypatch):
    monkeypatch.setattr(fp32, "is_autocast_on", fp32._is_any_or_npu_autocast_on)
    monkeypatch.setattr(torch._C, "_is_any_autocast_enabled", lambda: False)
    monkeypatch.setattr(torch, "npu", SimpleNamespace(is_autocast_enabled=lambda: True), raising=False)
    with autocast(), keep_fp32():
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == FULL


def test_statements_of_every_shape_are_pinned_and_keep_their_line_numbers(pinned):
    found = pinned('''
        import sys
        x = torch.ones(1)
        if x is None: pass
        elif len(x): one_liner = x.half()  # pin
        spread = (
            x.half(),  # pin
            """two
        lines""",
        )
        def batches():
            for _ in range(2):
                yield x.half()  # pin
        consumed = [(item.dtype, item.half().dtype) for item in batches()]
        class Loss:
            @staticmethod
            def of(y):
                """Text."""
                return y.half(), sys._getframe().f_lineno
        result = Loss.of(x)
    ''', "train.py:Loss.of")  # fmt: skip
    assert (found["one_liner"].dtype, found["spread"][0].dtype, found["spread"][1]) == (FULL, FULL, "two\nlines")
    assert found["consumed"] == [(FULL, HALF)] * 2
    assert (found["result"][0].dtype, found["result"][1]) == (FULL, 20)


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("train.py:2", "holds no statement"),
        ("train.py:los", "nearest are: loss"),
        ("other.py:1", "neither in"),
        ("op:softmux", "nearest are: softmax"),
        ("op:view", "names no operator that computes"),
    ],
)
def test_a_pin_that_names_nothing_is_an_error(pinned, trial, pin, message):
    text = """
        def loss(weight): return weight.sum()
        optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))], 0.1)
        for _ in range(2):
            loss(weight).backward()
            optimizer.step()
    """
    with pytest.raises(RecipeError, match=message):
        pinned(text, pin)
    assert pin.startswith("op:") or message in trial.values("error")[0]["message"]


def test_a_script_is_not_traced_for_pins_that_it_has_passed_already(trial):
    Path("train.py").write_text("def f(x):\n    return x.half()\nresult = train(f)\n")

    def train(function):
        with (patcher := Patcher()).undo:
            apply_knobs("torch", patcher, Knobs(fp32_ops=["train.py:2"]))
            return sys.gettrace(), function(torch.ones(1)).dtype

    assert runpy.run_path("train.py", {"train": train})["result"] == (sys.gettrace(), FULL)


def test_a_line_of_a_library_that_is_already_imported(attached):
    script = lambda: nn.Softmax(0)(torch.ones(2).half()).dtype  # noqa: E731
    assert (attached(script, fp32_ops=["torch/nn/modules/activation.py:Softmax.forward"]), script()) == (FULL, HALF)


def test_an_operator_is_pinned_under_each_of_its_names(attached):
    def script():
        x = torch.ones(2, 2).half()
        results = x.softmax(0), torch.softmax(x, 0), nn.Softmax(0)(x), x @ x, torch.matmul(x, x), x.exp()
        return [result.dtype for result in results]

    assert attached(script, fp32_ops=["op:softmax", "op:matmul"]) == [FULL] * 5 + [HALF]


@pytest.mark.parametrize("knobs", [{"amp_level": "O0"}, {"fp32_ops": ["op:linear", "op:softmax"]}])
def test_checkpoints_load_and_torchscript_compiles_under_the_patches(attached, knobs):
    def script():
        torch.save(torch.ones(2).half(), file := io.BytesIO())
        with keep_fp32():
            loaded = torch.load(io.BytesIO(file.getvalue()))
        return loaded.tolist(), torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.Softmax(0)))(
            loaded.float()
        ).sum().item()

    assert attached(script, **knobs) == ([1, 1], pytest.approx(1))


def test_o0_leaves_no_cast_and_widens_loaded_weights(pinned):
    found = pinned("""
        model = nn.Linear(1, 1)
        model.register_buffer("table", torch.tensor([2049.0]))
        values = [model.bfloat16().table, model.table.half(), torch.tensor([2049.0], dtype=torch.float16)]
        loaded = torch.ones(1, 1, dtype=torch.int16).view(torch.bfloat16)
        model.load_state_dict({"weight": loaded}, strict=False, assign=True)
    """, amp_level="O0")  # fmt: skip
    assert ([value.item() for value in found["values"]], found["model"].weight.dtype) == ([2049] * 3, FULL)


def test_o0_widens_data_that_is_stored_in_half_precision(pinned):
    text = "output = nn.Linear(1, 1).half()(torch.ones(1, dtype=torch.int16).view(torch.float16))"
    assert pinned(text, amp_level="O0")["output"].dtype == FULL


def test_a_failure_in_editing_a_file_detaches_and_the_file_runs_as_it_is(pinned, trial, monkeypatch):
    monkeypatch.setattr("autotune_kit._apply.torch.pins.edit_source", lambda *_, **__: 1 / 0)
    assert pinned("x = torch.ones(1).half()  # pin")["x"].dtype == HALF
    assert "ZeroDivisionError" in trial.values("detached")[0]["reason"]


def test_on_the_cpu_an_operator_gets_its_operands_there_and_its_result_goes_back(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones(tensor.shape, dtype=tensor.dtype))
    seen, x = [], torch.ones(2, device="meta", dtype=HALF)
    result = run_on_cpu().run(lambda y: seen.append((y.device.type, y.dtype)) or y, (x,), {})
    assert (seen, result.device.type, result.dtype) == ([("cpu", FULL)], "meta", FULL)


@dataclasses.dataclass
class Features:
    x: torch.Tensor


class Head(nn.Module):
    def forward(self, features):
        return (features.x * features.x).sum(1).sqrt()


@dataclasses.dataclass
class Unhashable(nn.Module):
    def __post_init__(self):
        super().__init__()

    def forward(self, x):
        return x


class Squares(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.linear, self.head, self.out, self.reentrant = nn.Linear(8, 8), Head(), nn.Linear(16, 1), reentrant

    def norms(self, x):
        return self.head(Features(self.linear(x)))

    def forward(self, x):
        is_plain = self.reentrant is None
        norms = self.norms(x) if is_plain else checkpoint(self.norms, x, use_reentrant=self.reentrant)
        return self.out(norms / 1000).float().sum()


def squares(half_weights, reentrant=None, backend=None):
    """Its squares overflow fp16. An evaluation comes first, and the step may be compiled."""
    torch.manual_seed(0)
    dtype = HALF if half_weights else FULL
    model, x = Squares(reentrant).to(dtype), (torch.randn(16, 8) * 600).to(dtype).requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def loss_of(x):
        with torch.autocast("cpu", HALF, enabled=not half_weights):
            return model(x)

    step = torch.compile(loss_of, backend=backend, fullgraph=True) if backend else loss_of
    if not half_weights:
        with torch.no_grad():
            loss_of(Unhashable()(x))
    for _ in range(2):
        optimizer.zero_grad()
        (loss := step(x)).backward()
        optimizer.step()
    return loss.item()


HERE = "tests/kit/attach_torch/test_pins.py"
CURES = {
    "module": ["head"],
    "line": [f"{HERE}:{Head.forward.__code__.co_firstlineno + 1}"],
    "function": [f"{HERE}:Squares.forward"],
    "operator": ["op:mul"],
}


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize("kind", CURES)
def test_a_pin_holds_under_checkpointing_and_the_compiler(attached, hooked, trial, kind, half_weights):
    assert not math.isfinite(squares(half_weights))
    expected = hooked(partial(squares, half_weights), fp32_ops=CURES[kind])
    compiled = "inductor" if (kind, half_weights) == ("line", True) else "aot_eager"
    for options in (
        {},
        {"reentrant": True},
        {"reentrant": False},
        {"backend": compiled},
        {"reentrant": False, "backend": "aot_eager"},
    ):
        torch.compiler.reset()
        loss = attached(partial(squares, half_weights, **options), fp32_ops=CURES[kind])
        proof = trial.values("in_force")[-1]
        assert (loss, proof["not_applied"], len(proof["pins"])) == (pytest.approx(expected, rel=0.01), {}, 1), options


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_level_holds_under_the_compiler(attached, level):
    torch.compiler.reset()
    script = partial(squares, True)
    compiled = attached(partial(script, backend="aot_eager"), amp_level=level, fp32_ops=["head"] * (level == "O1"))
    assert compiled == pytest.approx(attached(script, amp_level="O0"), rel=0.01)


def test_an_evaluation_proves_no_pin(attached, trial):
    def script():
        model, spare = nn.Linear(2, 2), nn.Tanh()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.no_grad(), autocast():
            spare(model(torch.ones(2)))
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    attached(script, fp32_ops=["Tanh"])
    assert list(trial.values("in_force")[-1]["not_applied"]) == ["fp32_ops"]
