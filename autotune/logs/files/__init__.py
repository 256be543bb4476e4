"""A log, a table or a tracker's file in, events or a curve out. Nothing here judges a curve."""

from autotune.logs.files.curves import Survey, Surveyor, open_log, read_curve, survey
from autotune.logs.files.text import Log

__all__ = ["Log", "Survey", "Surveyor", "open_log", "read_curve", "survey"]
