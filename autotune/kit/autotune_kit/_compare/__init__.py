"""Records a script's first update, or replays a recorded one on it, for `autotune record` and `autotune compare`.

Each framework's hooks turn the first training step into a function of the batch (`framework.Step`), which a session
calls as often as it needs to. Only what needs the arrays happens here: `autotune.compare` judges and words the result.
No update of the script is ever applied.
"""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from autotune_kit._frameworks import FRAMEWORKS
from autotune_kit._watch.run import Run


def install(run: Run) -> None:
    for name in FRAMEWORKS:
        run.on_import(name, partial(_hook, run))


def _hook(run: Run, framework: Any) -> None:
    from autotune_kit._compare.process import session_of  # it imports NumPy, which a launcher may lack

    import_module(f"{__name__}.{framework.__name__}").Hooks(run, session_of(run))
