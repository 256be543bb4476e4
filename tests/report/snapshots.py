"""Studies that are built from plain values, which is much cheaper than running them."""

import math
import random
from dataclasses import replace
from pathlib import Path

from autotune.core.attach import AttachReport, InForce
from autotune.core.curve import Curve
from autotune.core.decisions import Change, Verdict
from autotune.core.findings import Finding
from autotune.core.probe import Probe, Suspect
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.snapshot import Export, Snapshot
from autotune.core.space import Choices, Subset
from autotune.core.spec import Progress
from autotune.core.trial import Cost, Ending, Outcome, Plan, Purpose, Trial

STEPS = 600
START = Recipe({"amp_level": "O2", "fp32_ops": []})
FIX = START | {"fp32_ops": ["decoder.up.1.norm"]}
PROBE = Probe(
    (
        Suspect("decoder.up.1.norm", 9.0, "its variance reaches 81,000, past fp16's 65,504", "InstanceNorm2d"),
        Suspect("encoder.attention", 0.2, "its input comes within a factor of 4 of fp16's limit", "Softmax"),
        *(Suspect(path, 0, "", "Conv2d") for path in ("decoder.up.1.conv", "decoder.up.0.conv", "encoder.a", "head")),
    ),
    needed_scale=1024,
    faulty=("decoder.up.1.norm",),
)


def curve(seed, last=STEPS, rise_from=math.inf):
    noise = random.Random(seed)
    trend = ((step, 0.3 + 2 * math.exp(-step / 80) + max(step - rise_from, 0) / 150) for step in range(1, last + 1))
    metric = ((step, 0.9 - 0.6 * math.exp(-step / 90) - 0.1 * (step > rise_from)) for step in range(100, last + 1, 100))
    return Curve(tuple((step, loss * noise.lognormvariate(0, 0.2)) for step, loss in trend), tuple(metric))


def trial(number, recipe, purpose, ending, shape, **facts):
    outcome = Outcome(ending, curve=shape, cost=Cost(shape.last_step, shape.last_step / 2, 1, 0.5), **facts)
    seed = number if purpose is Purpose.CONFIRM else None
    return Trial(number, Plan(recipe, seed, purpose, "to see what `fp32_ops` does"), outcome)


def recovered():
    rise = Finding("loss-rise", 380, "the loss rose from 0.41 at step 240 to 1.2 at step 380")
    seen = AttachReport(True, in_force=InForce(4, "O2", {"decoder.up.1.norm": "float32"}, 1024.0, 0.05, 0.1, 2))
    stopped = {"findings": (rise,), "probe": PROBE, "log_tail": "step 379 loss 1.19\n\x1b[31mstep 380 loss 1.21\x1b[0m"}
    history = (
        trial(0, START, Purpose.BASELINE, Ending.DIVERGED, curve(0, 380, rise_from=240), **stopped),
        *(
            trial(n, FIX, Purpose.CONFIRM, Ending.FINISHED, curve(n), metric=0.9 - n / 500, attach=seen)
            for n in (1, 2, 3)
        ),
    )
    reference = Reference("accuracy", "max", (0.899, 0.901), 0.02, curves=(curve(10), curve(11)))
    space = {"amp_level": Choices(("O0", "O2")), "fp32_ops": Subset(tuple(s.name for s in PROBE.ranking))}
    change = Change("fp32_ops", (), FIX["fp32_ops"], "Without it the loss rises.", (0,))
    verdict = Verdict(
        "recovered", FIX, "It matches on 3 fresh seeds.", (change,), (1, 2, 3), ("Run `autotune check`.",)
    )
    folder, script = "/data/port/runs/sr", "/data/port/train.py"
    attached = Recipe(FIX.changes_from(START))
    export = Export(
        FIX, "", "", workdir="/data/port", argv=("python", script), script=script, attached=attached, folder=folder
    )
    return Snapshot("sr", Path(folder), Problem(reference, START, space, steps=STEPS), history, verdict, export)


def not_recovered():
    """Its one trial is NaN from the first step, and its reference has no log."""
    study, finding = recovered(), Finding("non-finite", 1, "the loss is NaN")
    only = trial(
        0, START, Purpose.BASELINE, Ending.DIVERGED, Curve(((1, math.nan), (2, math.nan))), findings=(finding,)
    )
    verdict = Verdict("not-recovered", START, "Nothing matched.", ruled_out=("O2",), next_steps=("Widen `search`.",))
    return replace(with_reference(study, curves=()), history=(only,), verdict=verdict, export=None)


def running():
    study = recovered()
    history = (*study.history[:2], replace(study.history[2], outcome=None))
    progress = Progress(2, 240, STEPS, curve(2, 240).loss[11::12])
    return replace(study, history=history, verdict=None, progress=(progress,), live=True)


def with_reference(study, **changes):
    return replace(study, problem=replace(study.problem, reference=replace(study.problem.reference, **changes)))
