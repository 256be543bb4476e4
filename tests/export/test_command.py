import os
import shlex
import subprocess
import sys

import pytest

from autotune.core.recipe import Recipe
from autotune.core.snapshot import Export
from autotune.export import best_text, command_for
from tests.export.support import export
from tests.target.project import load, spec_of
from tests.worker.support import run

TRAINER = """\
import os, re, sys
import autotune_kit
given = " ".join([open(sys.argv[2]).read(), *sys.argv[3:], "gain=" + os.environ.get("GAIN", "")])
gains = [int(gain) for gain in re.findall(r"gain[=: ]+(\\d+)", given)]
print("acc", {read})
"""
FROM_OUTSIDE, FROM_THE_KIT = "max(gains)", "autotune_kit.get('gain', 1)"
WAYS = {
    "key": ("gain: {key: gain}", "", FROM_OUTSIDE),
    "flag": ("gain: {flag: --gain}", "", FROM_OUTSIDE),
    "variable": ("gain: {env: GAIN}", "", FROM_OUTSIDE),
    "listed value": ("gain: {values: {1: {}, 7: {args: [gain=7]}}}", "", FROM_OUTSIDE),
    "kit": ("", "stack: kit", FROM_THE_KIT),
    "kit, beside a path of the user's": ("", "stack: kit\nenv: {PYTHONPATH: lib}", FROM_THE_KIT),
}


@pytest.mark.parametrize("way", WAYS)
def test_run_by_hand_it_gives_the_trials_metric(tmp_path, way):
    knobs, trial, read = WAYS[way]
    trainer = TRAINER if read == FROM_THE_KIT else TRAINER.replace("import autotune_kit\n", "")
    (tmp_path / "train.py").write_text(trainer.format(read=read))
    config = "gain: 1\namp_level: O2\noptimizer: {lr: 0.001}\nseed: 1\n"
    edits = {"python": f"{shlex.quote(sys.executable)} -S"}
    target = load(tmp_path, edits, knobs=knobs, trial=trial, search="gain: [7]", config=config)
    assert run(spec_of(target, {"gain": 7})).metric == 7

    answer, best = export(target, {"gain": 7}), tmp_path / "my best.yaml"
    best.write_text(best_text(answer))
    line = command_for(answer, None, best)
    assert subprocess.check_output(line, shell=True, cwd=tmp_path, env={"PATH": os.defpath}) == b"acc 7\n"


def test_an_older_kit_studys_command_carries_its_recipe(tmp_path):
    stored = Export(Recipe({"gain": 7}), uses_kit=True, argv=("python", "train.py"))
    assert shlex.split(command_for(stored, None, tmp_path))[0] == 'AUTOTUNE_RECIPE={"gain": 7}'
