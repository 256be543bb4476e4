"""The language in which a log format is declared.

A rule is a regular expression for one print statement. It starts with plain text, which makes it quick to look
for, never matches a line break, and bounds every repeat, so its cost is linear in the length of a line.

A space stands for any padding or none, and `<field>` for a number:

    <loss> <scale>        the training loss and the loss scale
    <overflows>           a count, True or False; `<overflow>` is no text at all, and counts one
    <epoch> <epochs>      which epoch, of how many
    <step> <per_epoch>    which step, of how many in an epoch; without <epoch>, the step of the whole run
    <total>               the steps of a full run
    <lapse>               milliseconds since the previous <lapse>
    <n>                   a number that we have no use for

Evaluation results are the group `pairs` (names and values), or `name` and `<value>`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

Fields = Mapping[str, str | None]

NUMBER = (
    r"[-+]?(?:(?:\d{1,310}(?:\.\d{0,50})?|\.\d{1,50})(?:[eE][-+]?\d{1,3})?(?!\.?\d)"  # never part of a number
    r"|(?i:nan|inf(?:inity)?)(?!(?!epoch)[a-z]))"  # nor of a word, unless a lost line break joined them
)
_COUNT = r"\d{1,12}(?!\d)"
_PADDING = r"[\x20\t\xa0]{0,60}"
_FIELDS = {
    **{name: f"(?P<{name}>{NUMBER})" for name in ("loss", "scale", "value", "lapse", "fraction")},
    **{name: f"(?P<{name}>{_COUNT})" for name in ("epoch", "epochs", "step", "per_epoch", "total", "bar")},
    "overflows": f"(?P<overflows>True|False|{_COUNT})",
    "overflow": "(?P<overflows>)",
    "n": NUMBER,
}
NAME = r"[^\W\d][\w@/.()-]{0,80}(?:\x20(?:\.\d\d?|\([A-Z]\))(?=:))?"  # of a metric, such as `coco/AP .5`
WRAPPER = r"(?:Tensor\([^\n)]{0,50}?value= |[\w.]{1,16}\()?\[? "  # a number's repr in NumPy, MindSpore or PyTorch


def _compile(pattern: str) -> re.Pattern[str]:
    padded = pattern.replace(" ", _PADDING)
    return re.compile(re.sub(r"(?<!\?P)<(\w+)>", lambda field: _FIELDS[field[1]], padded))


@dataclass(frozen=True, eq=False)
class Rule:
    pattern: str
    counts_from: int = 1  # the number of the first epoch, and of an epoch's first step
    epoch_mean: bool = False  # its loss counts only in a log that has no step lines
    header: bool = False  # states a length once, before training
    weak: bool = False  # too plain to be trusted until a training line has shown the format
    anywhere: bool = False  # printed by a library, under any trainer
    gave_up: str | None = None  # the kind of finding that this line amounts to

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return _compile(self.pattern)

    @cached_property
    def clue(self) -> str:
        """The word that every match starts with. Looking for it is far cheaper than compiling or matching."""
        word = re.match(r"\w+(?![?*{])", self.pattern)
        return word[0] if word else ""

    @cached_property
    def trains(self) -> bool:
        return "<loss>" in self.pattern

    @cached_property
    def evaluates(self) -> bool:
        return "?P<pairs>" in self.pattern or "?P<name>" in self.pattern

    @cached_property
    def is_telling(self) -> bool:
        """Whether a match says which format a log is in."""
        return not self.header and "<bar>" not in self.pattern


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    rules: tuple[Rule, ...]
    prints_overflows: bool = False  # so that a log which reports none had none
    wraps: str | None = None  # a format whose logs go by this one's name once they hold a line of this one


_PAIR = _compile(
    rf"(?<!\w)(?P<name>{NAME}(?:\x20[^\W\d]\w{{0,30}}){{0,3}})(?:['\"]? [:=]|\x20) ['\"]?"
    + WRAPPER
    + r"<value>(?: \( (?P<mean><n>)\))?"
)
_NOT_A_RESULT = re.compile(
    r"^(?:loss|epoch|step|eta|memory|lr|speed)$|^(?:train|num_|best)|(?:^|[ _/]|run)time$"
    r"|_(?:per_second|cost|copypaste)$|^eval_(?:samples|steps|num_tokens)$|^(?:global_step|max_steps)",
    re.IGNORECASE,
)


def results_in(fields: Fields) -> Iterator[tuple[str, float]]:
    """The evaluation results of one record. Of `batch (mean)`, the mean is the result."""
    name, value = fields.get("name"), fields.get("value")
    found = [(name, value)] if name and value else []
    found += [(pair["name"], pair["mean"] or pair["value"]) for pair in _PAIR.finditer(fields.get("pairs") or "")]
    suffix = fields.get("suffix")
    for name, value in found:
        if not _NOT_A_RESULT.search(name):
            yield f"{name} {suffix}" if suffix else name, float(value)
