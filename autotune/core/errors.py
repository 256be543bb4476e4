"""The exception's type says whose fault it was. A diverged run is a result, not an exception."""

from __future__ import annotations


class AutotuneError(Exception):
    """A failure with a message that is fit to show as it is."""

    exit_code: int


class BadInputError(AutotuneError):
    """A file or an option is mistaken. The message names the file, the key and the fix."""

    exit_code = 2


class BrokenSetupError(AutotuneError):
    """The machines or the training command do not work, whatever the recipe."""

    exit_code = 3
