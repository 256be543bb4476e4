"""Text in, events out. Nothing here opens a file, starts a process or knows what a bad curve looks like."""

from autotune.logs.formats import FORMAT_NAMES
from autotune.logs.kit import kit_record, read_attach_line, read_kit_line
from autotune.logs.names import main_metric, named_mode, shown_mode
from autotune.logs.patterns import ONLY_THE_LATEST, UserPattern
from autotune.logs.reader import LogReader, describe_guesses, read_result

__all__ = [
    "FORMAT_NAMES",
    "ONLY_THE_LATEST",
    "LogReader",
    "UserPattern",
    "describe_guesses",
    "kit_record",
    "main_metric",
    "named_mode",
    "read_attach_line",
    "read_kit_line",
    "read_result",
    "shown_mode",
]
