import itertools
import random

import pytest

from autotune.core.probe import Probe, Suspect
from autotune.core.recipe import Recipe
from autotune.worker.probing import with_smallest_fix


def job(needed, offered, *, crashes=(), scale=None, kind="rounding"):
    """A job that needs some pins. Its probe offers those of `offered` that are not in force."""

    def probe_with(knobs):
        pins = set(knobs.get("fp32_ops", ()))
        probe_with.calls.append(knobs)
        if pins.intersection(crashes):
            return None
        left = [pin for pin in offered if pin not in pins]
        missing = 0 if knobs.get("amp_level") == "O1" else len(set(needed) - pins)
        suspects = (Suspect(left[0] if left else "a.py:0", 1 + missing, "", kind=kind, pins=tuple(left)),) * bool(
            missing
        )
        wanted = None if knobs.get("loss_scale") == scale else scale
        return Probe(suspects, None, wanted, tuple(each.name for each in suspects), gradient_error=missing / 10)

    probe_with.calls = []
    return probe_with


def fix_of(probe_with):
    return with_smallest_fix(probe_with(Recipe({})), probe_with).fix


@pytest.mark.parametrize("seed", range(30))
def test_the_fix_is_exactly_the_pins_that_are_needed(seed):
    draw = random.Random(seed)
    offered = draw.sample([f"a.py:{number}" for number in range(1, 9)], 4)
    needed = draw.sample(offered, draw.randint(1, 3))
    assert set(fix_of(job(needed, offered))["fp32_ops"]) == set(needed)


def test_a_right_first_pin_costs_one_probe():
    probe_with = job(["a.py:1"], ["a.py:1", "a.py:2"])
    assert (fix_of(probe_with), len(probe_with.calls)) == (Recipe({"fp32_ops": ["a.py:1"]}), 2)


def test_no_fix_is_reported_unless_the_error_was_seen_to_go():
    assert fix_of(job(["b.py:1"], ["a.py:1", "a.py:2"])) is None
    assert fix_of(job(["a.py:1"], ["a.py:1"], crashes=["a.py:1"])) is None


def test_a_pin_that_hides_the_error_from_the_probe_is_no_fix():
    results = itertools.chain([job(["a.py:1"], ["a.py:1"])(Recipe({}))], itertools.repeat(Probe((), unchecked=("it",))))
    assert fix_of(lambda _: next(results)) is None


def test_a_scale_and_a_pin_are_found_together():
    assert fix_of(job(["a.py:1"], ["a.py:1"], scale=1024)) == Recipe({"loss_scale": 1024, "fp32_ops": ["a.py:1"]})


def test_half_weights_with_no_cast_to_pin_get_autocast():
    assert fix_of(job(["b.py:1"], ["a.py:1"], kind="state")) == Recipe({"amp_level": "O1"})
