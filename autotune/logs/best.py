"""Tells a best score so far from the latest, by the words before it."""

from __future__ import annotations

import re

_HINT = re.compile("best|highest|lowest|max|min", re.IGNORECASE)  # spares most numbers the rest
_BEST = re.compile(
    r"(?<![a-z])(?<!new )(?:best|highest|lowest)(?![a-z]|[\w-]{0,40}(?:\.[a-z]|/\w+[./]))"  # but not in a path
    r"|(?<![a-z\d\0])(?<![\d\0] )(?:max|min)(?:imum)?(?=[ _](?!step|iter|epoch)[a-z])",
)
_VALUE = re.compile(r"\0|(?<![\w@.-])(?<!top )-?\d|\b(?:true|false|none|inf)\b")
_ABOUT_A_RECORD = re.compile(
    r"(?: so far)?(?:\W{1,3}(?:at )?(?:epoch|step|iter|model|check|result|metric)|[:\]] ?[a-z])"
)
_SCORES_A_MODEL = re.compile(r"\b(?:test(?:ing)?|evaluat(?:e|ing|ion)|load(?:ed|ing)?|using|with)\b")


def is_best_so_far(before: str) -> bool:
    """Whether the text before a number calls it the best of the run, which the latest may not be.

    A "new best" is the latest, and so is the score of "the best model" when that is being tested.
    """
    if not _HINT.search(before):
        return False
    before = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", before[-200:]).lower()
    *_, best = None, *_BEST.finditer(before)
    if best is None:
        return False
    rest = before[best.end() :]
    if re.search(r"\w.*[|;)]|\b(?:current|last|latest|now)\b", re.sub(r"\(\w*\)", "", rest)):
        return False
    if re.match(r"[ _-](?:model|checkpoint|ckpt|weights)", rest) and _SCORES_A_MODEL.search(before[: best.start()]):
        return False
    return not _VALUE.search(rest) or bool(_ABOUT_A_RECORD.match(rest))
