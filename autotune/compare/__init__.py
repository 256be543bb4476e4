"""`autotune record` and `autotune compare`: starts the commands, checks the recording, and words the findings.

The arrays are compared inside the trainer, by `autotune_kit._compare`. Nothing here imports a framework.
"""

# ruff: noqa: E402
import autotune_kit

from autotune.core.layout import KIT

# An exported kit beside the user's script may hide ours, and has no `_step`.
autotune_kit.__path__.append(str(KIT / "autotune_kit"))

from autotune.compare.commands import compare, findings_of, record, replay_request
from autotune.compare.judge import extent
from autotune.compare.recording import digest_of, read_recording

__all__ = ["compare", "digest_of", "extent", "findings_of", "read_recording", "record", "replay_request"]
