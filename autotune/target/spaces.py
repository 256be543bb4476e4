"""The search space: written in the target, kept in a file, or one of the named ones."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.configs.tree import Steps
from autotune.core.layout import bundled
from autotune.core.recipe import FP32_OPS, LR, LR_FACTOR, OVERFLOW_MODE, SEED, SWITCHES, Value, number, show_value
from autotune.core.space import Choices, Dimension, Range, Subset
from autotune.core.spec import NodeFacts
from autotune.stacks import Stack
from autotune.target.bindings import Wiring, same
from autotune.target.check_bindings import check_value, listed_values, require_knob, why_unreachable
from autotune.target.located_yaml import LocatedYaml, suggest
from autotune.target.schema import DimensionSection, SpaceSection
from autotune.target.target import Target


@dataclass(frozen=True)
class WrittenSpace:
    source: LocatedYaml
    at: Steps
    dimensions: Mapping[str, DimensionSection]
    is_menu: bool = False  # a named space offers more than any one job can set

    @property
    def lists(self) -> set[str]:
        return {
            knob
            for knob, section in self.dimensions.items()
            if section.subset_of is not None or any(isinstance(choice, tuple) for choice in section.choices or ())
        }


def find_space(source: LocatedYaml, search: object, stack: Stack | None, *, attach: bool) -> WrittenSpace:
    if search is not None and not isinstance(search, str):
        return WrittenSpace(source, ("search",), source.validated(SpaceSection, search, ("search",)))
    named = {path.stem: path for path in sorted(bundled("search_spaces").glob("*.yaml"))}
    if search is None:
        if stack is None and not attach:
            raise source.error(("search",), f"is missing. List the values to try, or name one of {', '.join(named)}.")
        if stack is None:
            return WrittenSpace(source, ("search",), {}, is_menu=True)
        return _from_file(LocatedYaml(named[stack.name]), is_menu=True)
    if os.path.isfile(source.locate(search)):  # noqa: PTH113
        return _from_file(LocatedYaml(source.locate(search)), is_menu=False)
    name = search.removeprefix("search_spaces/").removesuffix(".yaml")
    if name not in named:
        raise source.error(("search",), f"'{search}' is neither a file nor a named space. {suggest(name, named)}")
    return _from_file(LocatedYaml(named[name]), is_menu=True)


def _from_file(source: LocatedYaml, *, is_menu: bool) -> WrittenSpace:
    wrapped = isinstance(source.data, dict) and list(source.data) == ["search"]
    at, data = (("search",), source.data["search"]) if wrapped else ((), source.data)
    return WrittenSpace(source, at, source.validated(SpaceSection, data, at), is_menu)


def default_space(
    target: LocatedYaml, of_stack: WrittenSpace, wiring: Wiring, start: Mapping[str, Value]
) -> dict[str, Dimension]:
    """The space under attach: the stack's own, and each knob that attach knows and that the stack leaves out."""
    written = _from_file(LocatedYaml(bundled("search_spaces") / "attach.yaml"), is_menu=True)
    bound = {knob: section for knob, section in written.dimensions.items() if knob in wiring.bindings}
    attached = {knob: section for knob, section in written.dimensions.items() if knob in wiring.attached}
    merged = replace(written, dimensions={**bound, **of_stack.dimensions, **attached})
    space = build_space(target, merged, wiring, start)
    if LR in space and LR_FACTOR in attached:
        del space[LR_FACTOR]
    if wiring.shares_pins:
        listed = space.get(FP32_OPS)
        space[FP32_OPS] = Subset(listed.subset_of if isinstance(listed, Subset) else (), auto=True)
    return space


def build_space(
    target: LocatedYaml, written: WrittenSpace, wiring: Wiring, start: Mapping[str, Value]
) -> dict[str, Dimension]:
    space = {}
    for knob, section in written.dimensions.items():
        if written.is_menu and (why := _why_left_out(wiring, knob, section, start.get(knob))):
            target.note(("search",), f"{knob} is not searched: {why}.")
            continue
        at = (*written.at, knob)
        if knob == SEED:
            raise written.source.error(at, "the seed is not searched: fresh seeds confirm the answer. Remove it.")
        require_knob(written.source, at, wiring, knob)
        dimension = _dimension(written.source, at, section, start.get(knob))
        if knob == SWITCHES and wiring.switches and isinstance(dimension, Subset):
            dimension = Subset(dimension.subset_of or wiring.switches)
        binding = wiring.bindings.get(knob)
        if binding and not binding.takes_any_value:
            if written.is_menu:
                dimension = Choices(tuple(binding.values))
            elif not isinstance(dimension, Choices):
                raise written.source.error(at, f"trial.knobs.{knob} has only listed values, so give it choices.")
        for value in listed_values(dimension):
            check_value(written.source, (*at, "choices") if section.choices else at, wiring, knob, value)
        space[knob] = dimension
    if wiring.switches and target.data.get("search") is None:
        space[SWITCHES] = Subset(wiring.switches)
    if not space and not written.is_menu:
        raise written.source.error(written.at, "the search space is empty. Add a knob, as in lr: {choices: [...]}.")
    if not space:
        target.note(("search",), "no knob is searched, so a run can only try your config as it is.")
    return space


def on_nodes(target: Target, nodes: Sequence[NodeFacts]) -> Target:
    """The target, told which chip and packages the nodes that can run it have in common."""
    found = [node.versions for node in nodes if node.resources.get(target.request.device) and not node.problems]
    versions = {name: text for own in found for name, text in own.items() if all(v.get(name) == text for v in found)}
    wiring, space = replace(target.wiring, job=replace(target.job, versions=versions)), dict(target.space)
    if target.wiring.switches and isinstance(listed := space.get(SWITCHES), Subset):
        space[SWITCHES] = Subset(tuple(name for name in listed.subset_of if name in wiring.switches))
    return replace(target, wiring=wiring, space={knob: kind for knob, kind in space.items() if kind != Subset(())})


def _why_left_out(wiring: Wiring, knob: str, section: DimensionSection, start: Value) -> str | None:
    if not wiring.reaches(knob):
        return why_unreachable(wiring, knob)
    if knob == OVERFLOW_MODE and wiring.job.device != "NPU" and knob not in wiring.bindings:
        return "only an NPU has one"
    if section.relative and not _is_positive(start):
        return "its values are multiples of a starting value, which neither the config nor trial.start gives"
    return None


def _is_positive(value: Value) -> bool:
    return (number(value) or 0) > 0


def _dimension(source: LocatedYaml, at: Steps, section: DimensionSection, start: Value) -> Dimension:
    given = section.model_fields_set
    kinds = [given & keys for keys in ({"choices"}, {"subset_of"}, {"low", "high", "log", "integer"})]
    if sum(map(bool, kinds)) != 1:
        raise source.error(at, "give exactly one of: choices, subset_of, or low and high.")
    if section.relative and not _is_positive(start):
        raise source.error(at, f"relative needs a starting value above 0, and it is {show_value(start)}.")
    unit = start if section.relative and isinstance(start, int | float) else None
    if section.choices is not None:
        return _choices(source, at, section.choices, start, unit)
    if section.subset_of is None:
        return _range(source, at, section, start, unit)
    if not isinstance(start, tuple | None):
        raise source.error(at, f"subset_of adds to a list, but the starting value is '{start}'. Write it as [a, b].")
    if section.subset_of == "auto":
        return Subset((), auto=True)
    if not section.subset_of:
        raise source.error((*at, "subset_of"), "is empty. List the candidates, or remove the knob.")
    return Subset(tuple(dict.fromkeys(section.subset_of)))


def _times(factor: float, unit: float) -> float:
    product = float(f"{factor * unit:.12g}")
    return round(product) if isinstance(unit, int) and product.is_integer() else product


def _choices(source: LocatedYaml, at: Steps, choices: list[Value], start: Value, unit: float | None) -> Choices:
    if not choices:
        raise source.error((*at, "choices"), "is empty. List the values to try, or remove the knob.")
    if unit is not None:
        choices = [_times(choice, unit) if isinstance(choice, int | float) else choice for choice in choices]
    distinct = {show_value(choice): choice for choice in choices}.values()
    return Choices(tuple(start if same(choice, start) and choice != start else choice for choice in distinct))


def _range(source: LocatedYaml, at: Steps, section: DimensionSection, start: Value, unit: float | None) -> Range:
    low, high = section.low, section.high
    if low is None or high is None:
        raise source.error(at, f"a range needs both low and high. Add {'low' if low is None else 'high'}.")
    if low >= high:
        raise source.error(at, f"the range is empty: low ({low:g}) must be below high ({high:g}).")
    if section.log and low <= 0:
        raise source.error((*at, "low"), "must be above 0 on a log scale. Raise it, or remove log.")
    if unit is not None:
        low, high = _times(low, unit), _times(high, unit)
    whole = float(low).is_integer() and float(high).is_integer()
    integer = section.integer
    if integer is None:
        integer = whole and (isinstance(start, int) or start is None) and high - low > 1
    if integer and not whole and unit is None:
        raise source.error(at, "an integer range needs whole numbers for low and high.")
    if integer:
        low = max(round(low), int(section.log))
        return Range(low, max(round(high), low + 1), section.log, integer=True)
    return Range(low, high, section.log)
