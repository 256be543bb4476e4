"""The short form, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable

from autotune.core.recipe import show_changes, show_value
from autotune.core.snapshot import Snapshot
from autotune.report import wording
from autotune.report.result import cautions_of, cost_of, differences_of, seed_runs

_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain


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


def _table(header: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    lines = [map(escape, header), ("---" for _ in header), *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _section(title: str, items: Iterable[str]) -> str:
    bullets = "\n".join(f"- {escape(item)}" for item in items)
    return f"**{title}**\n\n{bullets}" if bullets else ""


def summary(snapshot: Snapshot) -> str:
    reference, verdict = snapshot.problem.reference, snapshot.verdict
    parts = [f"## {wording.headline(snapshot)}: {escape(snapshot.name)}", escape(wording.summary(snapshot))]
    parts.append(escape(verdict.scope if verdict else ""))
    if changes := wording.changes(snapshot):
        rows = (
            (f"{c.action} ({c.knob})" if c.action else c.knob, *map(show_value, (c.before, c.after)), c.why)
            for c in changes
        )
        parts += [f"**{wording.changes_title(snapshot)}**", _table(("Knob", "From", "To", "Why"), rows)]
    for recipe, runs in seed_runs(snapshot).items():
        seeds = ((str(run.number), wording.seed(run), wording.ending(run, reference)) for run in runs)
        title = f"**Each seed of {escape(show_changes(recipe, snapshot.problem.start))}**"
        parts += [title, _table(("Trial", "On", "Result"), seeds)]
    if verdict and verdict.recipes and verdict.kind != "recovered":
        results = (wording.recipe_result(result, snapshot) for result in verdict.recipes)
        parts += ["**Every recipe that ran**", _table(("Recipe", "Is", "Evidence"), results)]
    parts += [
        _section("Differences from the reference", differences_of(snapshot)),
        _section("Cautions", cautions_of(snapshot)),
        _section("Ruled out", verdict.ruled_out if verdict else ()),
        _section("What to do next", verdict.next_steps if verdict else ()),
    ]
    facts = {
        "Reference": wording.goal(reference),
        "Speed": wording.speed(snapshot),
        "Search": wording.cost(cost_of(snapshot)),
    }
    parts.append("  \n".join(f"**{label}:** {escape(text)}" for label, text in facts.items() if text))
    return "\n\n".join(filter(None, parts)) + "\n"
