"""The modules that a model has once in each of its repeated blocks, and the pattern that names them all."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from autotune.core.probe import Suspect

_BLOCK_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def pattern_of(path: str) -> str:
    return _BLOCK_INDEX.sub("*", path, count=1)


def repeated_modules(modules: Sequence[Suspect]) -> dict[str, list[str]]:
    """Paths by their pattern, where it stands for several modules of one class and for nothing else."""
    groups = defaultdict(list)
    for module in modules:
        groups[pattern_of(module.name)].append(module)

    def is_exact(pattern: str, group: list[Suspect]) -> bool:
        inside = tuple(f"{module.name}." for module in group)  # a star also matches dots
        matched = (module.name for module in modules if fnmatchcase(module.name, pattern))
        return len({m.module_class for m in group}) == 1 and all(f"{path}.".startswith(inside) for path in matched)

    return {p: [m.name for m in group] for p, group in groups.items() if len(group) > 1 and is_exact(p, group)}
