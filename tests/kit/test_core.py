import ast
import math
import os
import shutil
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import autotune_kit
import numpy as np
import pytest
from autotune_kit import RecipeError, get, report
from autotune_kit._apply.entries import matches_module, nearest_names
from autotune_kit._apply.knobs import Scaling
from autotune_kit._nested import map_leaves
from autotune_kit._settings import kit_knobs

from autotune.core.events import Loss, Metric
from autotune.logs import read_kit_line
from autotune.target import load_target
from autotune.worker.orphans import TRIAL_MARKER

KIT = Path(autotune_kit.__file__).parent
SCRIPT = {
    "amp_level": "O1",
    "amp_dtype": "fp16",
    **dict.fromkeys(["fp32_ops", "loss_scale", "loss_scale_start", "loss_scale_window", "drop_overflow", "warmup"]),
}


class OnDevice:
    def __init__(self, value):
        self.value, self.reads = value, 0

    def item(self):
        self.reads += 1
        return self.value


def bare_python(code, folder, **variables):
    """With no site-packages, as on a trainer's machine."""
    command = [sys.executable, "-S", "-c", code]
    env = {**os.environ, "PYTHONPATH": str(folder), **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_the_documented_lines_read_the_trial_and_report(trial, documented):
    trial.set(lr=0.5, seed=3)
    exec(documented("Any script")[0], {"train": lambda lr, seed: [lr, seed], "evaluate": lambda: np.float32(0.75)})
    events = [event for line in trial.path.read_text().splitlines() for event in read_kit_line(line, "accuracy")]
    assert [(type(event), event.value) for event in events] == [(Loss, 0.5), (Loss, 3), (Metric, 0.75)]


def test_the_documented_target_searches_all_five_knobs(documented, tmp_path):
    path = tmp_path / "target.yaml"
    path.write_text(documented("Any script", "yaml")[0])
    assert set(load_target(path).space) >= {"amp_level", "fp32_ops", "loss_scale", "lr", "warmup"}


def test_outside_a_search_nothing_is_read_or_written(trial, monkeypatch, tmp_path):
    monkeypatch.delenv("AUTOTUNE_EVENTS")
    loss = OnDevice(1.0)
    report(step=1, loss=loss)
    assert (get("lr", 1e-5), loss.reads, list(tmp_path.iterdir())) == (1e-5, 0, [])


@pytest.mark.parametrize(
    ("value", "default", "expected"),
    [(1, 0.5, 1.0), (20.0, 5, 20), (0.5, 1, 0.5), (0, 5, 0), (False, True, False), (None, 5, 5), ([], ["a"], [])],
)
def test_get_keeps_falsy_values_and_the_defaults_type(trial, value, default, expected):
    trial.set(knob=value)
    assert repr(get("knob", default)) == repr(expected)


@pytest.mark.parametrize("text", ["{lr: 1}", "[1]"])
def test_a_malformed_recipe_names_its_source(monkeypatch, text):
    monkeypatch.setenv("AUTOTUNE_RECIPE", text)
    with pytest.raises(RecipeError, match="AUTOTUNE_RECIPE"):
        get("lr")


def test_an_exported_copy_stands_alone_and_a_trial_ignores_its_recipe(trial, tmp_path):
    copy = shutil.copytree(KIT, tmp_path / "my repo/autotune_kit", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "recipe.json").write_text('\ufeff{"lr": 0.25,\r\n "warmup": 7}', encoding="utf-8")
    code = "from autotune_kit import get; print(get('lr', 1), get('warmup', 1), get('seed', 1))"
    assert bare_python(code, copy.parent) == "0.25 7 1\n"
    assert bare_python(code, copy.parent, AUTOTUNE_RECIPE='{"lr": 2}') == "2 7 1\n"
    assert bare_python(code, copy.parent, AUTOTUNE_RECIPE='{"lr": 2}', **{TRIAL_MARKER: "0"}) == "2 1 1\n"


def test_the_syntax_is_python_37():
    for path in KIT.rglob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 7))
        has_functions = any(isinstance(node, ast.FunctionDef) for node in ast.walk(tree))
        assert not has_functions or "from __future__ import annotations" in path.read_text(), path
        # `feature_version` lets `pair: tuple = 1, 2` through, which needs parentheses before 3.8.
        values = [node.value for node in ast.walk(tree) if isinstance(node, ast.AnnAssign)]
        tuples = [ast.get_source_segment(path.read_text(), value) for value in values if isinstance(value, ast.Tuple)]
        assert [text for text in tuples if not text.startswith("(")] == [], path


def test_a_non_finite_loss_is_reported_as_it_is(trial):
    report(step=np.int64(1), loss=np.array([math.nan]), overflows=True)
    assert math.isnan(trial.values("loss")[0])
    assert trial.values("overflows") == [1]


@pytest.mark.parametrize(
    ("variables", "reports"),
    [
        ({"RANK_ID": "0", "MS_ROLE": "MS_WORKER"}, True),
        ({"RANK_ID": "0", "MS_ROLE": "MS_SCHED"}, False),
        ({"RANK_ID": "3"}, False),
        ({"RANK": "8", "LOCAL_RANK": "0"}, False),
        ({"RANK_ID": "0", "OMPI_COMM_WORLD_RANK": "1"}, False),
        ({"SLURM_PROCID": "2"}, True),
        ({"RANK": "3", "AUTOTUNE_REPORTING_RANK": "3"}, True),
        ({"RANK": "0", "AUTOTUNE_REPORTING_RANK": "3"}, False),
    ],
)
def test_only_one_rank_reports(trial, monkeypatch, variables, reports):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    report(step=1, loss=2)
    assert trial.values("loss") == [2] * reports


def test_without_ranks_the_first_process_reports(trial):
    report(step=1, loss=1)
    bare_python("import autotune_kit; autotune_kit.report(step=1, loss=2)", KIT.parent)
    assert trial.values("loss") == [1]


@pytest.mark.parametrize(
    ("recipe", "scaling"),
    [
        ({}, Scaling(1, None, drops=False)),
        ({"amp_level": "O2"}, Scaling(64, 2000, drops=True)),
        ({"amp_level": "O2", "amp_dtype": "bf16"}, Scaling(1, None, drops=False)),
        ({"loss_scale": 128}, Scaling(128, None, drops=True)),
        ({"loss_scale": 128, "drop_overflow": False}, Scaling(128, None, drops=False)),
        ({"loss_scale": "dynamic", "loss_scale_start": 4, "loss_scale_window": 9}, Scaling(4, 9, drops=True)),
    ],
)
def test_loss_scale_policies(trial, recipe, scaling):
    trial.set(**recipe)
    assert kit_knobs(SCRIPT, ["O1", "O2"]).scaling(64) == scaling


@pytest.mark.parametrize(
    ("knob", "value"),
    [("amp_level", "02"), ("amp_dtype", "fp8"), ("loss_scale", "auto"), ("loss_scale", 0), ("warmup", 0.1)],
)
def test_a_bad_value_names_its_knob(trial, knob, value):
    trial.set(**{knob: value})
    with pytest.raises(RecipeError, match=f"{knob}.*not {value!r}"):
        kit_knobs(SCRIPT, ["O1"])


MODULES = {"": object(), "a": [], "a.norm": {}, "a.act": 1, "ab": [], "ab.norm": OrderedDict()}


@pytest.mark.parametrize(
    ("pin", "paths"), [("a", ["a"]), ("*.norm", ["a.norm", "ab.norm"]), ("dict", ["a.norm", "ab.norm"])]
)
def test_pins_match_by_path_pattern_or_class(pin, paths):
    assert [path for path, module in MODULES.items() if matches_module(pin, path, module)] == paths


def test_the_nearest_names_begin_with_those_that_end_alike():
    assert nearest_names("norm", MODULES).startswith("a.norm, ab.norm")


def test_containers_keep_their_kind_and_are_not_modified():
    @dataclass(frozen=True)
    class Output:
        value: float

    pair, cache = namedtuple("Pair", "a b"), ["text"]
    before = OrderedDict(pair=pair(1.0, [2.0]), output=Output(3.0), cache=cache)
    after = map_leaves(lambda leaf: -leaf if isinstance(leaf, float) else leaf, before)
    assert (after["pair"].b, after["output"], before["output"]) == ([-2.0], Output(-3.0), Output(3.0))
    assert after["cache"] is cache
