"""How attach gets into a Python, with no framework."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import autotune_kit
import pytest
from autotune_kit import RecipeError
from autotune_kit._watch.request import Knobs, parse_request

SITE = Path(autotune_kit.__file__).parent / "_watch/site"


def python(code, *paths, request="{}"):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (SITE, *paths))), "AUTOTUNE_ATTACH": request}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False)


def test_it_imports_no_framework_and_runs_the_users_own_sitecustomize(trial, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("print('ran'); NAME = 'theirs'")
    code = "import sitecustomize, sys; print(sitecustomize.NAME, {'torch', 'mindspore', 'numpy'} & set(sys.modules))"
    assert python(code, tmp_path / "theirs").stdout == "ran\ntheirs set()\n"
    assert [each["framework"] for each in trial.values("attached")] == [None]


def test_a_second_copy_on_the_path_is_passed_over(trial, tmp_path):
    copy = shutil.copytree(SITE.parents[1], tmp_path / "copy/autotune_kit")
    (tmp_path / "sitecustomize.py").write_text("print('ran')")
    result = python("", copy / "_watch/site", tmp_path)
    assert (result.stdout, result.stderr, len(trial.values("attached"))) == ("ran\n", "", 1)


def test_a_launcher_leaves_the_reporting_to_its_child(trial):
    child = "import autotune_kit; autotune_kit.report(loss=1)"
    python(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    assert (len(trial.values("attached")), trial.values("loss")) == (2, [1])


def test_hooks_that_do_not_fit_the_framework_detach_and_the_script_runs(trial, tmp_path):
    (tmp_path / "torch.py").write_text("")
    result = python("import importlib.util; importlib.util.find_spec('torch'); import torch; print('ran')", tmp_path)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert trial.values("attached")[-1]["framework"] == "torch"
    assert "Error" in trial.values("detached")[0]["reason"]


def test_a_shifted_seeding_function_still_pickles(trial):
    code = "import numpy, pickle; pickle.loads(pickle.dumps(numpy.random.seed))(0); print(numpy.random.rand())"
    outputs = {python(code, request=json.dumps({"knobs": {"seed": seed}})).stdout for seed in (0, 1)}
    assert len(set(map(float, outputs))) == 2


@pytest.mark.parametrize(("module", "keyword"), [("random", "a"), ("numpy.random", "seed")])
def test_a_seed_given_by_keyword_is_shifted_as_one_given_by_position(trial, module, keyword):
    code = f"import {module} as r; r.seed(1); first = r.random(); r.seed({keyword}=1); print(r.random() == first)"
    assert python(code, request=json.dumps({"knobs": {"seed": 1}})).stdout == "True\n"


def test_an_exported_recipe_still_holds_under_attach(trial, tmp_path):
    (tmp_path / "autotune_kit").mkdir()
    (tmp_path / "autotune_kit/recipe.json").write_text('{"lr": 0.25}')
    assert python("import autotune_kit; print(autotune_kit.get('lr'))").stdout == "0.25\n"


def test_a_bad_request_ends_the_process_before_it_trains(trial):
    result = python("print('trained')", request='{"knobs": {"warmup": -1}}')
    assert (result.returncode, result.stdout) == (2, "")
    assert "warmup must be" in trial.values("error")[0]["message"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "AUTOTUNE_ATTACH is not valid JSON"),
        ('{"mode": "prob"}', "mode must be one of"),
        ('{"knobs": ["seed"]}', "must be a JSON object"),
        ('{"knobs": {"lr": 1}}', "one of amp_level.*not 'lr'"),
        ('{"knobs": {"loss_scale": "auto"}}', "loss_scale"),
        ('{"updates": 0}', "updates"),
    ],
)
def test_a_bad_request_names_its_key(text, message):
    with pytest.raises(RecipeError, match=message):
        parse_request(text)


def test_null_leaves_a_knob_to_the_script():
    assert parse_request('{"knobs": {"loss_scale": null, "fp32_ops": null, "seed": null}}').knobs == Knobs()
