"""A log, a table or a tracker's file in, events or a curve out. Nothing here judges a curve."""

from autotune.logs import main_metric
from autotune.logs.files.curves import Survey, Surveyor, open_log, read_curve, survey
from autotune.logs.files.text import Log, TextLog

__all__ = ["Log", "Survey", "Surveyor", "TextLog", "main_metric", "open_log", "read_curve", "survey"]
