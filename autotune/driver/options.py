"""How a study is run, as against what it looks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.spec import MASKS
from autotune.engines import open_engine, require_valid_choice
from autotune.engines.devices import this_machine
from autotune.target import Target

EngineName = Literal["ray", "local"]

_LARGEST_SEED = 2**31 - 2**16  # frameworks take 32 bits, and trials count up from this one


@dataclass(frozen=True)
class Options:
    out: Path | None = None
    parallel: int | None = None
    seed: int | None = None
    engine: EngineName = "ray"
    address: str | None = None
    resources: Mapping[str, float] | None = None
    storage: str | None = None

    def __post_init__(self) -> None:
        require_valid_choice(self.engine, self.address, self.resources)
        if self.parallel is not None and self.parallel < 1:
            raise BadInputError(f"--parallel {self.parallel}: give 1 or more.")
        if self.seed is not None and not 0 <= self.seed <= _LARGEST_SEED:
            raise BadInputError(f"--seed {self.seed}: give a number from 0 to {_LARGEST_SEED}.")

    def folder(self, target: Target) -> RunFolder:
        return RunFolder((self.out or Path("runs", target.name)).expanduser().resolve())

    def default_device(self) -> str:
        """The kind of card that the machines have, or else "CPU"."""
        if self.address:
            with open_engine(self.engine, address=self.address) as engine:
                offers = [node.resources for node in engine.inspect(None)]
        else:
            offers = [this_machine(self.resources).resources]
        return next((kind for kind in MASKS if any(offer.get(kind) for offer in offers)), "CPU")

    def declared_resources(self, target: Target) -> Mapping[str, float] | None:
        """Cores can be shared, so trials that need no card get as many CPUs as `--parallel` takes."""
        if self.parallel and not self.address and target.request.device == "CPU":
            return {"CPU": self.parallel * target.request.devices, **(self.resources or {})}
        return self.resources


def chooses_cards(target: Target) -> bool:
    """Whether it gives `trial.resources`, or sets a mask of its own, which a granted card would override."""
    return target.states_resources or any(mask in target.job.env for mask in MASKS.values())
