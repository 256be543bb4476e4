"""The facts of a trial. They never say whether it passed, since the tolerance can change after it has ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from statistics import median

from autotune.core.attach import AttachReport
from autotune.core.curve import Curve
from autotune.core.findings import BEHIND_REFERENCE, PRECISION_ERROR, STOCK_PRUNER, Finding
from autotune.core.probe import Probe
from autotune.core.recipe import Recipe


class Purpose(str, Enum):
    BASELINE = "baseline"  # the user's own config
    REMEDY = "remedy"  # the change that a symptom suggests
    CONTROL = "control"  # the safest precision
    EXPLORE = "explore"  # an Optuna sampler's choice
    SHRINK = "shrink"
    CONFIRM = "confirm"
    TRIED = "tried"  # paid for by the user before the study


class Ending(str, Enum):
    FINISHED = "finished"
    DIVERGED = "diverged"  # stopped on a finding, or the trainer gave up on its own arithmetic
    CUT_SHORT = "cut-short"  # reached the step at which it was meant to end
    CANCELLED = "cancelled"
    INVALID = "invalid"  # the trainer cannot run this recipe
    INFRASTRUCTURE = "infrastructure"  # says nothing of the recipe, and is not counted among the budget's trials


TRAINED = (Ending.FINISHED, Ending.DIVERGED, Ending.CUT_SHORT)  # the endings that show how a recipe trains
NEEDED_PATTERNS = ("metric", "loss", "step")  # of `trial.log`; the others may rightly never match


class Fault(str, Enum):
    """Why a trial was invalid, was cancelled or met broken infrastructure."""

    REFUSED = "refused"  # invalid: a combination that the repo forbids
    CRASH = "crash"  # invalid: a failure that we cannot sort
    OUT_OF_MEMORY = "out-of-memory"  # invalid
    BUSY = "busy"  # a card or a port
    HARDWARE = "hardware"
    HANG = "hang"
    LOST = "lost"  # its worker or node died, or something killed it
    DISK_FULL = "disk-full"
    SETUP = "setup"  # no retry can help
    EVALUATION = "evaluation"  # it trained to the end, but `trial.evaluate` kept failing or was interrupted
    CHECKPOINT = "checkpoint"  # it could not go on from the checkpoint of its interrupted attempt
    SHARED_FILE = "shared-file"  # another trial ran beside it, and wrote a checkpoint that it may have read
    INTERRUPTED = "interrupted"  # the driver ended first
    USER = "user"  # cancelled from outside, as the dashboard can


@dataclass(frozen=True)
class Cost:
    steps: int = 0  # trained
    seconds: float = 0.0
    devices: float = 0.0  # on all nodes
    step_seconds: float | None = None  # a typical step, start-up and compilation aside

    @property
    def device_hours(self) -> float:
        return self.seconds * self.devices / 3600


@dataclass(frozen=True)
class FileUse:
    """Files outside the run folder, by absolute path."""

    written: tuple[str, ...] = ()
    read: tuple[str, ...] = ()  # of those that earlier trials wrote
    read_first: tuple[str, ...] = ()  # of those, the ones that it read before writing them, while it ran alone
    shared: tuple[str, ...] = ()  # checkpoints and results that another trial wrote, and that were read while it ran
    older: tuple[str, ...] = ()  # weights and results from before the study that it read, but was not given
    leftover: str | None = None  # one of those that it treated as its own checkpoint
    skipped: str | None = None  # the line of its log which says that a file made it resume or skip some training
    restored: tuple[str, ...] = ()  # sentences on the user's files that its node put back


@dataclass(frozen=True)
class Plan:
    """What a trial is to run, and why."""

    recipe: Recipe
    seed: int | None  # None leaves the user's seed as it is
    purpose: Purpose
    why: str  # in a user's words
    until: int | None = None  # end the run at this step
    from_checkpoint: bool = False
    probe: bool = False  # ask the kit for its ranking
    stop_if_behind: bool = True  # whether trailing the reference's curves may end it
    most_error: float | None = None  # a probed error above this ends it, if the probe also has a fix


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    metric: float | None = None  # the score under `reference.take`; only a finished trial has one
    findings: tuple[Finding, ...] = ()  # the one that stopped a diverged trial comes first
    cost: Cost = field(default_factory=Cost)
    curve: Curve = field(default_factory=Curve)
    fault: Fault | None = None
    detail: str = ""  # one line on the fault, or on why a finished run has no score
    log_tail: str = ""  # kept for a fault or a stop, or when a pattern never matched
    unmatched: tuple[str, ...] = ()  # keys of `trial.log` whose pattern never matched
    probe: Probe | None = None
    nodes: tuple[str, ...] = ()
    inherited: bool = False  # it evaluated or continued an earlier trial's training, and includes that cost
    checkpoint: str | None = None  # the one in `{out}` that it went on from
    attach: AttachReport | None = None  # under `trial.attach`
    files: FileUse = field(default_factory=FileUse)
    counts_steps: bool = True  # False where the curve's steps are only the numbers of its records
    reading: str = ""  # what was taken for the loss and the metric, where only their names told
    stages: int = 1  # how often its log counted steps from the start
    saved: tuple[str, ...] = ()  # the checkpoints of a full confirming run, newest first

    @property
    def is_unread(self) -> bool:
        """A full run in whose log no metric was found. One that printed NaN was read."""
        return self.ending is Ending.FINISHED and self.metric is None and not (self.curve.metric or self.detail)

    @property
    def broke(self) -> bool:
        """Whether it was stopped on a symptom of its own, and not on a forecast."""
        forecasts = (BEHIND_REFERENCE, STOCK_PRUNER, PRECISION_ERROR)
        return self.ending is Ending.DIVERGED and not any(finding.kind in forecasts for finding in self.findings[:1])

    @property
    def missing_patterns(self) -> list[str]:
        return [key for key in self.unmatched if key in NEEDED_PATTERNS]

    @property
    def reason(self) -> str:
        """Why the trial did not finish; empty if it did."""
        return self.findings[0].evidence if self.ending is Ending.DIVERGED and self.findings else self.detail


@dataclass(frozen=True)
class Trial:
    number: int  # Optuna's, and its folder's; the user's `tried` runs count down from -1
    plan: Plan
    outcome: Outcome | None = None  # None while it runs


History = tuple[Trial, ...]  # in order of start, the user's `tried` runs first


def step_seconds_of(history: History, recipe: Recipe) -> float | None:
    """A typical step of this recipe, over the trials that measured one."""
    measured = [t.outcome.cost.step_seconds for t in history if t.outcome and t.plan.recipe == recipe]
    known = [seconds for seconds in measured if seconds]
    return median(known) if known else None


def is_timed_well(history: History, recipe: Recipe) -> bool:
    """Whether the recipe has run for half a minute. The first steps warm caches, and other work comes and goes."""
    costs = (t.outcome.cost for t in history if t.outcome and t.plan.recipe == recipe)
    return sum(cost.steps * (cost.step_seconds or 0) for cost in costs) >= 30
