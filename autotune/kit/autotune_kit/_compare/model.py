"""What one side's first update is described by. `autotune.compare` loads this file too, so it imports no other."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from functools import reduce
from operator import mul
from typing import Any

FORMAT = 1
HEADER = "autotune"  # the archive's one member that is JSON, as bytes


class Shaped:
    shape: list[int]

    @property
    def size(self) -> int:
        return reduce(mul, self.shape, 1)


@dataclass
class Value(Shaped):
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
    settings: dict[str, bool | int | float | str | list[int]]
    weights: list[int]
    library: str = ""  # of a module's class, such as mindspore.nn or mindspore.mint, whose defaults differ
    shares_input_with: int | None = None  # the first call with weights that took this very input, as v takes q's
    after_random: bool = False
    dropped: list[float] = field(default_factory=list)
    input: Value | None = None
    output: Value | None = None
    labels: Value | None = None
    statistics: list[Value] = field(default_factory=list)  # running mean and variance, before and after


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


@dataclass
class Side:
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

    @classmethod
    def from_json(cls, text: bytes) -> Side:
        side = cls(**json.loads(text))
        fields: Any = side
        side.inputs = [Input(**{**each, "own": Summary(**each["own"])}) for each in fields.inputs]
        side.calls = [_call(each) for each in fields.calls]
        side.weights = [Weight(**each) for each in fields.weights]
        side.groups = [Group(**each) for each in fields.groups]
        return side


def _call(fields: dict[str, Any]) -> Call:
    values = {name: fields[name] and Value(**fields[name]) for name in ("input", "output", "labels")}
    return Call(**{**fields, **values, "statistics": [Value(**each) for each in fields["statistics"]]})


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


@dataclass
class Replay:
    """What was seen on the port, by the positions of calls and weights on each side."""

    port: Side
    fed: list[int | None]  # for each input, the reference's that took its place
    pairs: list[tuple[int, int]]
    sources: list[list[int]]  # for each weight, the reference's that it was loaded from
    parts: list[int]  # and how many of the port's share that one
    differences: list[Difference]
    before_loss: Difference | None  # after the last layer with weights; it counts if the loss differs
    compared: int  # pairs with weights whose outputs were compared
    loss_calls_agree: bool | None
    gradients: dict[int, list[float]]  # by weight: mean squares of the port's and the reference's, and their product
