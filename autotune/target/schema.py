"""Every key of the target file. The published JSON Schema is made from these models."""

from __future__ import annotations

import json
import math
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from autotune import stacks
from autotune.configs.tree import listed, scalar
from autotune.core.errors import BadInputError
from autotune.core.spec import Chip
from autotune.logs import UserPattern

T = TypeVar("T")

_SCALARS = ["string", "number", "boolean", "null"]
_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}
_NUMBERS = {"type": ["number", "array"], "items": {"type": "number"}}
_NAMES_A_FOLDER = "it names a folder: keep it short, with no '/'"


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    if isinstance(value, str) and value.endswith("%"):
        raise ValueError("write the number as the log prints it, without the % sign")
    return value


def _knob_value(value: Any) -> Any:
    if any(isinstance(item, dict | list) for item in listed(value)):
        raise ValueError("should be a number, a word or a list of them. Quote a value that begins with '{'")
    if any(isinstance(item, float) and not math.isfinite(item) for item in listed(value)):
        raise ValueError("should be a finite number")
    return tuple(value) if isinstance(value, list) else value


def _tolerance(value: Any) -> Any:
    text = str(value).strip().replace("％", "%")
    amount = scalar(text.removesuffix("%").strip())
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 < amount < math.inf:
        raise ValueError("should be a number above 0 in the metric's units, such as 0.3, or a share, such as 0.5%")
    return f"{amount}%" if text.endswith("%") else float(amount)


def _pattern(text: str) -> str:
    try:
        UserPattern(text, key="")
    except BadInputError as error:
        raise ValueError(str(error).removeprefix(": ")) from None
    if "\b" in text:
        raise ValueError(r"double quotes turned \b into a backspace. Put the pattern in single quotes")
    return text


def _matching(pattern: str, fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} will not do: {fix}")
        return text

    return AfterValidator(check)


def _ascending(window: tuple[int, int]) -> tuple[int, int]:
    if window[0] >= window[1]:
        raise ValueError("should be [FROM, TO], with the earlier step first")
    return window


def _words(value: Any) -> Any:
    if not all(isinstance(word, str) for word in listed(value)):
        raise ValueError("should be one line of text, or a list of words. Quote a word that begins with '{'")
    return value


def _dimension(value: Any) -> Any:
    if _lower(value) == "auto":
        return {"subset_of": "auto"}
    if not isinstance(value, dict | list):
        raise ValueError("should be {choices: [...]}, {low: ..., high: ...} or {subset_of: [...]}")
    return {"choices": value} if isinstance(value, list) else value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(listed), WithJsonSchema(_TEXTS)]
Words = Annotated[Any, AfterValidator(_words), WithJsonSchema(_TEXTS | {"items": {"type": _SCALARS}})]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Numbers = Annotated[list[Number], BeforeValidator(listed), WithJsonSchema(_NUMBERS)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Flag = Annotated[str, _matching(r"(--?|\+{0,2})[^\s=+-][^\s=]*", "write the name alone, such as --lr or optim.lr")]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name is letters, digits and '_'")]
Variables = dict[Variable, Annotated[str, WithJsonSchema({"type": _SCALARS})]]
KnobValue = Annotated[Any, AfterValidator(_knob_value), WithJsonSchema({"type": [*_SCALARS, "array"]})]
Tolerance = Annotated[Any, AfterValidator(_tolerance), WithJsonSchema({"type": ["number", "string"]})]
FolderName = Annotated[str, _matching(r"(?!\.\.?$)[^/\\\x00-\x1f]{1,80}", _NAMES_A_FOLDER)]
Word = Annotated[T, BeforeValidator(_lower)]
StackName = Annotated[str, BeforeValidator(_lower), WithJsonSchema({"enum": list(stacks.STACKS)})]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_absent(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return {} if data is None else data


def _key(description: str, default: Any = None) -> Any:
    return Field(default, description=description)


class Columns(Section):
    step: Text | None = None
    loss: Text | None = None
    metric: Text | None = None


class ReferenceSection(Section):
    metric: Text | None = _key("The metric's name, as the log prints it. Needed unless take is curve.")
    mode: Word[Literal["max", "min"]] | None = _key("Whether higher or lower is better. Needed unless take is curve.")
    value: Numbers = _key("What the reference reached, or a list with one value a seed. Default: from log.", [])
    tolerance: Tolerance = Field(description="How much worse still counts, in the metric's units (0.3) or as 0.5%.")
    log: Texts = _key("The reference run's logs: text, CSV, trainer_state.json or TensorBoard.", [])
    take: Word[Literal["last", "best", "curve"]] = _key("Which value is scored, on both sides.", "last")
    window: Annotated[tuple[Whole, Whole], AfterValidator(_ascending)] | None = _key(
        "[FROM, TO]: judge the loss between these steps only, in trials that start from your checkpoint."
    )
    columns: Columns | None = _key("Columns of a CSV file, or tags of a TensorBoard file.")
    config: Text | None = _key("The reference run's config, for `autotune check`.")
    stack: StackName | None = _key("The repo that the reference run used.")
    devices: Count | None = _key("How many devices the reference run used.")
    record: Text | None = _key("What `autotune record` wrote: the port is compared with it before the first trial.")

    @model_validator(mode="after")
    def _window_scores_the_curve(self) -> ReferenceSection:
        return self.model_copy(update={"take": "curve"}) if self.window else self


class Setting(Section):
    keys: dict[Text, Any] = _key("Config keys, dotted, and their values.", {})
    args: Words = _key("Arguments to add. Those of the other choices are taken out.", [])
    env: Variables = _key("Variables to set.", {})

    @property
    def size(self) -> int:
        return len(self.keys) + len(self.args) + len(self.env)


class KnobSection(Section):
    key: Text | None = _key("A dotted key of trial.config.")
    flag: Flag | None = _key("A flag of trial.command, such as --lr, or optim.lr for the word optim.lr=0.1.")
    env: Variable | None = _key("An environment variable.")
    values: dict[Any, Setting] = _key("What each choice sets, in place of key, flag or env.", {})


class LogSection(Section):
    step: Pattern | None = None
    loss: Pattern | None = None
    metric: Pattern | None = None
    overflows: Pattern | None = _key("Overflows since the previous line.")
    loss_scale: Pattern | None = None
    files: Texts = _key("Globs of files to read in place of the console.", [])


class EvaluateSection(Section):
    command: Words = Field(description="Scores a finished trial.")
    checkpoint: Text | None = _key("A glob; {checkpoint} is its newest match.")
    metric: Pattern = Field(description="Finds the score in the command's output.")


class CheckpointSection(Section):
    args: Words = Field(description="Arguments that start the trainer from your checkpoint.")
    until: Count | None = _key("The step at which such a trial ends. Needed unless there is a reference.window.")


class ResumeSection(Section):
    checkpoint: Text = Field(description="A glob inside {out}; {checkpoint} is its newest match.")
    args: Words = Field(description="Arguments that make the trainer go on from {checkpoint}.")


class TrialSection(Section):
    command: Words = Field(description="The training command. It is split as a shell would, and no shell runs it.")
    workdir: Text = _key("Where the command runs. Default: this file's folder.", ".")
    config: Text | None = _key("Your config: the starting point. It is never modified.")
    resources: dict[str, Positive] = _key("NPU, GPU or CPU, for each node. Default: a card for each rank, if any.", {})
    nodes: Count = _key("The command runs once on each of this many nodes.", 1)
    stack: StackName | None = _key("Presets knobs and log, and knows invalid combinations.")
    attach: bool = _key("Apply the knobs that nothing else binds inside the trainer's process.", False)
    emulate: Word[Chip] | None = _key("Train in this chip's documented arithmetic, on a CPU or a GPU.")
    steps: Count | None = _key("The length of a full run.")
    knobs: dict[Text, KnobSection] = _key("Where each knob's value goes.", {})
    start: dict[Text, KnobValue] = _key("Starting values that no config file holds.", {})
    env: Variables = _key("Variables for every trial.", {})
    log: LogSection = Field(default_factory=LogSection, description="Regular expressions, applied line by line.")
    wait: Word[Literal["command", "all"]] = _key("With all, a trial ends when its last process does.", "command")
    evaluate: EvaluateSection | None = _key("For a trainer that does not evaluate.")
    from_checkpoint: CheckpointSection | None = _key("Rejects recipes without replaying the start of a long run.")
    resume: ResumeSection | None = _key("Lets an interrupted trial go on from its own checkpoint. Stacks preset it.")
    cleanup: Texts = _key("Globs inside {out} to delete from losing trials.", [])
    hang_minutes: Positive | None = _key("Silence that counts as a hang. Default: judged by the run's own pace.")


class DimensionSection(Section):
    choices: list[KnobValue] | None = _key("The values to try.")
    subset_of: Annotated[list[Text] | Literal["auto"] | None, Field(union_mode="left_to_right")] = _key(
        "Names that may be added to your own list."
    )
    low: Number | None = None
    high: Number | None = None
    log: bool = _key("Search the range on a logarithmic scale.", False)
    integer: bool | None = _key("Whole numbers only. Default: if low, high and the starting value are whole.")
    relative: bool = _key("The numbers are multiples of the starting value.", False)


_ANY_FORM = BeforeValidator(_dimension, json_schema_input_type=DimensionSection | list[KnobValue] | Literal["auto"])
SpaceSection = dict[Text, Annotated[DimensionSection, _ANY_FORM]]


class BudgetSection(Section):
    trials: Count = _key("Confirmation included.", 30)
    device_hours: Positive | None = _key("Card-hours, confirmation included.")
    min_free_gb: Annotated[Number, Field(ge=0)] | None = _key("Pause while the disk has less than this.")


class ConfirmSection(Section):
    runs: Whole | None = _key("Full runs on fresh seeds. Fewer than 3 gives inconclusive.")


class TriedSection(Section):
    recipe: dict[Text, KnobValue] = _key("What differed from your config.", {})
    log: Text | None = None
    value: Annotated[float, BeforeValidator(_not_boolean)] | None = _key("The metric it reached; nan if it diverged.")


class TargetSection(Section):
    """A target file for autotune. Paths are relative to the file."""

    model_config = ConfigDict(title="autotune target")

    name: FolderName | None = _key("Names the run folder. Default: the file's name, or its folder's for target.yaml.")
    reference: ReferenceSection = Field(description="What the GPU run achieved.")
    trial: TrialSection = Field(description="How to train once.")
    search: Annotated[Any, BeforeValidator(lambda value: value, json_schema_input_type=SpaceSection | str | None)] = (
        _key("The values to try for each knob, a name from search_spaces/, or a file. Default: the stack's space.")
    )
    budget: BudgetSection = Field(default_factory=BudgetSection)
    confirm: ConfirmSection = Field(default_factory=ConfirmSection)
    sampler: Word[Literal["guided", "tpe", "random"]] = "guided"
    pruner: Word[Literal["median"]] | None = _key("A stock Optuna pruner, to work beside ours.")
    tried: list[TriedSection] = _key("Runs that you have already paid for. They steer, and never confirm.", [])
    accept: Texts = _key("Checks that do not apply to this job, by the names that their messages give.", [])


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **TargetSection.model_json_schema()}
    return json.dumps(schema, indent=1) + "\n"
