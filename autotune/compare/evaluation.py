"""The passes without gradients, which are a teacher's and an evaluation's, and the score that an evaluation prints."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from autotune_kit._step.schema import Side

from autotune.compare import forward, start, structure
from autotune.compare.evidence import Lead, Sides
from autotune.core.events import Metric
from autotune.logs import LogReader, main_metric, named_mode

SCORE_TOLERANCE = 0.02  # A mean of batches' means is not quite the mean over the samples.
SAME_OUTPUTS = 1e-3  # of their range. The extremes of other samples differ by some hundredths of it.
SAMPLING_ERRORS = 5  # that the scores of two samples of one data set do not differ by


def inference(sides: Sides, known: list[Lead]) -> Iterator[Lead]:
    """Yields only what training has not shown already. Each side may or may not compute a loss here."""
    port, reference, kinds = sides.port, sides.reference, {lead.kind for lead in known}
    if port.scores_latest != reference.scores_latest:
        says = ["the latest weights", "an average or an older copy"][:: 1 if port.scores_latest else -1]
        yield Lead("update", None, f"The port scores {says[0]}, and the reference {says[1]}.", "", "scored")
    # Other samples alone prove nothing, as a correct port may shuffle those that it scores.
    if (port.seen_share or 0) > 0.9 and reference.seen_share == 0 and sides.replay.fed[:1] == [0]:
        what = "The port's first evaluation scores samples that it has trained on, and the reference's does not."
        yield Lead("data", None, what, "Give it the validation data.", "seen")
    if structure.likeness(sides) < structure.LEAST_SHARE or "structure" in kinds:
        return
    leads = [*(() if "data" in kinds else start.data(sides)), *forward.layers(sides), *forward.dropout(sides)]
    if port.role == "teacher":
        leads += (*structure.structure(sides, len(port.calls)), *start.checkpoint(sides))
    place = "In a model that runs beside the step" if port.role == "teacher" else "In evaluation"
    for lead in leads:
        if lead.kind != "statistics" and not any((lead.kind, lead.cause) == (each.kind, each.cause) for each in known):
            yield replace(lead, what=f"{place}: {lead.what}")


def metric(sides: Sides) -> tuple[Literal["agrees", "differs", "unchecked", "left out"], str]:
    """Returns the outcome, and the evidence, the reason or a note."""
    ours, theirs = _scores(sides.port), _scores(sides.reference)
    if not theirs:
        return "left out", "the reference was not seen to finish its evaluation and print a score"
    if not ours:
        return "unchecked", "the port was not seen to finish its evaluation and print a score"
    (our_name, our_value), (name, value) = _main(ours), _main(theirs)
    found = f"the port prints {our_name} {our_value:.4g}, and the reference {name} {value:.4g}"
    a, b = sides.port.scored, sides.reference.scored
    gap = (SAME_OUTPUTS + sides.tolerance) * (max(b[1:], default=0) - min(b[1:], default=0))
    is_same = a[:1] == b[:1] and all(abs(x - y) <= gap for x, y in zip(a, b, strict=False))
    unit = 100 if named_mode(name) == "max" and value > 1 else 1
    noise = SAMPLING_ERRORS * math.sqrt(abs(value) * max(unit, abs(value)) / max(min(a[:1] + b[:1], default=1), 1))
    excess = math.inf  # of the nearest score, over what the printed digits explain
    for each in (score.value for score in ours):
        percent = 100 if 0 < each <= 1 < value else 0.01 if 0 < value <= 1 < each else 1  # One side may print a share.
        excess = min(excess, *(abs(each * by - value) - _rounding(each, sides.port) * by for by in (1, percent)))
    excess -= _rounding(value, sides.reference)
    if is_same and excess <= SCORE_TOLERANCE * abs(value):
        note = f"The scores differ, but by less than the {SCORE_TOLERANCE:.0%} that is allowed for averaging: {found}."
        return "agrees", note if excess > sides.tolerance * abs(value) else ""
    if not is_same and excess <= noise:
        what = "get other outputs" if sides.replay.own_batch else "score other samples, or get other outputs"
        return "left out", f"the two sides {what}"
    if is_same and named_mode(name) == named_mode(our_name):
        return "differs", f"On the same outputs for the same {int(a[0])} samples, {found}."
    return "unchecked", f"on the same weights{'' if is_same else ' but other samples or outputs'}, {found}"


def _scores(side: Side) -> list[Metric]:
    """The reader takes scores only from a training log, so the excerpt is given a first line."""
    reader = LogReader()
    events = [*reader.feed(f"step 1 loss 1\n{side.printed or ''}\n"), *reader.close()]
    return list({each.name: each for each in events if isinstance(each, Metric) and math.isfinite(each.value)}.values())


def _main(scores: list[Metric]) -> tuple[str, float]:
    ranks = [each.origin.rank if each.origin else 0 for each in scores]
    best = {each.name: each.value for each, rank in zip(scores, ranks, strict=True) if rank == max(ranks)}
    name = main_metric(best) or ""
    return name, best[name]


def _rounding(value: float, side: Side) -> float:
    """Half a unit of the last digit that was printed."""
    words = (word for word in re.findall(r"\d+\.?\d*", side.printed or "") if float(word) == abs(value))
    return min((0.5 / 10.0 ** len(word.partition(".")[2]) for word in words), default=0.0)
