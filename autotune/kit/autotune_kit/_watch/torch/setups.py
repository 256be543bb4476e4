"""Set-ups that keep precision or loss scaling to themselves, where a hook would do nothing or do harm."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, Callable, Iterable

import torch
from torch import nn

from autotune_kit._watch.run import Run

BY_MODULE_CLASS = {
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
    "Float16Module": "Megatron's mixed precision",
}
BY_CALL = (
    ("torch.distributed.pipelining.stage", lambda stage: stage._PipelineStageBase, "__init__", "pipeline stages"),
    ("apex.amp", lambda amp: amp, "initialize", "apex.amp"),
)


class Setups:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.engine: str | None = None  # whose loss may be scaled unseen, and whose weights may be shards
        self.is_compiled = False
        self.on_found: Callable[[], None] = lambda: None
        for module, owner, name, engine in BY_CALL:
            run.on_import(module, partial(self._watch, owner, name, engine))
        if run.request.mode == "probe":
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # the run is ended anyway, so its speed does not matter
        elif hasattr(torch, "compile"):
            run.patch(torch, "compile", self._compile)

    @property
    def hides_modules(self) -> bool:
        return self.is_compiled or self.engine is not None

    def see(self, modules: Iterable[Any]) -> None:
        classes = {kind.__name__ for module_type in set(map(type, modules)) for kind in module_type.__mro__}
        for name in classes.intersection(BY_MODULE_CLASS):
            self._found(BY_MODULE_CLASS[name])

    def report(self) -> None:
        """At an update, since a launcher that imports the script must not become the process that reports."""
        if self.engine:
            self._run.unsupported(["amp_level", "fp32_ops", "loss_scale"], f"the script uses {self.engine}")
        if self.is_compiled:
            self._run.unsupported(["fp32_ops"], "the model is compiled with torch.compile")

    def _watch(self, owner: Callable[[Any], Any], name: str, engine: str, module: Any) -> None:
        def called(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._found(engine)
            return original(*args, **kwargs)

        self._run.patch(owner(module), name, called)

    def _found(self, engine: str) -> None:
        self.engine = engine
        self.on_found()

    def _compile(self, compile: Callable[..., Any], model: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Libraries compile small functions of their own, which hide no module."""
        is_model = isinstance(getattr(model, "__self__", model), nn.Module)
        is_off = kwargs.get("disable") or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
        if not is_off and (is_model or getattr(model, "__module__", None) == "__main__"):
            self.is_compiled = True
            self.on_found()
        return compile(model, *args, **kwargs)
