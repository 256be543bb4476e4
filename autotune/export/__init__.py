"""A recipe as best.yaml, a patch, a command line, a hook file or a copy of the kit, and the writing of them.

An `Export` is stored with its study, so it holds no secret, and may be read after its project has moved.
"""

from autotune.export.command import command_for, command_line, in_process, kit_variables
from autotune.export.config import best_text, config_patch
from autotune.export.recipe import build_export, open_export, require_own_config
from autotune.export.source import holds_all, own_pins, source_patch, trainer_knobs
from autotune.export.write import apply, put_kit, write_best, write_hook

__all__ = [
    "apply",
    "best_text",
    "build_export",
    "command_for",
    "command_line",
    "config_patch",
    "holds_all",
    "in_process",
    "kit_variables",
    "open_export",
    "own_pins",
    "put_kit",
    "require_own_config",
    "source_patch",
    "trainer_knobs",
    "write_best",
    "write_hook",
]
