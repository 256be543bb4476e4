"""A log, a table or a tracker's file in, events or a curve out. Nothing here judges a curve."""

from autotune.sources.curves import Survey, Surveyor, names_of, open_source, read_curve, survey
from autotune.sources.source import Source
from autotune.sources.text import TextSource

__all__ = ["Source", "Survey", "Surveyor", "TextSource", "names_of", "open_source", "read_curve", "survey"]
