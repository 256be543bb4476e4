"""Measures rounding: that of the device's fp32, and that of a step in the script's own types."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from autotune_kit._nested import replaced
from autotune_kit._step.arrays import error, jitter, sample
from autotune_kit._step.framework import Framework, Function, Step, with_leaves
from autotune_kit._step.schema import MARGIN, Call, Rounding
from autotune_kit._step.tracer import CallTracer, Weights


def device_noise(framework: Framework) -> float:
    """The first Ascend 910 multiplies in fp16 whatever it is asked, and a 910B may convolve in HF32."""
    a, b = np.random.RandomState(0).randn(2, 64, 64).astype(np.float32)
    return max(error(product, a.astype(np.float64) @ b) for product in framework.products(a, b))


class _NoWeights(Weights):
    """A pass in the script's own types runs on copies, which are not to be listed."""

    def add(self, *_: Any) -> int:
        return 0


class _Sampler(CallTracer):
    """Keeps a sample of every call's input and output, to which it may first add noise."""

    def __init__(self, framework: Framework, noise: float = 0.0) -> None:
        super().__init__(_NoWeights(framework))
        self.samples: dict[Any, Any] = {}
        self._jitter = noise

    def run_call(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._sampled("input", (args, kwargs))
        return self._sampled("output", run(*args, **kwargs))

    def _sampled(self, part: str, value: Any) -> Any:
        old = new = self.framework.first_tensor(value)
        if old is None or "float" not in self.framework.type_of(old):
            return value
        if self._jitter:
            new = old * self.framework.from_numpy(jitter(old.shape, self._jitter), old)
        self.samples[part, self.keys[-1]] = sample(self.framework.to_numpy(new))
        return with_leaves(value, [old], [new])


def measure(survey: CallTracer, step: Step, arrays: Sequence[Any], noise: float) -> list[Rounding]:
    """Returns the values that are further from fp32 than a few roundings, in the order in which they are computed."""
    framework = survey.framework
    places = {(part, key): number for number, key in enumerate(survey.keys) for part in ("input", "output")}
    places.update((("gradient", key), number) for key, number in reversed(list(survey.weights.numbers.items())))

    def samples(sampler: _Sampler) -> dict[Any, Any]:
        sampler.trace(step, arrays, gradients=True)
        sizes = [[call.input and call.input.shape for call in each.calls] for each in (sampler, survey)]
        if sizes[0] != sizes[1]:  # Rounding has sent a token to another expert, and what follows cannot be compared.
            same = next((n for n, (a, b) in enumerate(zip(*sizes)) if a != b), 0)
            return {key: each for key, each in sampler.samples.items() if places.get(key, same) < same}
        found = {("gradient", key): sample(framework.to_numpy(each)) for key, each in sampler.gradients.items()}
        # An fp16 gradient overflows until a dynamic loss scale has come down.
        return {**sampler.samples, **{key: each for key, each in found.items() if np.isfinite(each).all()}}

    def errors(seen: dict[Any, Any]) -> dict[Any, float]:
        return {key: error(seen[key], exact[key]) for key in seen if key in exact and len(seen[key]) == len(exact[key])}

    exact = samples(_Sampler(framework))
    with replaced(vars(framework), "is_in_own_types", True):
        own = {key: each for key, each in errors(samples(_Sampler(framework))).items() if each > MARGIN / 4 * noise}
    expected = errors(samples(_Sampler(framework, 2 * noise))) if own else {}
    return [Rounding(key[0], places[key], own[key], max(expected.get(key, 0), noise)) for key in places if key in own]
