"""The short form, for a pull request."""

from __future__ import annotations

import re

from autotune.core.snapshot import Snapshot
from autotune.report import wording

_MARKUP = re.compile(r"[\\`*\[\]<&|~$]|(?<!-)>|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain


def escape(text: str) -> str:
    """Code in backticks stays code, unless it holds what could end a table's cell or begin HTML."""
    parts = wording.code_spans(" ".join(text.split()))
    return "".join(
        f"`{part}`" if i % 2 and not re.search("[|<]", part) else _MARKUP.sub(r"\\\g<0>", part)
        for i, part in enumerate(parts)
    )


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def summary(snapshot: Snapshot) -> str:
    parts = [f"## {wording.headline(snapshot)}: {escape(snapshot.name)}", escape(wording.summary(snapshot))]
    changes = [f"{wording.change(change)}. {change.why}" for change in wording.changes(snapshot)]
    for label, lines in ({wording.changes_title(snapshot): changes} | wording.findings(snapshot)).items():
        if len(lines) == 1:
            parts.append(f"**{label}:** {escape(lines[0])}")
        elif lines:
            parts += [f"**{label}:**", "\n".join(f"- {escape(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"
