"""Which of a record's numbers is the step, the loss or a score, as far as the line alone can tell."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from autotune.logs import names
from autotune.logs.fields import MARK, Field, Slot, number_in, word_value
from autotune.logs.formats import GENERIC, Format, Rule
from autotune.logs.names import EVALUATED, WHOLE_LOSS, Phase, choose_loss, is_named, words_of

Values = dict[str, str]  # a record's numbers as printed, by role

_OF_A_STEP = ("scale", "overflows", "norm", "lr", "reward")


@dataclass(frozen=True)
class Score:
    key: str  # among the record's values
    name: str
    phase: Phase | None
    is_known: bool  # by its name, as `acc` is, and not only by its place in an evaluation's line
    is_of_a_batch: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """One record of a template. `of` is the number that a step is out of, and `done` an evaluation's progress."""

    slots: Mapping[str, Slot] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)  # as printed, by role
    format: Format = GENERIC
    rule: Rule | None = None
    first: int = 0  # how many numbers come before it
    loss_parts: tuple[str, ...] = ()  # the keys of those to add up
    loss_rank: int = WHOLE_LOSS
    loss_shows_progress: bool = True
    scores: tuple[Score, ...] = ()
    all_names: tuple[str, ...] = ()
    has_total: bool = False  # of steps or batches
    in_bar: bool = False
    step_factor: int = 1
    step_is_global: bool = False
    step_is_of_the_run: bool = False  # `step 5/100` may announce a run's length, where `batch 5/100` does not.

    @cached_property
    def series(self) -> str | None:
        """What the lines of one print statement have in common, if they have a training loss."""
        loss = None if self.loss_parts else self.names.get("loss")  # Some parts are printed only at times.
        key = self.names.get("epoch"), self.names.get("step"), self.has_total, loss
        return repr(key) if "loss" in self.slots else None

    @cached_property
    def places(self) -> tuple[tuple[str, int], ...]:
        """Where its numbers stand among the parts into which `split_at_numbers` divides its text."""
        return tuple((key, 2 * slot + 1) for key, slot in self.slots.items() if isinstance(slot, int))

    def complete(self, values: Values) -> Values:
        """Adds to its numbers those that are printed as words, and the sum of the loss's parts."""
        if len(values) < len(self.slots):
            values |= {key: slot for key, slot in self.slots.items() if isinstance(slot, str)}
        if self.step_factor > 1:
            values["step"] = f"{number_in(values['step']) * self.step_factor:.0f}"
        if self.loss_parts:
            values["loss"] = str(sum(number_in(values[key]) for key in self.loss_parts))
        return values


def layout_by_rule(match: re.Match[str], format: Format, rule: Rule) -> Layout:
    slots: dict[str, Slot] = {}
    for role, text in match.groupdict().items():
        if text == MARK:
            slots[role] = match.string.count(MARK, match.start(), match.start(role))
        elif text is not None:
            slots[role] = word_value(text or "1")
    scores = (Score("AP", "COCO AP", None, True, False),) if "AP" in slots else ()
    return Layout(slots, {role: role for role in slots}, format, rule, scores=scores)


def layout_by_names(record: list[Field], format: Format, metric: str | None) -> Layout:
    training = [each for each in record if each.phase not in EVALUATED]
    losses = [each for each in training if each.role == "loss" and not _is_wanted_score(each, metric)]
    totals = [each for each in training if each.role == "unknown" and each.name.lower() == "total"]
    roles = [each.role for each in record if each.role != "lr"]
    is_lone_total = totals and roles == ["epoch", "step", "unknown"]
    losses += totals if losses or is_lone_total else []
    chosen, rank = choose_loss([each.name for each in losses])
    named: dict[str, Field] = {}
    for each in record:
        if each.role in ("epoch", "epochs", "steps") or (each.role in _OF_A_STEP and each.phase not in EVALUATED):
            named.setdefault(each.role, each)
    step, progress = _step_and_progress(record, has_loss=bool(losses))
    named |= {"step": step} if step else {}
    named |= {"loss": losses[chosen[0]]} if chosen else {}
    slots = {role: each.value for role, each in named.items()}
    slots |= {f"part{index}": losses[index].value for index in chosen[len(chosen) == 1 :]}
    for key, counter in (("of", step), ("epochs", named.get("epoch")), ("batches", progress)):
        slots |= {key: counter.total} if counter and counter.total else {}
    slots |= {"done": progress.value} if progress else {}
    is_of_a_batch = bool(step and (losses or "batch" in words_of(step.name)))
    scores: list[Score] = []
    for each in _scores_among(record, metric, is_known=format.is_known):
        # Of `batch (mean)` and of `right/all (percent)`, the result is in the parentheses.
        if (value := each.mean if each.total or (progress and each.mean) else each.value) is not None:
            slots[key := f"score{len(scores)}"] = value
            may_be_a_code = each.name.lower().endswith("error") and not is_named(each.name, metric)
            is_known = each.role != "unknown" and not may_be_a_code
            is_a_meter = bool(each.mean and not each.total and not progress)  # `batch (mean)`
            scores.append(Score(key, each.name, each.phase, is_known, is_of_a_batch or is_a_meter))
    printed = {role: each.name for role, each in named.items()}
    printed |= {"loss": " + ".join(losses[index].name for index in chosen)} if chosen else {}
    is_adversarial = any(names.is_adversarial(losses[index].name) for index in chosen)
    return Layout(
        slots,
        printed,
        format,
        first=record[0].first,
        loss_parts=tuple(key for key in slots if key.startswith("part")),
        loss_rank=names.LOSS_SYNONYM if is_lone_total else rank,
        loss_shows_progress=not is_adversarial and "episode" not in words_of(printed.get("epoch", "")),
        scores=tuple(scores),
        all_names=tuple(each.name for each in record),
        has_total=any(each.total for each in record if each.role in ("step", "unknown")),
        in_bar=any(each.in_bar for each in record),
        step_factor=step.factor if step else 1,
        step_is_global=_is_global(printed.get("step", "")),
        step_is_of_the_run=bool(re.search(r"\b(?:step|iter|it\b|update)", words_of(printed.get("step", "")))),
    )


def _is_wanted_score(each: Field, metric: str | None) -> bool:
    """A measure such as `mse` or `final_loss` is a loss in one job and the score in another."""
    if "loss" not in words_of(each.name):
        return is_named(each.name, metric)
    is_training = each.phase is not None or choose_loss([each.name])[1] == WHOLE_LOSS
    return not is_training and words_of(each.name) == words_of(metric or "")


def _step_and_progress(record: list[Field], *, has_loss: bool) -> tuple[Field | None, Field | None]:
    """The training step, and the count of an evaluation's batches."""
    counters = [each for each in record if each.role == "step"]
    counters += [each for each in record if each.role == "unknown" and each.total]
    steps = [each for each in counters if each.section not in EVALUATED and (has_loss or each.role == "step")]
    progress = next((each for each in counters if each.total and (each.section in EVALUATED or not steps)), None)
    first = record[0]
    if not steps and has_loss and not first.first and first.text.lstrip(" [|") == MARK:
        steps = [first]  # The line begins with a bare number.
    step = min(steps, key=lambda each: (not _is_global(each.name), "total" in each.name.lower()), default=None)
    return step, progress


def _is_global(step: str) -> bool:
    return bool(re.search("global|num update|current step", words_of(step)))


def _scores_among(record: list[Field], metric: str | None, *, is_known: bool) -> Iterator[Field]:
    evaluated = [each.name for each in record if each.phase in EVALUATED and each.role in ("loss", "score")]
    has_perplexity = any(re.search("ppl|perplexity", words_of(each.name)) for each in record)
    phase: Phase | None = None
    for each in record:
        is_evaluated = each.phase in EVALUATED
        is_wanted = is_named(each.name, metric) or is_named(names.raw_name(each.name), metric)
        if each.role == "loss" and not _is_wanted_score(each, metric):
            # A plain `loss` would pass for the training loss, but it is how a language model is scored.
            if is_evaluated and (words_of(each.name) not in ("loss", "loss ema") or is_wanted or has_perplexity):
                yield each
            elif is_evaluated and not is_known and not any(other.role == "score" for other in record):
                yield each._replace(name=f"{each.phase} {each.name}")
        elif is_wanted or each.role == "score":
            each = each._replace(role="score", phase=each.phase or _implied_phase(each, phase, evaluated))
            yield each
        elif each.role == "unknown" and each.has_separator and each.phase not in (None, "train"):
            is_bare = not re.sub(names.PHASE_WORDS, "", words_of(each.name))  # `val: 3.5` may be a time.
            if each.name and not (is_bare and not any(other.role == "loss" for other in record)):
                yield each
        phase = each.phase if each.role in ("loss", "score") else None


def _implied_phase(each: Field, previous: Phase | None, evaluated: list[str]) -> Phase | None:
    """Beside an evaluation's results, a plain score is training's, unless it follows them and has no twin there."""
    if previous in EVALUATED and not any(is_named(name, each.name) for name in evaluated):
        return previous
    return "train" if evaluated else None
