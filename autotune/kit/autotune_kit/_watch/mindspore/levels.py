"""The amp level, which takes the place of the one that the script hands to `Model` or `auto_mixed_precision`."""

from __future__ import annotations

from inspect import signature
from typing import Any, Callable

import mindspore as ms
from mindspore import nn

from autotune_kit._settings import one_of
from autotune_kit._watch.run import Run
from autotune_kit.mindspore._cells import Networks, unwrapped
from autotune_kit.mindspore._precision import LEVELS, level_of, widen


class Levels:
    def __init__(self, run: Run) -> None:
        self.own = self.in_force = "O0"
        self._run, self._wanted = run, run.request.knobs.amp_level
        self.converter = ""  # the function in which the script names its level, if it has one
        one_of("amp_level", self._wanted or "O0", LEVELS)
        for module in (ms.amp, ms.train.amp):
            run.patch(module, "auto_mixed_precision", self._convert)
        for module in (ms, ms.amp, ms.train, ms.train.amp):
            if hasattr(module, "build_train_network"):
                run.patch(module, "build_train_network", self._convert)

    @property
    def choices(self) -> list[str]:
        """Casts that the script makes by other means can only be undone."""
        return list(LEVELS) if self.converter else sorted({"O0", self.own})

    def settle(self, networks: Networks) -> None:
        """Once the script has converted its networks."""
        if self.in_force == "O0" != level_of(networks):
            self.converter = ""
            self.own = self.in_force = level_of(networks)
        if self._wanted == "O0" != self.in_force:
            for network in networks.values():
                widen(unwrapped(network))
            self.in_force = "O0"

    def _convert(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature(convert).bind(*args, **kwargs)
        name = "level" if "optimizer" in call.arguments else "amp_level"
        network, own = call.arguments["network"], call.arguments.get(name, "O0")
        with self._run.guard():
            is_converted = not isinstance(network, nn.Cell) or level_of({"": network}) != "O0"
            if is_converted or (own == "O0" and self.converter):  # as for `Model` after a conversion
                is_changed = self.converter and self._wanted not in (None, self.own)
                level = "O0" if is_changed or self._wanted == "O0" else own
            else:
                level = self.in_force = self._wanted or own
                if not self.converter:  # or else this is its own call of the other one
                    self.own, self.converter = own, convert.__name__
            if level != own:
                call.arguments[name] = level
                if name == "level":  # the level also picks the default loss scale, which is another knob
                    default = ms.amp.DynamicLossScaleManager() if own == "O2" else None
                    call.arguments["kwargs"] = {"loss_scale_manager": default, **call.arguments.get("kwargs", {})}
        return convert(*call.args, **call.kwargs)
