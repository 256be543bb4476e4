"""The text of the file that `export --hook` writes. It does what attach did, for these changes alone.

Each framework's template has the arithmetic of `autotune_kit._watch`, so that the two give the same losses.
"""

from __future__ import annotations

from collections.abc import Mapping

import jinja2

from autotune.core.attach import ATTACH_KNOBS, Observed
from autotune.export.joining import hook_text

MOST_LINES = 80
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.export", "hooks"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"ensure_ascii": False}


def hook_source(changes: Mapping[str, object], observed: Observed, remark: str | None = None) -> str:
    """`changes` are the in-process knobs that differ from the script's own values."""
    if f"{observed.framework}.py.jinja" not in _TEMPLATES.list_templates():
        summary = "Changes that bring this training back to its reference. Make this file the script's first import."
        return hook_text(observed.framework, changes, f"{summary}\n\n{remark}\n" if remark else summary)
    template = _TEMPLATES.get_template(f"{observed.framework}.py.jinja")
    text = template.render(dict.fromkeys(ATTACH_KNOBS) | dict(changes), script=observed)
    for gap in ("\n\n\n", "\n\n    ", "\n\n"):  # a recipe of many changes gives up its blank lines
        text = text.replace(gap, gap[1:]) if text.count("\n") > MOST_LINES else text
    return text
