"""Finds the names beside a line's numbers: `name: 1`, `name=1`, `name 1` and `'name': 1`.

It works on a line's template, in which each number is a MARK. A log repeats a few templates, so each is parsed once.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from autotune.logs.names import PHASE_WORDS, Phase, Role, is_best_so_far, phase_of, role_of, words_of

MARK = "\0"
Slot = int | str  # which of the line's numbers, or the value itself where that is a word, such as nan

split_at_numbers = re.compile(
    r"([-\d](?:(?<![\w@.].)|(?<=(?:poch|step|iter)\d)(?=\d*\b))"  # not the digits of a name such as top1, but epoch3's
    r"(?<!\w-.)(?<![Tt]op .)(?<!\.5:.)(?<!@0\.50:.)"  # nor those of top-1, top 1 or mAP@0.5:0.95
    r"(?:(?<=\d)|\d)\d*(?:,\d\d\d(?!\d)(?<!\d:\d\d,...))*(?:\.\d*)?(?:[eE][-+]?\d+)?)",
    re.ASCII,
).split

WORD_VALUE = r"(?<![A-Za-z_])(?:-?(?i:nan|inf(?:inity)?)(?:x+|\(ind\))?|True|False|true|false)(?!(?!epoch)[A-Za-z_])"
CLOCK = re.compile(r"[\0\d](?: \0|T\d\d):\0:\0")  # after a date
_VALUE = re.compile(
    r"(?P<date>\0(?:/\0){1,2} |\0-\d\d-\d\d(?: |T\d\d:)|(?<=[IWE]\d{4}) )?\0:\0(?(date)(?::\0)?|:\0)(?:,\0)?"
    r"|(?<![\w/.=\0-])[\w/.=\0-]{1,200}[.\0](?:py|cpp|cc|ckpt|pth?|h5|hdf5|keras|pkl|safetensors)\b(?::\0)?"
    r"|(?P<remark>(?<=AP)\(\0[^()]{0,30}\))"
    r"|(?P<bar>\0%(?:\|[^|]{0,300}\||\s?[━─╸]+| (?=\0/\0 \[)))"
    rf"|(?P<value>\0|{WORD_VALUE})(?:(?: {{0,12}}/ {{0,12}}| of )(?P<total>\0))?"
    r"(?=(?P<mean>%? ?\( {0,12}\0%?\)|(?<=/\0) ?= ?\0)|(?P<unit> ?(?:ms|s|secs?|seconds|min)\b)"
    r"|(?:-\d+)?(?P<counts>epoch|batch|iter|it(?= \[)| epoch(?=[.,])| ?轮)(?![a-z]|: ?\0))?"
)
_WRAPPER = r"(?:Tensor\(shape=\[\0?\], dtype=\w+, (?:value=)?|[\w.]{0,16}(?:[Tt]ensor|array|float\d*)\(|[\[({#+'\"\s])*"
_GAP = re.compile(rf"['\"\]]?\s*(?P<separator>[:=：]|[-=]+>|\bis\b:?|\bof\b)?{_WRAPPER}$")
_WORD = r"[^\W\d][\w@/.:-]*(?<!:)(?:\(\w+\))?"
_NAME = re.compile(rf"(?<![\w@/.-])(?:{_WORD} ){{0,3}}{_WORD}(?: (?:\.\d+|\d|\([^()]{{1,16}}\)))?$")
_FILLER = re.compile(
    r"^.*\b(?:INFO|DEBUG|WARNING|at|on|in|of|for|and|with|the|is|to|after|from|by|/s|/it|/step)(?: |$)"
)
_SUBJECT = re.compile(r"(?:^|[^\w@/. -]|\0) ?([^\W\d][\w@ -]{0,40}?) (?:at|on|of|for|in|after) [^:=|,;]{1,60}[:=] *$")
_SECTION = re.compile(
    rf"(?i)(?<![\w/.-])(?:{PHASE_WORDS})(?![\w/-]|\.\w| time)(?P<ema> \(EMA\))?"
    r"|(?<![\w/.-])(?:performance|results?|metrics?)(?=[:,])|\* (?=\w)"
)
_LONGEST_LABEL = 120
_FACTORS = {"k": 1000, "K": 1000, "M": 1_000_000}


class Field(NamedTuple):
    text: str  # from the end of the field before
    name: str
    role: Role
    value: Slot
    first: int  # how many numbers come before it
    total: int | None = None  # as in `3/10`
    mean: int | None = None  # as in `0.5 (0.6)`
    phase: Phase | None = None  # by its name, or by an earlier word of the line
    section: Phase | None = None  # by an earlier word alone
    has_separator: bool = False
    is_best: bool = False
    in_bar: bool = False
    factor: int = 1  # as in `step: 2K`


def number_in(text: str) -> float:
    return float(text.replace(",", "") if "," in text else text)


def count_in(text: str | None) -> int | None:
    """The text's number, if it is a whole number that could count steps."""
    if text is None:
        return None
    if text.isdecimal() and len(text) < 16:
        return int(text)
    value = number_in(text)
    return int(value) if 0 <= value < 1e15 and value.is_integer() else None


def word_value(word: str) -> str:
    """The word as `float` reads it. Paddle prints `nanxxx`, and Windows `-nan(ind)`."""
    return {"true": "1", "false": "0"}.get(word.lower()) or word.removesuffix("(ind)").rstrip("x")


def fields_in(template: str) -> Iterator[Field]:
    section: Phase | None = None
    suffix = label = ""
    end = count = 0
    in_bar = has_measure = False
    previous = None
    for match in _VALUE.finditer(template):
        label += template[end : match.start()]
        first, end = count, match.end()
        count += match[0].count(MARK)
        if match["remark"]:
            continue
        if not match["value"]:  # a time, a file, or a progress bar, whose title names its count
            in_bar = bool(match["bar"])
            section, label = None if match["date"] else section, label if in_bar else ""
            continue
        label = label[-_LONGEST_LABEL:]
        name, has_separator = _name_in(label)
        before = template[max(0, match.start() - 200) : match.start()]
        name, role = _with_subject(name, has_separator, before)
        if not _is_value(match["value"], role, has_separator):
            label += match[0]
            continue
        if match["counts"] and role == "unknown":  # as in `3epoch`
            name, role, end = match["counts"].strip(), role_of(match["counts"]), match.end("counts")
        if has_measure and role in ("step", "epoch"):
            section, suffix, has_measure = None, "", False  # A pasted log's next record begins.
        if heading := _heading_in(label, name):
            section, suffix = heading
        has_measure |= role in ("loss", "score")
        field = Field(
            label + match["value"],
            name + suffix,
            _role_in_place(name, role, label, match),
            first if match["value"] == MARK else word_value(match["value"]),
            first,
            count - 1 if match["total"] else None,
            count if match["mean"] else None,
            phase_of(name) or section,
            section,
            has_separator,
            is_best_so_far(before) or "best" in words_of(name).split(),
            in_bar,
            _FACTORS.get(re.sub(r"\W.*", "", template[end : end + 2]), 1),
        )
        if previous:
            previous, field = _by_position(previous, field)
            yield previous
        previous, label, in_bar = field, "", False
    if previous:
        yield previous


@lru_cache(maxsize=4096)
def _name_in(label: str) -> tuple[str, bool]:
    """The name that a text ends with, and whether a colon or the like follows it."""
    gap = _GAP.search(label)
    assert gap  # The pattern also matches an empty text.
    name = _NAME.search(label[: gap.start()].removesuffix(" so far"))
    if name is None:
        return "", bool(gap["separator"])
    words = name[0].rpartition(":")[2] if not re.search(r"\d:", name[0]) else name[0]
    is_unit = name.start() == 0 and re.match(r"(?:[a-zA-Z]|ms|[KMG]i?B|\w+/\w+) ", words)  # of the previous number
    return _FILLER.sub("", words[is_unit.end() if is_unit else 0 :]), bool(gap["separator"])


def _with_subject(name: str, has_separator: bool, before: str) -> tuple[str, Role]:
    """A sentence such as `Accuracy on the test images: 54` names its number long before it."""
    role = role_of(name)
    if has_separator and (role == "unknown" or name.endswith(("images", "examples", "samples"))):
        subject = _SUBJECT.search(before[-_LONGEST_LABEL:])
        if subject and role_of(subject[1]) in ("loss", "score"):
            return _FILLER.sub("", subject[1]), role_of(subject[1])
    return name, role


def _role_in_place(name: str, role: Role, label: str, match: re.Match[str]) -> Role:
    """What stands around a number may overrule its name: `output #2`, `step: 50ms`, `cost: 3.5 s`."""
    if role == "step" and (match["unit"] or name.endswith(("(t)", "(s)")) or (match["mean"] and not match["total"])):
        return "step" if match["mean"] and "%" in match["mean"] else "other"
    if label.endswith("#") and role not in ("step", "epoch"):
        return "other"
    return "other" if match["unit"] and role in ("loss", "unknown") and "loss" not in words_of(name) else role


def _is_value(text: str, role: Role, has_separator: bool) -> bool:
    """Words such as `nan` and `True` also occur in sentences."""
    if text == MARK:
        return True
    if text[0] in "TtFf":
        return role == "overflows"
    return has_separator or role in ("loss", "score", "norm", "scale")


@lru_cache(maxsize=4096)
def _heading_in(label: str, name: str) -> tuple[Phase, str] | None:
    """A word such as `Test:` holds for the numbers after it. In `val=0.5` it is only a name."""
    *_, word = None, *_SECTION.finditer(label)
    if word is None or (word[0] == name and "=" in label[word.end() :]):
        return None
    phase = phase_of(word[0])
    if phase is None and (earlier := _heading_in(label[: word.start()], "")):
        return earlier
    return phase or "result", word["ema"] or ""


def _by_position(one: Field, other: Field) -> tuple[Field, Field]:
    """Counts with no names: `Train: 3 [40/500]`, `[3/10][40/500]`, `[3, 40]`, and the `(right/all)` after a score."""
    if one.role == "score" and other.total and re.fullmatch(r"[%, ]*\( *\0", other.text):
        return one, other._replace(role="other", total=None)
    is_unnamed = one.role == "unknown" and (not one.name or (" " not in one.name and phase_of(one.name) == "train"))
    if is_unnamed and other.total and re.fullmatch(r"\]? *\[ *\0", other.text):
        return one._replace(role="epoch"), other
    if is_unnamed and re.search(r"(?<![\w=:])\[ *\0$", one.text) and re.fullmatch(r", +\0", other.text):
        return one._replace(role="epoch"), other._replace(role="step")
    return one, other
