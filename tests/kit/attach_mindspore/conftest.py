import importlib.util
import json
import runpy
import sys
import textwrap

import mindspore as ms
import pytest
from autotune_kit._watch import mindspore as hooks
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import AttachedProcess

from autotune.core.attach import Observed
from autotune.core.recipe import Recipe
from autotune.export.hook import hook_source


@pytest.fixture
def attached(trial, monkeypatch):
    """Calls a script as an attached process would run it, and returns its result. `trial` has the latest events."""

    def call(script, probe=False, may_detach=False, updates=None, **knobs):
        trial.set(probe=probe)
        trial.path.write_text("")
        run = AttachedProcess(
            parse_request(json.dumps({"knobs": knobs, "updates": updates, "mode": "probe" if updates else "train"}))
        )
        hooks.install(run)
        try:
            return script()
        finally:
            run.remove_hooks()
            assert may_detach or not trial.values("detached")

    ms.runtime.launch_blocking()
    monkeypatch.setattr("autotune_kit._watch.run.exit_at_once", sys.exit)
    yield call
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture
def hooked(tmp_path, monkeypatch):
    """Calls a script after importing the file that `export --hook` writes for these knobs."""

    def call(script, **knobs):
        path = tmp_path / f"fix_{tmp_path.name}.py"
        path.write_text(hook_source(knobs, Observed("mindspore", Recipe({}))))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)  # the graph compiler looks there
        spec.loader.exec_module(module)
        with module.PATCHER.undo:
            return script()

    return call


@pytest.fixture
def script_file(tmp_path, capsys, monkeypatch):
    """Saves a text as train.py. What is returned runs it, and gives its names with its output as `printed`."""

    def save(text):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        monkeypatch.setattr(sys, "argv", ["train.py"])

        def run():
            ms.set_context(mode=ms.PYNATIVE_MODE)
            names = runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
            return {**names, "printed": capsys.readouterr().out}

        return run

    return save
