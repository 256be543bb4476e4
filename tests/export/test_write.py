import json
import resource
import shlex
import shutil
import subprocess
import sys

import pytest

from autotune import configs
from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.export import best_text, command_for, command_line, config_patch, open_export, require_own_config, write
from tests.export.support import export
from tests.support.attached import invoke
from tests.support.project import Project
from tests.target.project import CONFIG, load


def answer_for(folder, config=CONFIG):
    return export(load(folder, config=config), {"lr": 0.5})


def test_apply_changes_the_config_once(tmp_path):
    answer = answer_for(tmp_path)
    assert write.apply(answer) == [tmp_path / "config.yaml"]
    assert write.apply(answer) == []
    assert (tmp_path / "config.yaml").read_text() == CONFIG.replace("1e-3", "0.5")


def test_apply_keeps_the_configs_mode_and_the_link_to_it(tmp_path):
    answer, link, real = answer_for(tmp_path), tmp_path / "config.yaml", tmp_path / "real.yaml"
    link.rename(real).chmod(0o640)
    link.symlink_to(real)
    write.apply(answer)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, real.read_text()) == (True, 0o640, best_text(answer))


def test_a_copy_of_the_config_is_no_more_readable_than_the_config(tmp_path):
    answer = answer_for(tmp_path)
    (tmp_path / "config.yaml").chmod(0o600)
    write.write_best(answer, tmp_path / "copy.yaml")
    assert (tmp_path / "copy.yaml").stat().st_mode & 0o777 == 0o600


def test_a_full_disk_leaves_the_config_as_it_was(tmp_path):
    answer, limits = answer_for(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(CONFIG) // 2, limits[1]))
    try:
        with pytest.raises(BadInputError, match=r"cannot write .*config\.yaml"):
            write.apply(answer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_edits_its_own_config(tmp_path, carry):
    stored, second = answer_for(tmp_path / "first"), tmp_path / "deeper/second"
    second.parent.mkdir()
    carry(tmp_path / "first", second)
    answer = open_export(stored, RunFolder(second / "run"))
    assert (write.apply(answer), answer.workdir) == ([second / "config.yaml"], str(second))
    assert command_line(answer) == command_line(stored)
    assert all(path.read_text() == CONFIG for path in tmp_path.glob("first/config.yaml"))


def test_a_run_folder_that_moved_alone_edits_the_config_but_a_copy_of_it_does_not(tmp_path):
    stored, original, other = answer_for(tmp_path / "repo"), tmp_path / "repo/run", RunFolder(tmp_path / "kept")
    original.mkdir()
    RunFolder(original).manifest.touch()
    shutil.copytree(original, other.path)
    with pytest.raises(BadInputError, match="is a copy of"):
        require_own_config(stored, other)
    shutil.rmtree(original)
    require_own_config(stored, other)
    assert write.apply(open_export(stored, other)) == [tmp_path / "repo/config.yaml"]


def test_nothing_overwrites_a_config_that_has_changed_since(tmp_path):
    answer, config = answer_for(tmp_path), tmp_path / "config.yaml"
    config.write_text("mine: 1\n")
    with pytest.raises(BadInputError, match="has changed since"):
        write.apply(answer)
    with pytest.raises(BadInputError, match="your own config"):
        write.write_best(answer, config)
    assert config.read_text() == "mine: 1\n"


@pytest.mark.parametrize("text", [f"# mine\n{CONFIG}", "\ufeff#!run\r\n" + CONFIG.replace("\n", "\r\n")], ids=len)
def test_once_the_config_has_changed_the_run_folder_still_gives_what_was_confirmed(tmp_path, text):
    answer = export(load(tmp_path, knobs="mode: {env: MODE}", config=text), {"lr": 0.5, "mode": "A"})
    best, patch, config = best_text(answer), config_patch(answer), tmp_path / "config.yaml"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/best.yaml").write_text(best)
    config.write_text(changed := text + "\n" * 9 + "epochs: 3\n")
    assert (best_text(answer), config_patch(answer)) == (best, patch)
    with pytest.raises(BadInputError, match="has changed since the study, so it was left alone"):
        write.apply(answer)
    assert config.read_bytes() == changed.encode()
    (tmp_path / "run/best.yaml").write_text(f"{best}epochs: 3\n")
    with pytest.raises(BadInputError, match=r"(?s)edits by hand.*lr: 0\.5"):
        best_text(answer)


def test_a_copy_inherits_wherever_it_is_written(tmp_path):
    (tmp_path / "base.yaml").write_text("epochs: 90\n")
    answer = answer_for(tmp_path / "repo", "__BASE__: [../base.yaml]\n" + CONFIG)
    beside, elsewhere = tmp_path / "repo/new.yaml", tmp_path / "new.yaml"
    for path in (beside, elsewhere):
        write.write_best(answer, path)
        assert (configs.load(path).get("epochs"), configs.load(path).get("optimizer.lr")) == (90, 0.5)
    assert beside.read_text() == best_text(answer)


def test_the_command_names_a_config_that_holds_the_recipe(tmp_path):
    answer, best = answer_for(tmp_path), tmp_path / "my best.yaml"
    best.write_text(best_text(answer))
    assert shlex.split(command_for(answer, None, best))[-1] == str(best)
    write.apply(answer)
    assert command_for(answer, None, best) == "python train.py --config config.yaml"


def test_an_exported_kit_trains_without_autotune(tmp_path):
    (older := tmp_path / "autotune_kit/torch/__init__.py").parent.mkdir(parents=True)
    older.touch()
    write.put_kit(answer_for(tmp_path), tmp_path)
    assert not older.exists()
    (tmp_path / "train.py").write_text("import autotune_kit as k; print(k.get('lr', 1), k.get('seed', 7), k.__file__)")
    printed = subprocess.check_output([sys.executable, "-S", "-E", "train.py"], cwd=tmp_path, text=True)
    assert printed == f"0.5 7 {tmp_path}/autotune_kit/__init__.py\n"
    assert json.loads((tmp_path / "autotune_kit/recipe.json").read_text()) == {"lr": 0.5}
    parts = {path.stem for path in tmp_path.glob("autotune_kit/*")}
    assert parts >= {"_apply", "_probe", "mindspore", "torch"}
    assert parts.isdisjoint({"_watch", "_compare", "_emulate"})


def test_a_second_export_of_the_kit_keeps_the_first_ones_change(tmp_path):
    write.put_kit(export(load(tmp_path), {"amp_level": "O0"}), tmp_path)
    write.put_kit(answer_for(tmp_path, CONFIG.replace("O2", "O0")), tmp_path)
    assert json.loads((tmp_path / "autotune_kit/recipe.json").read_text()) == {"amp_level": "O0", "lr": 0.5}


def test_export_from_a_real_study(tmp_path):
    project = Project(tmp_path, steps=40, pace=0)
    original = project.config.read_text()
    assert project.run().returncode == 0

    def printed(*options):
        return invoke("export", project.out, *options)[1]

    best, forms = printed(), json.loads(printed("--json"))
    assert best == (project.out / "best.yaml").read_text() == original.replace("[]", '["Softmax"]')
    assert (forms["verdict"], forms["best"], forms["patch"]) == ("recovered", best, printed("--patch"))
    assert project.config.read_text() == original
    assert (printed("--apply"), project.config.read_text()) == ("", best)
    trained = subprocess.check_output(printed("--command"), shell=True, cwd=tmp_path, text=True)
    assert float(trained.split()[-1]) == pytest.approx(0.9, abs=0.02)
