"""The text of the file that `export --hook` writes: the recipe's values, and the code that applied them in a trial."""

from __future__ import annotations

import json
from collections.abc import Mapping

from autotune.core.attach import Observed
from autotune.export.joining import joined, load

_SUMMARY = """Changes that bring this training back to its reference. Make this file the script's first import.

RECIPE holds the changes. The rest is the code that applied them when they were confirmed, and needs no editing.
"""


def hook_source(knobs: Mapping[str, object], observed: Observed, remark: str | None = None) -> str:
    """The calls at the end are those that `autotune_kit._apply.apply_knobs` makes in a trial."""
    table = load(f"{observed.framework}.__init__")["FILES"]
    functions = load("knobs")["Knobs"](**knobs).functions_among(table)
    values = "".join(f"    {json.dumps(knob)}: {_literal(value)},\n" for knob, value in knobs.items())
    calls = "PATCHER = Patcher()\n" + "".join(f"{name}(PATCHER, Knobs(**RECIPE))\n" for _, name in functions)
    files = ["knobs", "patcher", *(f"{observed.framework}.{file}" for file, _ in functions)]
    docstring = f"{_SUMMARY}{remark}\n" if remark else _SUMMARY
    return joined(files, docstring, f"RECIPE = {{\n{values}}}\n", calls, used=calls)


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return "[\n" + "".join(f"        {_literal(item)},\n" for item in value) + "    ]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
