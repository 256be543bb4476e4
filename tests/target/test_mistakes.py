import contextlib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.core.errors import BadInputError
from autotune.export import build_export, command_line
from autotune.target import load_target
from tests.target.project import TARGET, load, log_of, on_mindcv, render, write


def swap(old, new):
    return {"edits": {old: new}}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (swap("tolerance", "tolerence"), "line 5: reference.tolerence: unknown key. Did you mean 'tolerance'?"),
        (swap("choices", "choises"), "line 15: search.amp_level.choises: unknown key. Did you mean 'choices'?"),
        (swap("{key: seed}", "{flags: --seed}"), "trial.knobs.seed.flags: unknown key. Did you mean 'flag'?"),
        ({"top": "steps: 5"}, "steps: unknown key. It belongs at trial.steps"),
        ({"top": "tried: [{vaule: 1}]"}, "tried[0].vaule: unknown key. Did you mean 'value'?"),
        ({"search": "lr: [1]"}, "line 17: duplicate key 'lr', first on line 15"),
        (swap("  tolerance: 0.5\n", ""), "reference.tolerance: is missing"),
        (swap("  value: 80\n", ""), "reference.value: is missing"),
        (swap("  mode: max\n", ""), "reference.mode: is missing"),
        (swap("{key: seed}", "--seed"), "as in {key: optimizer.lr}, {flag: --lr} or {env: LR}; found '--seed'"),
        ({"top": "budget: 20"}, "as in {trials: 30}"),
        ({"top": "tried: [a.log]"}, "log: failed.log}; found 'a.log'"),
        (swap("max", "high"), "reference.mode: should be 'max' or 'min'"),
        (swap("80", "80%"), "reference.value: write the number as the log prints it"),
        (swap("80", ".nan"), "reference.value: should be a finite number"),
        (swap("0.5", "-1"), "reference.tolerance: should be a number above 0"),
        (swap("0.5", "0,5"), "reference.tolerance: should be a number above 0"),
        (swap("value: 80", "log: gpu.log"), "reference.log: there is no file"),
        (swap("value: 80", "take: curve"), "take: curve needs the reference's log"),
        (swap("80", "!!python/object/apply:os.getpid []"), "line 4: the tag !!python/object/apply:os.getpid"),
        (swap(r"'step (\d+)'", r'"step (\d+)"'), "Put text that has backslashes in single quotes"),
        (swap(r"step (\d+)", r"step (\d+"), "trial.log.step: 'step (\\d+' is not a regular expression"),
        (swap(r"loss (\S+)", "loss"), "trial.log.loss: 'loss' has no group"),
        (swap("optimizer.lr", "optimiser.lr"), "has no key 'optimiser.lr'. Did you mean 'optimizer.lr'?"),
        (swap("optimizer.lr", "lr"), "trial.knobs.lr.key: config.yaml has no key 'lr'. Did you mean 'optimizer.lr'?"),
        (swap("optimizer.lr", "optimizer"), "is a whole section"),
        (swap("{key: seed}", "{}"), "trial.knobs.seed: goes nowhere"),
        (swap("{key: seed}", "{flag: seed}"), "with its dashes"),
        (swap("{key: seed}", "{key: amp_level}"), "'amp_level' goes to amp_level too"),
        (swap("  config: config.yaml\n", ""), "a key needs a config"),
        (swap("config: config.yaml", "config: confg.yaml"), "Did you mean 'config.yaml'?"),
        (swap("{config}", "config.yaml"), "Write {config} in place of config.yaml"),
        (swap("{config}", "{confg}"), "unknown placeholder {confg}. Did you mean {config}?"),
        (swap("{config}", "{config} {checkpoint}"), "{checkpoint} has no value here"),
        (swap("{config}", "{config} | tee log"), "trial.command: '|' needs a shell"),
        (swap("{config}", "{config} --lr\xa00.1"), "trial.command: has a no-break"),
        (swap("python", "cd repo && python"), "'&&' needs a shell"),
        (swap("{config}", "{config} --tag 'a"), "no closing quotation"),
        ({"search": "warmup: [1]"}, "search.warmup: the knob 'warmup' goes nowhere"),
        ({"search": "amp_levl: [1]"}, "Did you mean 'amp_level'?"),
        ({"search": "seed: [1, 2]"}, "the seed is not searched"),
        (swap("high: 1e-2", "high: 1e-6"), "search.lr: the range is empty"),
        (swap("low: 1e-5", "low: 0"), "search.lr.low: must be above 0 on a log scale"),
        (swap("low: 1e-5,", "choices: [1],"), "give exactly one of"),
        (swap("[O0, O2]", "[]"), "search.amp_level.choices: is empty"),
        (swap("choices: [O0, O2]", "subset_of: [A]"), "subset_of adds to a list"),
        (swap("{key: amp_level}", "{values: {O2: {keys: {amp_level: O2}}}}"), "does not say what 'O0' sets"),
        (swap("{key: amp_level}", "{values: {O0: {args: -a}, O2: {args: -b}}}"), "Name one under trial.start"),
        (swap(TARGET[TARGET.index("search:") :], "search: mindvc"), "Did you mean 'mindcv'?"),
        (swap(TARGET[TARGET.index("search:") :], ""), "search: is missing"),
        ({"trial": "stack: mindvc"}, "Did you mean 'mindcv'?"),
        ({"trial": "workdir: gone"}, "trial.workdir: there is no folder"),
        ({"trial": "resources: {NPUs: 8}"}, "Did you mean 'NPU'?"),
        ({"trial": "resources: {NPU: 0.5}"}, "whole number"),
        ({"trial": "start: {warmup: 1}"}, "trial.start.warmup: the knob 'warmup' goes nowhere"),
        ({"trial": "cleanup: ['{out}/../*']"}, "could reach outside {out}"),
        ({"trial": "cleanup: [/data/*.ckpt]"}, "could reach outside {out}"),
        ({"trial": "cleanup: ['{dir}/*']"}, "could reach outside {out}"),
        ({"trial": "evaluate: {command: 'e {checkpoint}', metric: (.)}"}, "Add its glob"),
        ({"config": ""}, "config.yaml is empty"),
        (swap("mode: max", "mode:\xa0max"), "no-break or full-width spaces"),
        ({"top": "name: ../up"}, "name: '../up' will not do"),
        ({"top": "budget: {trials: 0}"}, "budget.trials: should be greater than or equal to 1"),
        ({"top": "tried: [{recipe: {lr: 1}}]"}, "tried[0]: says nothing of how the run went"),
        ({"top": "---\nname: b"}, "a second YAML document"),
        (swap(TARGET, "lr: 0.1"), "this is not a target file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_place_and_its_fix(tmp_path, mistake, message):
    with pytest.raises(BadInputError) as refusal:
        load(tmp_path, **mistake)
    assert str(refusal.value).startswith(str(tmp_path / "target.yaml"))
    assert message in str(refusal.value)


def test_an_inline_knob_that_the_repo_cannot_set_says_why(tmp_path):
    with pytest.raises(BadInputError, match="mindcv has no setting for it"):
        on_mindcv(tmp_path, top="search: {loss_scale_window: [100]}")


FULL = yaml.safe_load("""
name: full
reference: {metric: acc, mode: max, value: [80], tolerance: 1%, log: a.log, take: last, config: config.yaml, devices: 8}
trial:
  command: python train.py --config {config} --ops A
  config: config.yaml
  stack: mindcv
  resources: {NPU: 8}
  env: {A: b}
  start: {mode: x}
  knobs: {lr: {key: optimizer.lr}, ops: {flag: --ops}, mode: {env: M, values: {x: {keys: {seed: 1}, args: [-x]}}}}
  log: {loss: 'loss (\\S+)', metric: 'acc (\\S+)', files: [a]}
  evaluate: {command: 'e {checkpoint}', checkpoint: a, metric: (.)}
  from_checkpoint: {args: [--resume, a], until: 5}
  cleanup: [a]
search: {lr: {low: 0.1, high: 2, relative: true}, ops: {subset_of: [B]}, mode: {choices: [x, y]}}
tried: [{recipe: {lr: 0.1, ops: [B]}, value: 1, log: a.log}]
""")


def places(section):
    for key in section if isinstance(section, dict) else range(len(section)):
        yield section, key
        if isinstance(section[key], dict | list):
            yield from places(section[key])


ODD = [
    None,
    "",
    "x",
    "{x}",
    "~x/",
    "a" * 300,
    ".",
    0,
    -1,
    1.5,
    10**400,
    True,
    [],
    [None],
    [[]],
    {},
    {"x": None},
    {1: 2},
]


@settings(max_examples=150)
@given(st.sampled_from(list(places(FULL))), st.sampled_from(ODD))
def test_no_odd_value_gives_a_traceback(tmp_path, place, odd):
    path = write(tmp_path)
    (tmp_path / "a.log").write_text(log_of([2, 1], 80))
    section, key = place
    kept, section[key] = section[key], odd
    path.write_text(yaml.dump(FULL, Dumper=yaml.CSafeDumper))
    section[key] = kept
    with contextlib.suppress(BadInputError):
        target = load_target(path)
        assert render(target, seed=1, from_checkpoint=True).argv
        assert command_line(build_export(target, target.start, target.workdir / "run"))
