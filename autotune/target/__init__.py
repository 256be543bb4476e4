"""Read and validate a target file, and turn a recipe into the config, command and variables that mean it.

Nothing here knows how recipes are chosen or where trials run, and nothing here writes a file.
"""

from autotune.target.loading import load_reading, load_target
from autotune.target.references import Reading
from autotune.target.render import render_trial
from autotune.target.target import ReferenceSetup, Target

__all__ = ["Reading", "ReferenceSetup", "Target", "load_reading", "load_target", "render_trial"]
