"""What a stack is handed, and what it hands back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.configs import Config


@dataclass(frozen=True)
class Job:
    """One training job as the user wrote it. A reference's has no command."""

    config: Config | None = None
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    devices: float = 1  # on all nodes
    workdir: Path = field(default_factory=Path)
    keeps_resume: bool = False  # its trials are meant to begin at the checkpoint that it resumes from


@dataclass(frozen=True)
class Edits:
    keys: Mapping[str, object]  # dotted config keys; a value may hold `{out}`
    argv: tuple[str, ...]  # the whole new command
    env: Mapping[str, str]  # only the variables to set
    notes: tuple[str, ...] = ()  # what the user would not expect, such as a resume that was turned off
