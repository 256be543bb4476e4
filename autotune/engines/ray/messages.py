"""What the driver and the broker, the process that speaks to Ray for it, tell each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.core.spec import Ended, LaunchSpec, NodeFacts, Progress, TrialSpec
from autotune.engines.nodes import Node


@dataclass(frozen=True)
class Open:
    where: str | Node  # a cluster's address, or the machine to embed one on
    environ: Mapping[str, str]  # the driver's, which the trainers of an embedded Ray get
    patience: float  # seconds of silence after which a worker, or the cluster's head, counts as lost


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Inspect:
    launch: LaunchSpec | None


@dataclass(frozen=True)
class Members:
    """The live nodes: sent once Ray is ready, and after each change."""

    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Inspected:
    facts: tuple[NodeFacts, ...]


@dataclass(frozen=True)
class Failed:
    """The broker's last words."""

    reason: str


Order = TrialSpec | Cancel | Inspect
Report = Members | Inspected | Failed | Progress | Ended
