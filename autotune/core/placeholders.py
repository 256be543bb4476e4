"""`{name}` in a command, a glob or a knob's value."""

from __future__ import annotations

import re
from collections.abc import Mapping

PLACEHOLDERS = ("config", "dir", "out", "devices", "port", "seed", "node_rank", "master_addr", "checkpoint")
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}")  # `${NAME}` belongs to the user's own shell


def fill(text: str, values: Mapping[str, object]) -> str:
    """Fills them in one pass, so that a value is never read as a placeholder. Other braces stay as they are."""
    return PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), text)
