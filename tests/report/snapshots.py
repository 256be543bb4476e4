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
FIX = START | {"fp32_ops": ["train.py:17"]}
PROBE = Probe(
    (
        Suspect(
            "train.py:17",
            9.0,
            "Its result is off by 35% in bf16, and the gradients by 10%.",
            module="blocks.0.rotary",
            line="train.py:18",
            source="return angles.cos(), angles.sin()",
            function="train.py:Rotary.forward",
            rounded_at="train.py:17",
            cause="Its input was rounded by the matmul at train.py:17.",
            op="cos",
            kind="rounding",
        ),
        Suspect("blocks.1.norm", 0.2, "Its variance reaches 31,000.", "LayerNorm"),
        Suspect("head", 0, "", "Linear"),
    ),
    needed_scale=1024,
    faulty=("train.py:17",),
    fix=Recipe({"fp32_ops": ["train.py:17"]}),
    unchecked=("The evaluation did not run in the probed steps.",),
    gradient_error=0.1,
    fixed_error=0.004,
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
    seen = AttachReport(True, in_force=InForce(4, "O2", {"train.py:17": "float32"}, 1024.0, 0.05, 0.1, 2))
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
    export = Export(FIX, workdir="/data/port", argv=("python", script), script=script, attached=attached, folder=folder)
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


def six_seeds():
    """Recovered on the mean, although seeds 2 and 5 missed. Seed 7 is a short run."""
    study, scores = recovered(), (0.905, 0.878, 0.899, 0.902, 0.876, 0.904)
    full = (trial(n, FIX, Purpose.CONFIRM, Ending.FINISHED, curve(n), metric=m) for n, m in enumerate(scores, 1))
    history = (study.history[0], *full, trial(7, FIX, Purpose.CONFIRM, Ending.CUT_SHORT, curve(7, 400)))
    change = replace(study.verdict.changes[0], action="keep one line in fp32")
    verdict = replace(
        study.verdict,
        changes=(change,),
        confirming=(1, 2, 3, 4, 5, 6),
        short_confirming=(7,),
        model_trial=1,
        scope="A short run cannot show a fault after step 400.",
    )
    return with_outcome(replace(study, history=history, verdict=verdict), 1, saved=("/out/last.pt", "/out/first.pt"))


def with_outcome(study, number, **changes):
    history = (replace(t, outcome=replace(t.outcome, **changes)) if t.number == number else t for t in study.history)
    return replace(study, history=tuple(history))


def with_reference(study, **changes):
    return replace(study, problem=replace(study.problem, reference=replace(study.problem.reference, **changes)))
