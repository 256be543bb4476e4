"""The description of a script's first updates, and of their replay. `autotune.compare` reads both.

Every field that format 1 lacks has a default.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import reduce
from operator import mul
from typing import Any, List, Sequence, Union

FORMAT = 2
HEADER = "autotune"  # the archive's one member that is JSON, as bytes
MARGIN = 16  # An error counts once it is this many times the rounding noise.
LEAST_TOLERANCE = 5e-5  # Two correct fp32 kernels may differ by this much in a long sum.
FACTORS = (1.0, -(2.0**-10), 2.0**14)  # The first three updates get the same gradients, times these.

Setting = Union[bool, int, float, str, List[int]]


def size_of(shape: Sequence[int]) -> int:
    return reduce(mul, shape, 1)


class Shaped:
    shape: list[int]

    @property
    def size(self) -> int:
        return size_of(self.shape)


@dataclass
class StoredTensor(Shaped):
    shape: list[int]
    array: str | None = None  # its name in the archive, unless there was no room


@dataclass
class Summary(Shaped):
    """One tensor of a script's own first batch."""

    shape: list[int]
    is_float: bool
    low: float
    high: float
    mean: float
    spread: float
    mean_error: float  # standard errors, from how much the samples differ
    spread_error: float

    def is_transposed(self, other: Summary) -> bool:
        """Whether one of the two has time first, and the samples second."""
        return len(self.shape) > 1 and self.shape[1::-1] == other.shape[:2] != self.shape[:2]


@dataclass
class Input:
    name: str
    own: Summary
    array: str | None = None


@dataclass
class Call:
    """One call of a leaf module, or of a function that could have been one."""

    path: str  # for a function, the module that called it
    name: str
    family: str
    is_module: bool
    settings: dict[str, Setting]
    weights: list[int]
    library: str = ""  # of a module's class, such as mindspore.nn or mindspore.mint, whose defaults differ
    shares_input_with: int | None = None  # the first call with weights that took this very input, as v takes q's
    after_random: bool = False
    dropped: list[float] = field(default_factory=list)
    input: StoredTensor | None = None
    output: StoredTensor | None = None
    labels: StoredTensor | None = None
    statistics: list[StoredTensor] = field(default_factory=list)  # running mean and variance, before and after
    line: str | None = None  # that calls it
    made_at: str | None = None  # the line that constructs its module


@dataclass
class Weight(Shaped):
    path: str
    name: str
    shape: list[int]
    trainable: bool
    position: int  # how many calls came before its first use
    mean: float
    spread: float
    array: str | None = None
    gradient: str | None = None  # a sample
    gradient_norm: float = 0.0
    group: int | None = None
    moves: list[float] = field(default_factory=list)  # under the trial updates of `optimizers`
    dtype: str = ""  # in which the script keeps it
    is_loaded: bool = False  # from a checkpoint


@dataclass
class Group:
    """Weights that one optimizer treats alike."""

    optimizer: str
    settings: dict[str, bool | float]
    steps: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    read_ahead: bool = False
    is_assumed: bool = False  # that the scheduler is stepped once an epoch, which was too long to wait for
    length: int | None = None  # of the run, in updates
    has_scheduler: bool = False
    line: str | None = None  # that constructs the optimizer
    step_line: str | None = None
    # The norm of all the optimizer's gradients under each of FACTORS. It is negative if they point against the first.
    norms: list[float] = field(default_factory=list)


@dataclass
class Rounding:
    """The relative error of one value, when the step runs in the script's own type and not in fp32."""

    part: str  # "input", "output" or "gradient"
    number: int  # of the call, or of the weight
    error: float
    expected: float  # from rounding alone


@dataclass
class Side:
    """The first backward pass of a script, with its optimizers. `later` has its other passes."""

    framework: str
    exact: bool  # the arithmetic was true fp32
    processes: int
    format: int = FORMAT
    batch_size: int = 0
    samples: int = 0  # of the batch, that were used
    accumulation: int = 1
    shape_varies: bool = False
    has_other_losses: bool = False  # with backward passes of their own, which are not replayed
    loss: float | None = None
    inputs: list[Input] = field(default_factory=list)
    first_layer_input: Summary | None = None
    calls: list[Call] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    later: list[Side] = field(default_factory=list)
    role: str = "training"  # or "evaluation", or "teacher" for any model that runs beside each step and is not trained
    moments: dict[str, list[float]] = field(default_factory=dict)  # see `batch.Moments`
    buffers: dict[str, str | None] = field(default_factory=dict)  # by path, the name in the archive
    printed: str | None = None  # from the start of the evaluation until the training went on, if that was seen
    scored: list[float] = field(default_factory=list)  # the number of samples, and the extremes of their outputs
    scores_latest: bool = True  # the evaluation runs on the weights that are trained, and not on an average
    seen_share: float | None = None  # of the evaluation's first batch, that is samples which the script trained on
    left_in_eval: list[int] | None = None  # the calls that no longer train in the step after an evaluation, if seen
    trained: list[int] = field(default_factory=list)  # the sizes of `Step.weights`
    line: str | None = None  # that starts the pass
    noise: float | None = None  # the relative error of the arithmetic, as measured
    numbers: list[float] = field(default_factory=list)  # that the step takes beside its tensors
    varying: list[int] = field(default_factory=list)  # which of those change between steps, as mixup's weight does
    loss_varies: bool = False  # in its form, as with mixup on some batches only
    label_count: float | None = None  # that the script divides its loss by
    types: dict[str, str] = field(default_factory=dict)  # of "activations", "gradients" and each buffer
    rounding: list[Rounding] = field(default_factory=list)
    ranks_differ: dict[str, str] = field(default_factory=dict)  # in what, with the first weight that shows it
    was_cut: bool = True  # the script did not run to its end
    unchecked: dict[str, str] = field(default_factory=dict)  # by part, what kept it from being examined
    is_unsharded: bool = False

    @property
    def tolerance(self) -> float:
        return max(MARGIN * (self.noise or 0), LEAST_TOLERANCE) if self.exact or self.noise else 1e-2

    @property
    def left_out(self) -> int:
        """Calls whose values or weights there was no room for."""
        return sum(
            (call.output is not None and not call.output.array)
            or any(not self.weights[number].array for number in call.weights)
            for call in self.calls
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def parse_side(text: bytes) -> Any:
    """Builds a recording's header, which `autotune.compare` has checked. Its fields tell each object's class."""

    def build(fields: dict[str, Any]) -> Any:
        for kind in (StoredTensor, Summary, Input, Call, Weight, Group, Rounding, Side):
            with suppress(TypeError):
                return kind(**fields)
        return fields

    return json.loads(text, object_hook=build)


@dataclass
class Difference:
    """Where the replay left the reference. `kind` is that of the finding, or `unchecked`."""

    kind: str
    port: int | None  # calls
    reference: int | None
    error: float | None = None  # relative; None if the shapes differ
    ratio: float | None = None  # of the sizes, the port's over the reference's
    after: int | None = None  # the port's last call that agreed
    reordered: bool = False  # the same values, in another order
    seen_at: int = 0  # the port's call at which it showed
    is_finite: bool = True


@dataclass
class Replay:
    """What was seen in one pass of the port, by the positions of calls and weights on each side."""

    port: Side
    partner: int  # the reference's pass: 0 for its first, and then those of `later`
    fed: list[int | None]  # for each input, the reference's that took its place
    pairs: list[tuple[int, int]]
    sources: list[list[int]]  # for each weight, the reference's that it was loaded from
    parts: list[int]  # and how many of the port's share that one
    differences: list[Difference]
    before_loss: Difference | None  # after the last layer with weights; it counts if the loss differs
    uncompared: list[int]  # paired calls with weights whose outputs could not be compared
    loss_calls_agree: bool | None
    own_weights: dict[int, str]  # how the port's own stand to the reference's: equal, reordered, similar or unrelated
    own_batch: dict[int, str] | None  # if it has the reference's samples: by input, the part that differs
    unequal: dict[int, str]  # and each input that differs at all, with how, unless it may be a random draw
    labels_differ: bool  # as a loss function takes them, on the reference's batch
    gradients: dict[int, list[float]]  # by weight: mean squares of the port's and the reference's, and their product
