"""Read and validate a target file, and turn a recipe into the config, command and variables that mean it.

Nothing here knows how recipes are chosen or where trials run, and nothing here writes a file.
"""

from autotune.target.loading import load_log_spec, load_target
from autotune.target.render import render_baseline, render_trial
from autotune.target.spaces import with_observed
from autotune.target.target import Target

__all__ = ["Target", "load_log_spec", "load_target", "render_baseline", "render_trial", "with_observed"]
