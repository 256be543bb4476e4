import json
import math
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

import autotune.target
from autotune.core.layout import bundled
from autotune.core.problem import Budget
from autotune.core.space import Choices, Range, Subset
from autotune.core.trial import Ending
from autotune.target import load_log_spec, load_target
from autotune.target.fingerprint import fingerprint
from autotune.target.schema import json_schema
from tests.target.project import TARGET, load, log_of, on_mindcv, write

FALLING = [round(2 * 0.9**n + 0.1, 4) for n in range(40)]
SEARCH = TARGET[TARGET.index("search:") :]


def test_defaults_and_starting_values(tmp_path):
    target = load(tmp_path / "coat")
    problem = target.problem(seed=3, parallel=2)
    assert (target.name, target.workdir, target.notes) == ("coat", tmp_path / "coat", ())
    assert dict(problem.start) == {"amp_level": "O2", "lr": 0.001}
    assert problem.space == {"amp_level": Choices(("O0", "O2")), "lr": Range(1e-5, 1e-2, log=True)}
    assert (problem.budget, problem.confirm_runs, problem.sampler) == (Budget(30), None, "guided")
    assert (problem.seed, problem.parallel, problem.devices, problem.has_seed_knob) == (3, 2, 1, True)


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    clean = load(tmp_path / "clean", {"0.5": "0.8"})
    path = write(tmp_path / "我的 实验", {"max": "MAX", "0.5": "1%"}, top="budget:\n---\n")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    target = load_target(path)
    assert (target.problem(), fingerprint(target)) == (clean.problem(), fingerprint(clean))


def test_the_rest_of_the_problem(tmp_path):
    trial = "resources: {npu: 8}\nnodes: 2\nsteps: 1e4\nfrom_checkpoint: {args: --resume a.ckpt, until: 500}"
    top = "budget: {trials: 9, device_hours: 80}\nconfirm: {runs: 5}\nsampler: TPE\npruner: median\n"
    target = load(tmp_path, trial=trial, top=top)
    problem = target.problem()
    assert (problem.devices, problem.steps, problem.checkpoint_until) == (16, 10_000, 500)
    assert (problem.budget, problem.confirm_runs, problem.sampler, target.pruner) == (Budget(9, 80), 5, "tpe", "median")


@pytest.mark.parametrize(
    ("written", "start", "dimension"),
    [
        ("[1, 1.0, dynamic]", 1, Choices((1, "dynamic"))),
        ("{low: 0, high: 10}", 2, Range(0, 10, integer=True)),
        ("{low: 0, high: 10}", 2.5, Range(0, 10)),
        ("{low: 0, high: 1}", 0, Range(0, 1)),
        ("{low: 0.1, high: 3, log: true, relative: true}", 0.05, Range(0.005, 0.15, log=True)),
        ("{choices: [0.5, 2], relative: true}", 10, Choices((5, 20))),
        ("{subset_of: [A, B, A]}", "[]", Subset(("A", "B"))),
        ("auto", "[]", Subset((), auto=True)),
    ],
)
def test_dimensions(tmp_path, written, start, dimension):
    target = load(tmp_path, knobs="x: {env: X}", trial=f"start: {{x: {start}}}", search=f"x: {written}")
    assert target.space["x"] == dimension


def test_a_space_from_a_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("lr: [0.1]\n")
    assert load(tmp_path, {SEARCH: "search: mine.yaml\n"}).space == {"lr": Choices((0.1,))}


def test_a_named_space_leaves_out_what_the_job_cannot_set(tmp_path):
    target = load(tmp_path, {SEARCH: "search: mindcv\n"})
    assert set(target.space) == {"amp_level", "lr"}
    assert "search: loss_scale is not searched: trial.knobs has no entry for it." in target.notes


@pytest.mark.parametrize("name", [path.stem for path in sorted(bundled("search_spaces").glob("*.yaml"))])
def test_every_named_space_loads(tmp_path, name):
    assert load(tmp_path, {SEARCH: f"search: {name}\n"}, trial="stack: kit").space


def test_a_stack_brings_its_space_and_its_rules(tmp_path):
    problem = on_mindcv(tmp_path).problem()
    assert problem.start["loss_scale"] == 65536
    assert "dynamic" in problem.space["loss_scale"].choices
    assert problem.forbids(problem.start | {"loss_scale": 1024}) is None
    assert "only at O2" in problem.forbids(problem.start | {"amp_level": "O0", "fp32_ops": ["Softmax"]})


@pytest.mark.parametrize(
    ("edits", "trial", "expected"),
    [({}, "", False), ({"{config}": "{config} --seed={seed}"}, "", True), ({}, "stack: kit", True)],
)
def test_what_counts_as_a_seed_knob(tmp_path, edits, trial, expected):
    assert load(tmp_path, {"    seed: {key: seed}\n": "", **edits}, trial=trial).has_seed_knob is expected


@pytest.mark.parametrize(("take", "values"), [("last", (80, 82)), ("best", (90, 90))])
def test_the_reference_comes_from_its_logs(tmp_path, take, values):
    for name, accuracy in (("a", 80), ("b", 82)):
        (tmp_path / f"{name}.log").write_text(log_of(FALLING[:5], 90) + f"step 60 loss 1.0\nacc {accuracy}\n")
    reference = load(tmp_path, {"value: 80": f"log: [a.log, b.log]\n  take: {take}", "0.5": "1%"}).reference
    assert reference.values == values
    assert reference.tolerance == pytest.approx(sum(values) / 200)
    assert [len(curve.loss) for curve in reference.curves] == [6, 6]


def test_a_value_that_its_own_log_contradicts_is_pointed_out(tmp_path):
    (tmp_path / "a.log").write_text(log_of(FALLING, 0.8))
    (note,) = load(tmp_path, {"value: 80": "value: 80\n  log: a.log"}).notes
    assert "is 80, but the last acc in reference.log is 0.8" in note


def test_take_curve_needs_only_a_log_and_a_share(tmp_path):
    (tmp_path / "a.csv").write_text("it,train\n1,2.0\n2,1.5\n")
    section = "take: curve\n  log: a.csv\n  columns: {step: it, loss: train}"
    reference = load(tmp_path, {"metric: acc\n  mode: max\n  value: 80": section, "0.5": "2%"}).reference
    assert (reference.mode, reference.value, reference.tolerance) == ("min", 0, 0.02)
    assert reference.curves[0].loss == ((1, 2.0), (2, 1.5))


def test_a_reading_needs_no_trainer(tmp_path):
    path = write(tmp_path, trial="workdir: elsewhere\nsteps: 400")
    (tmp_path / "config.yaml").unlink()
    reading = load_log_spec(path)
    assert (reading.reference.value, reading.patterns.loss, reading.steps) == (80, r"loss (\S+)", 400)


def test_tried_runs_become_history(tmp_path):
    (tmp_path / "nan.log").write_text(log_of(FALLING[:10] + [math.nan] * 10))
    (tmp_path / "low.log").write_text(log_of(FALLING, 70))
    (tmp_path / "part.log").write_text(log_of(FALLING[:10], 40))
    tried = """tried:
    - {log: nan.log}
    - {recipe: {lr: 1e-4, seed: 5}, log: low.log}
    - {recipe: {fp32_ops: [B, Norm, A]}, log: part.log}
    - {recipe: {amp_level: O0}, value: 80.1}
    - {value: nan}
    """
    ops = {"knobs": "fp32_ops: {key: fp32_ops}", "search": "fp32_ops: {subset_of: [A, B]}"}
    target = load(tmp_path, trial="steps: 400", top=tried, **ops)
    assert [(t.number, t.plan.recipe.changes_from(target.start), t.outcome.ending, t.outcome.metric)
            for t in target.tried] == [
        (-1, {}, Ending.DIVERGED, None),
        (-2, {"lr": 1e-4}, Ending.FINISHED, 70),
        (-3, {"fp32_ops": ("Norm", "A", "B")}, Ending.CUT_SHORT, None),
        (-4, {"amp_level": "O0"}, Ending.FINISHED, 80.1),
        (-5, {}, Ending.DIVERGED, None),
    ]  # fmt: skip
    assert target.tried[0].outcome.findings[0].kind == "non-finite"
    assert target.tried[1].plan.seed == 5


def test_the_published_schema_is_current():
    published = Path(autotune.target.__file__).with_name("target.schema.json")
    assert json.loads(published.read_text()) == json.loads(json_schema()), f"autotune init --schema > {published}"


def test_the_schema_takes_real_targets_and_refuses_a_misspelt_key():
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    for path in bundled("targets").glob("**/*.yaml"):
        if path.name == "config.yaml":
            continue
        validator.validate(yaml.safe_load(path.read_text()))
    assert validator.is_valid(yaml.safe_load(TARGET.replace("1e-", "1.0e-")))
    assert not validator.is_valid(yaml.safe_load(TARGET.replace("1e-", "1.0e-").replace("choices", "choises")))


def test_the_manuals_example_loads_and_the_manual_names_every_key(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/target.md").read_text()
    path = write(tmp_path)
    path.write_text(manual.split("```yaml\n")[1].split("```")[0])
    assert load_target(path).start["overflow_mode"] == "INFNAN_MODE"
    schema = json.loads(json_schema())
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section.get("properties", ())}
    assert keys - set(re.findall(r"\w+", manual)) == set()


@pytest.mark.parametrize(
    ("launcher", "trial", "device", "resources"),
    [
        ("python", "", "GPU", {"GPU": 1}),
        ("torchrun --nproc_per_node 4", "", "NPU", {"NPU": 4}),
        ("torchrun --nproc_per_node 4", "", "CPU", {"CPU": 1}),
        ("python", "resources: {CPU: 1}", "NPU", {"CPU": 1}),
    ],
)
def test_a_target_with_no_resources_takes_the_machines_cards(tmp_path, launcher, trial, device, resources):
    target = load_target(write(tmp_path, {"python": launcher}, trial=trial), device=device)
    assert (target.request.resources, target.job.device) == (resources, *resources)
