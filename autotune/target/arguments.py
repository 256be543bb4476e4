"""These have moved to `autotune.commands.flags`."""

from autotune.commands.flags import fill_command, flag_groups

__all__ = ["fill_command", "flag_groups"]
