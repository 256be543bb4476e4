"""Text in, events out. Nothing here opens a file, starts a process or knows what a bad curve looks like."""

from autotune.logs.formats import FORMAT_NAMES
from autotune.logs.kit import read_kit_line
from autotune.logs.patterns import UserPattern
from autotune.logs.reader import LogReader

__all__ = ["FORMAT_NAMES", "LogReader", "UserPattern", "read_kit_line"]
