"""`autotune record` and `autotune compare`: starts the commands, checks the recording, and words the findings.

The arrays are compared inside the trainer, by `autotune_kit._compare`. Nothing here imports a framework.
"""

# ruff: noqa: E402
import sys
from importlib.util import module_from_spec, spec_from_file_location

from autotune.core.layout import KIT

# The schema is loaded from our own kit, as a copy of another version beside the user's script may hide that.
_spec = spec_from_file_location("autotune_kit._step.schema", KIT / "autotune_kit" / "_step" / "schema.py")
if _spec and _spec.loader and _spec.name not in sys.modules:
    _spec.loader.exec_module(sys.modules.setdefault(_spec.name, module_from_spec(_spec)))

from autotune.compare.commands import compare, digest_of, findings_of, read_recording, record, replay_request
from autotune.compare.judge import extent

__all__ = ["compare", "digest_of", "extent", "findings_of", "read_recording", "record", "replay_request"]
