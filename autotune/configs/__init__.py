"""Read a user's config, follow its bases, and splice new values into its text.

Nothing here knows what a key means, and nothing here writes a file.
"""

from autotune.configs.config import Config, load, parse

__all__ = ["Config", "load", "parse"]
