import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from autotune import configs
from autotune.cli.main import app
from autotune.report.export import export
from autotune.scaffold import handover
from autotune.values.errors import BadInputError
from tests.support.project import Project
from tests.target.project import CONFIG, load


def answer_for(folder, config=CONFIG):
    target = load(folder, config=config)
    return export(target, target.start | {"lr": 0.5})


def test_apply_changes_the_config_once(tmp_path):
    answer = answer_for(tmp_path)
    assert handover.apply(answer) == tmp_path / "config.yaml"
    assert handover.apply(answer) is None
    assert (tmp_path / "config.yaml").read_text() == CONFIG.replace("1e-3", "0.5")


def test_nothing_overwrites_a_config_that_has_changed_since(tmp_path):
    answer, config = answer_for(tmp_path), tmp_path / "config.yaml"
    config.write_text("mine: 1\n")
    with pytest.raises(BadInputError, match="has changed since"):
        handover.apply(answer)
    with pytest.raises(BadInputError, match="your own config"):
        handover.write_best(answer, config)
    assert config.read_text() == "mine: 1\n"


def test_a_copy_inherits_wherever_it_is_written(tmp_path):
    (tmp_path / "base.yaml").write_text("epochs: 90\n")
    answer = answer_for(tmp_path / "repo", "__BASE__: [../base.yaml]\n" + CONFIG)
    beside, elsewhere = tmp_path / "repo/new.yaml", tmp_path / "new.yaml"
    for path in (beside, elsewhere):
        handover.write_best(answer, path)
        assert (configs.load(path).get("epochs"), configs.load(path).get("optimizer.lr")) == (90, 0.5)
    assert beside.read_text() == answer.best


def test_the_command_names_a_config_that_holds_the_recipe(tmp_path):
    answer, best = answer_for(tmp_path), tmp_path / "my best.yaml"
    best.write_text(answer.best)
    assert shlex.split(handover.command_for(answer, None, best))[-1] == str(best)
    handover.apply(answer)
    assert handover.command_for(answer, None, best) == "python train.py --config config.yaml"


def test_an_exported_kit_trains_without_autotune(tmp_path):
    handover.put_kit(answer_for(tmp_path), tmp_path)
    (tmp_path / "train.py").write_text("import autotune_kit as k; print(k.get('lr', 1), k.get('seed', 7), k.__file__)")
    printed = subprocess.check_output([sys.executable, "-S", "-E", "train.py"], cwd=tmp_path, text=True)
    assert printed == f"0.5 7 {tmp_path}/autotune_kit/__init__.py\n"


def test_export_from_a_real_study(tmp_path):
    project = Project(tmp_path, steps=40, pace=0)
    original = project.config.read_text()
    assert project.run().returncode == 0

    def printed(*options):
        return CliRunner().invoke(app, ["export", str(project.out), *options], catch_exceptions=False).stdout

    best, forms = printed(), json.loads(printed("--json"))
    assert best == (project.out / "best.yaml").read_text() == original.replace("[]", '["Softmax"]')
    assert (forms["verdict"], forms["best"], forms["patch"]) == ("recovered", best, printed("--patch"))
    assert project.config.read_text() == original
    assert (printed("--apply"), project.config.read_text()) == ("", best)
    trained = subprocess.check_output(printed("--command"), shell=True, cwd=tmp_path, text=True)
    assert float(trained.split()[-1]) == pytest.approx(0.9, abs=0.02)
