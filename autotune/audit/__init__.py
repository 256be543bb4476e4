"""The premises that a verdict rests on, each a short check of what was observed.

Like the search, it touches no file, clock or process, so a resumed study is audited as it was while it ran.
"""

from autotune.audit.effects import ignored_knobs, ignored_seed
from autotune.audit.facts import Facts
from autotune.audit.independence import checkpoint_read_back
from autotune.audit.lengths import why_not_continued
from autotune.audit.premises import PREMISES, audited, require_premises, warnings

__all__ = [
    "PREMISES",
    "Facts",
    "audited",
    "checkpoint_read_back",
    "ignored_knobs",
    "ignored_seed",
    "require_premises",
    "warnings",
    "why_not_continued",
]
