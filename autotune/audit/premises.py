"""Every premise, and what follows when one breaks: the study stops, or its verdict is `inconclusive`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from autotune.audit import effects, independence, lengths, scores
from autotune.audit.facts import Facts
from autotune.core.decisions import Verdict
from autotune.core.errors import BadInputError
from autotune.core.reference import EARLY_STOP, FINAL_EVALUATION, SAME_SEED, WINDOW_START

# Each gives the cause and the fix. More trials would be wasted, so it stops the study, unless `accept` names it.
PREMISES: dict[str, Callable[[Facts], str | None]] = {
    "units": scores.units,
    "mode": scores.mode,
    "reference-length": lengths.reference_length,
    "schedule": lengths.schedule,
    "independence": independence.independence,
    "earlier-run": independence.earlier_run,
    "two-series": scores.two_series,
    "hidden-rate": effects.hidden_rate,
    "high-score": scores.high_score,
    FINAL_EVALUATION: scores.final_evaluation,
}
# These depend on the verdict, and nobody's word can stand in for them.
_OF_THE_VERDICT = (effects.seed, effects.knobs, effects.reached, effects.own_job)
# What these allow cannot be seen afterwards, since they change how trials are run or scored.
_ALLOWED = {
    FINAL_EVALUATION: "a score may be from before the run's end",
    EARLY_STOP: "a run may end before the length that its log announces",
    WINDOW_START: "trials may not continue your checkpoint",
    SAME_SEED: "the answer is confirmed by repeats on your own seed",
}
_MOST_FILES_NAMED = 5


def _edited_code(facts: Facts) -> tuple[str, str] | None:
    """Its name holds a digest of the code as it is now, so accepting one edit does not accept the next."""
    edited = sorted(path for path, digest in facts.code_then.items() if facts.code_now.get(path) != digest)
    if not edited:
        return None
    digest = hashlib.sha256(repr(sorted(facts.code_now.items())).encode()).hexdigest()[:8]
    more = f" and {len(edited) - _MOST_FILES_NAMED} more" * (len(edited) > _MOST_FILES_NAMED)
    return f"edit-{digest}", (
        f"The job's files were edited after its first trial: {', '.join(edited[:_MOST_FILES_NAMED])}{more}. "
        "Undo the edit to resume, or start a new study with another --out."
    )


def _broken(facts: Facts) -> Iterator[tuple[str, str]]:
    if edited := _edited_code(facts):
        yield edited
    yield from ((name, message) for name, check in PREMISES.items() if (message := check(facts)))


def _unaccepted(facts: Facts) -> tuple[str, str] | None:
    for name, message in _broken(facts):
        if name not in facts.accepted:
            line = f"accept: [{', '.join((*facts.accepted, name))}]"
            return message, f"If that is harmless, add `{line}` to the target file. The verdict will say so."
    return None


def require_premises(facts: Facts, where: object) -> None:
    if broken := _unaccepted(facts):
        raise BadInputError(f"{where}: {broken[0]}\n{broken[1]}")


def warnings(facts: Facts) -> list[str]:
    """What limits a verdict without making it false."""
    accepted = [(name, message.partition(". ")[0]) for name, message in _broken(facts) if name in facts.accepted]
    accepted += [(name, _ALLOWED[name]) for name in facts.accepted if name in _ALLOWED]
    notes = (f"You accepted this as harmless ({name}): {what}." for name, what in accepted)
    return list(filter(None, (lengths.partial_reference(facts), *notes)))


def audited(facts: Facts, verdict: Verdict) -> Verdict:
    """The search's verdict if every premise holds, else `inconclusive` with the cause and what settles it."""
    verdict, steps = _unless_broken(facts, verdict), facts.problem.reference.window
    return lengths.limited_to(steps, facts, verdict) if steps else verdict


def _unless_broken(facts: Facts, verdict: Verdict) -> Verdict:
    if broken := _unaccepted(replace(facts, has_ended=True)):
        cause, _, fix = broken[0].partition(". ")
        steps: tuple[str, ...] = (fix, broken[1])
    elif found := next(filter(None, (check(facts, verdict) for check in _OF_THE_VERDICT)), None):
        cause, steps = found[0], (found[1],)
    else:
        return verdict
    claim = "A recipe met the reference" if verdict.has_answer else "No recipe met the reference"
    summary = f"{claim}, but that cannot be relied on: {cause[0].lower()}{cause[1:]}."
    withdrawn = replace(verdict, ruled_out=(), model_trial=None, scope="", recipes=())
    return replace(withdrawn, kind="inconclusive", summary=summary, next_steps=steps, is_unmet=not verdict.has_answer)
