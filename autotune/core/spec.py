"""What the driver hands a worker, and what it hears back while the trial runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from autotune.core.curve import Curve
from autotune.core.events import LogPatterns
from autotune.core.layout import RunFolder
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.trial import Cost, Outcome, Plan

Chip = Literal["ascend910a", "ascend910b"]
EMULATE = "AUTOTUNE_EMULATE"  # the variable that names the chip whose arithmetic a trainer imitates
MASKS = {"NPU": "ASCEND_RT_VISIBLE_DEVICES", "GPU": "CUDA_VISIBLE_DEVICES"}  # what hides other cards from a process


@dataclass(frozen=True)
class Evaluation:
    argv: tuple[str, ...]
    metric: str  # a regular expression
    checkpoint: str | None = None  # a glob; `{checkpoint}` is its newest match


@dataclass(frozen=True)
class Request:
    """What one trial needs of the machines."""

    resources: Mapping[str, float] = field(default_factory=lambda: {"CPU": 1})  # on each node
    nodes: int = 1

    @property
    def device(self) -> str:
        return next((kind for kind in MASKS if self.resources.get(kind)), "CPU")

    @property
    def devices(self) -> float:
        """On all nodes."""
        return self.resources.get(self.device, 0) * self.nodes


@dataclass(frozen=True)
class Resumption:
    """The job that goes on from a checkpoint. `{checkpoint}` in it is that one's path inside `{out}`."""

    checkpoint: str  # a glob
    argv: tuple[str, ...]
    env: Mapping[str, str]
    files: Mapping[str, str]
    attempts: tuple[tuple[Path, Curve], ...] = ()  # the folders of the interrupted ones, newest first
    unreadable: tuple[str, ...] = ()  # checkpoints that the trainer could not load
    cost: Cost = field(default_factory=Cost)  # of the attempts
    shared_state: str | None = None  # a glob for what each save overwrites first, so that no older checkpoint fits it
    last_line: str | None = None  # a pattern for where the run ends, if a resumed trainer would go on past that


@dataclass(frozen=True)
class LaunchSpec:
    """How to start the command. The worker fills the placeholders in `argv` and `env`, while `files` are final."""

    folder: Path  # absolute, and made at the same path on every node that runs the command
    argv: tuple[str, ...]
    workdir: Path
    request: Request = field(default_factory=Request)
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # name in `folder` to text, written as UTF-8 untranslated
    config_name: str | None = None  # the one of `files` that `{config}` means
    seed: int = 0  # what `{seed}` means
    attach: Recipe | None = None  # the changes to apply inside the trainer's process; None leaves it alone
    evaluation: Evaluation | None = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # of the command and the config, with names
    inputs: tuple[Path, ...] = ()  # the target's own files, which are put back after any change
    min_free_gb: float | None = None
    closed_to: int = 0  # the permission bits that the config lacks, and that its copy's folder must lack too
    driver_host: str | None = None

    @property
    def backups(self) -> Path:
        is_comparison = self.folder == RunFolder(self.folder.parent).comparison.path
        return RunFolder(self.folder.parent if is_comparison else self.folder.parent.parent).backups


@dataclass(frozen=True)
class ReadSpec:
    """How to read the command's output."""

    patterns: LogPatterns = field(default_factory=LogPatterns)
    log_format: str | None = None  # a stack's preset; with neither this nor patterns, the format is recognised
    log_files: tuple[str, ...] = ()  # globs, which are read in place of the console
    refusals: tuple[str, ...] = ()  # regular expressions for the repo's way of refusing a recipe


@dataclass(frozen=True)
class StopSpec:
    """When to end the command, whatever its curve shows."""

    wait_for_all: bool = False  # the command is over when its last process exits, and not when its launcher does
    hang_minutes: float | None = None  # silence that counts as a hang; None judges by the run's own pace
    must_continue: bool = False  # it must go on from the user's checkpoint, into the reference's window
    needs_hooks: bool = False  # the study cannot go on unless attach sees a training step


@dataclass(frozen=True)
class TrialSpec:
    number: int
    plan: Plan
    reference: Reference
    launch: LaunchSpec
    read: ReadSpec = ReadSpec()
    stop: StopSpec = StopSpec()
    steps: int | None = None
    cleanup: tuple[str, ...] = ()
    keeps_checkpoints: bool = False  # if it is interrupted, whatever `cleanup` says
    resume: Resumption | None = None
    unevaluated: tuple[Path, Outcome] | None = None  # an earlier attempt's folder and outcome, to take over
    written_before: tuple[str, ...] = ()  # by earlier trials, outside the run folder
    runs_alone: bool = True


@dataclass(frozen=True)
class ReplaySpec:
    """The comparison with `reference.record`. It gets a trial's node and cards, but has no recipe, curve or score."""

    launch: LaunchSpec
    stop: StopSpec
    attach_request: Mapping[str, object]
    number: ClassVar[int] = -1  # An engine knows each job by a number, and trials count from 0.


JobSpec = TrialSpec | ReplaySpec


@dataclass(frozen=True)
class Progress:
    """A running trial's news since its previous `Progress`, sent a few times a second at most."""

    number: int
    step: int = 0
    steps: int | None = None
    loss: tuple[tuple[int, float], ...] = ()  # new points, thinned to a hundred or fewer
    metric: float | None = None  # the latest
    note: str = ""  # what it is doing if not training: "waiting for cards", "evaluating"
    unsupported: Mapping[str, str] = field(default_factory=dict, hash=False)  # knobs that attach cannot apply, and why


@dataclass(frozen=True)
class Ended:
    """Sent once for each trial, after its last process has gone."""

    number: int
    outcome: Outcome


@dataclass(frozen=True)
class NodeFacts:
    name: str
    resources: Mapping[str, float]
    versions: Mapping[str, str] = field(default_factory=dict)  # chip, CANN, frameworks, the trainer's git revision
    problems: tuple[str, ...] = ()  # why the target cannot run there
    warnings: tuple[str, ...] = ()  # what would make it run worse than by hand
