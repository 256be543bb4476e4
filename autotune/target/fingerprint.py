"""What an edit to each target key means for the trials that a study already has."""

import os
import re
from collections.abc import Mapping
from enum import Enum

from autotune.configs import Config
from autotune.core.secrets import MASK, redact
from autotune.target.target import Target


class Effect(Enum):
    REFUSE = "Exit 2 with the difference, once a trial has trained"
    REFUSE_ONCE_SCORED = "Exit 2 with the difference, once a trial has a score. Until then the logs are read again"
    JUDGE_AGAIN = "The stored trials are judged again. One whose result no longer follows is run again"
    FREE = "Applies from the next trial on"


_KEYS = {
    Effect.REFUSE: (
        "trial.command trial.workdir trial.config trial.stack trial.resources trial.nodes trial.env trial.knobs "
        "trial.start trial.attach trial.emulate reference.window"
    ),
    Effect.REFUSE_ONCE_SCORED: (
        "reference.metric reference.take trial.log.step trial.log.loss trial.log.metric trial.log.files "
        "trial.evaluate.command trial.evaluate.checkpoint trial.evaluate.metric"
    ),
    Effect.JUDGE_AGAIN: (
        "reference.mode reference.value reference.tolerance reference.log reference.columns reference.config "
        "reference.stack reference.devices trial.steps trial.hang_minutes trial.from_checkpoint.args search confirm "
        "pruner tried accept"
    ),
    Effect.FREE: (
        "name trial.log.overflows trial.log.loss_scale trial.wait trial.cleanup trial.from_checkpoint.until budget "
        "sampler trial.resume reference.record"
    ),
}
# A key stands for all those below it.
EFFECTS = {key: effect for effect, keys in _KEYS.items() for key in keys.split()}

# Studies exist that did not record these. Any other label that a study lacks was at its default.
_NOT_ALWAYS_RECORDED = (
    *("trial.workdir", "trial.nodes", "trial.log.step", "trial.log.loss", "trial.log.files"),
    *("trial.evaluate.checkpoint", "trial.hang_minutes", "trial.from_checkpoint.args"),
)
_MASKED_VALUE = r"(?:\*\*\*|(?!\*\*\*)(?:(?! -).)*)"  # up to the next flag or the end of the line


def effect_of(label: str) -> Effect:
    return next(effect for key, effect in EFFECTS.items() if f"{label}.".startswith(f"{key}."))


def fingerprint(target: Target) -> dict[str, str]:
    """The text of each setting that the stored `Problem` does not hold. Comments, layout and secrets do not count."""
    trial, evaluation = target.file.trial, target.evaluation
    refused = [key for key, effect in EFFECTS.items() if effect in (Effect.REFUSE, Effect.REFUSE_ONCE_SCORED)]
    keys = [*refused, "trial.hang_minutes", "trial.from_checkpoint.args"]
    entries = {key: _written(target, key) for key in keys if key not in ("trial.knobs", "trial.start")}
    entries |= {
        "reference.metric": target.reference.metric,
        "trial.command": " ".join(target.job.argv),
        "trial.workdir": os.path.relpath(target.workdir, target.path.parent),  # Thus a moved checkout resumes.
        "trial.config": _values_of(target.config),
        "trial.resources": f"{target.request.devices:g} {target.request.device}",
        "trial.env": "\n".join(f"{name}={text}" for name, text in sorted(target.job.env.items())),
        "trial.evaluate.command": " ".join(evaluation.argv) if evaluation else "",
    }
    entries |= {f"trial.knobs.{knob}": str(at.model_dump(exclude_defaults=True)) for knob, at in trial.knobs.items()}
    entries |= {f"trial.start.{knob}": str(value) for knob, value in trial.start.items()}
    return {label: redact(text, target.secrets) for label, text in entries.items()}


def edits(before: Mapping[str, str], target: Target) -> dict[str, tuple[str, str]]:
    """Each label that differs from a stored fingerprint's, with its text then and now."""
    now = fingerprint(target)
    then = {label: now[label] for label in _NOT_ALWAYS_RECORDED} | dict(before)
    pairs = {label: (redact(then.get(label, ""), target.secrets), now.get(label, "")) for label in {**then, **now}}
    return {label: pair for label, pair in pairs.items() if not _is_unchanged(*pair)}


def _is_unchanged(then: str, now: str) -> bool:
    """A masked value matches any other, because it may be no secret now, and then cannot be compared."""
    pattern = _MASKED_VALUE.join(map(re.escape, then.split(MASK)))
    return then == now or (MASK in then and bool(re.fullmatch(pattern, now)))


def _written(target: Target, key: str) -> str:
    value: object = target.file
    for name in key.split("."):
        value = getattr(value, name, None)
    return str(value or "")


def _values_of(config: Config | None) -> str:
    if config is None or config.is_opaque:
        return config.text if config else ""
    return "\n".join(sorted(f"{key}: {value}" for key, value in config.leaves().items()))
