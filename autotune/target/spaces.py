"""The search space: how it is read from the target, a file or a name, and narrowed by what a study then sees."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.configs.tree import Steps
from autotune.core.attach import AttachReport
from autotune.core.layout import bundled
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LR, OVERFLOW_MODE, SEED, SWITCHES, Value, number, show_value
from autotune.core.space import Choices, Dimension, Range, Subset
from autotune.core.spec import NodeFacts
from autotune.core.trial import TRAINED, Ending, History
from autotune.target.bindings import Wiring, same
from autotune.target.check_bindings import check_value, listed_values, require_knob, why_unreachable
from autotune.target.located_yaml import LocatedYaml, suggest
from autotune.target.schema import DimensionSection, SpaceSection
from autotune.target.target import Target

Values = Mapping[str, Value]


@dataclass(frozen=True)
class WrittenSpace:
    source: LocatedYaml
    at: Steps
    dimensions: Mapping[str, DimensionSection]
    is_menu: bool = False  # A named space offers more than any one job can set, so knobs may be left out.

    def lists(self) -> Iterator[str]:
        for knob, section in self.dimensions.items():
            if section.subset_of is not None or any(isinstance(choice, tuple) for choice in section.choices or ()):
                yield knob


def find_space(source: LocatedYaml, search: object, stack: str | None, *, attach: bool) -> WrittenSpace:
    if search is not None and not isinstance(search, str):
        return WrittenSpace(source, ("search",), source.validated(SpaceSection, search, ("search",)))
    named = {path.stem: path for path in sorted(bundled("search_spaces").glob("*.yaml"))}
    if search is None and stack is None:
        if not attach:
            raise source.error(("search",), f"is missing. List the values to try, or name one of {', '.join(named)}.")
        return WrittenSpace(source, ("search",), {}, is_menu=True)
    if search is not None and os.path.isfile(source.locate(search)):  # noqa: PTH113
        return _from_file(source.locate(search), is_menu=False)
    name = stack if search is None else search.removeprefix("search_spaces/").removesuffix(".yaml")
    if name not in named:
        raise source.error(("search",), f"'{search}' is neither a file nor a named space. {suggest(name, named)}")
    return _from_file(named[name], is_menu=True)


def _from_file(path: Path, *, is_menu: bool) -> WrittenSpace:
    source = LocatedYaml(path)
    wrapped = isinstance(source.data, dict) and list(source.data) == ["search"]
    at, data = (("search",), source.data["search"]) if wrapped else ((), source.data)
    return WrittenSpace(source, at, source.validated(SpaceSection, data, at), is_menu)


def default_space(target: LocatedYaml, of_stack: WrittenSpace, wiring: Wiring, start: Values) -> dict[str, Dimension]:
    """The space under attach: the stack's own, and each knob that attach knows and that the stack leaves out."""
    written = _from_file(bundled("search_spaces") / "attach.yaml", is_menu=True)
    bound = {knob: section for knob, section in written.dimensions.items() if knob in wiring.bindings}
    attached = {knob: section for knob, section in written.dimensions.items() if knob in wiring.attached}
    merged = replace(written, dimensions={**bound, **of_stack.dimensions, **attached})
    space = build_space(target, merged, wiring, start)
    if LR in space and "lr_factor" in attached:
        del space["lr_factor"]
    if wiring.shares_pins:
        listed = space.get(FP32_OPS)
        space[FP32_OPS] = Subset(listed.subset_of if isinstance(listed, Subset) else (), auto=True)
    return space


def build_space(target: LocatedYaml, written: WrittenSpace, wiring: Wiring, start: Values) -> dict[str, Dimension]:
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


def _why_left_out(wiring: Wiring, knob: str, section: DimensionSection, start: Value) -> str | None:
    if not wiring.reaches(knob):
        return why_unreachable(wiring, knob)
    if knob == OVERFLOW_MODE and wiring.job.device != "NPU" and knob not in wiring.bindings:
        return "only an NPU has one"
    if section.relative and (number(start) or 0) <= 0:
        return "its values are multiples of a starting value, which neither the config nor trial.start gives"
    return None


def _dimension(source: LocatedYaml, at: Steps, section: DimensionSection, start: Value) -> Dimension:
    given = section.model_fields_set
    kinds = [given & keys for keys in ({"choices"}, {"subset_of"}, {"low", "high", "log", "integer"})]
    if sum(map(bool, kinds)) != 1:
        raise source.error(at, "give exactly one of: choices, subset_of, or low and high.")
    if section.relative and (number(start) or 0) <= 0:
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
    integer = whole and isinstance(start, int | None) and high - low > 1 if section.integer is None else section.integer
    if integer and not whole and unit is None:
        raise source.error(at, "an integer range needs whole numbers for low and high.")
    if integer:
        low = max(round(low), int(section.log))
        return Range(low, max(round(high), low + 1), section.log, integer=True)
    return Range(low, high, section.log)


def on_nodes(target: Target, nodes: Sequence[NodeFacts]) -> Target:
    """The target, told which chip and packages the nodes that can run it have in common."""
    found = [node.versions for node in nodes if node.resources.get(target.request.device) and not node.problems]
    versions = {name: text for own in found for name, text in own.items() if all(v.get(name) == text for v in found)}
    wiring, space = replace(target.wiring, job=replace(target.job, versions=versions)), dict(target.space)
    if target.wiring.switches and isinstance(listed := space.get(SWITCHES), Subset):
        space[SWITCHES] = Subset(tuple(name for name in listed.subset_of if name in wiring.switches))
    return replace(target, wiring=wiring, space={knob: kind for knob, kind in space.items() if kind != Subset(())})


def with_observed(target: Target, trials: History) -> Target:
    """The target with the script's own starting values, and without the knobs that attach cannot apply to it."""
    outcomes = [t.outcome for t in trials if t.outcome and t.outcome.ending in (*TRAINED, Ending.INVALID)]
    report = next((outcome.attach for outcome in outcomes if outcome.attach and outcome.attach.saw_training), None)
    if report is None:  # If the user's own recipe fails before its first update, another may get further.
        return replace(target, awaits_start=False) if outcomes and target.awaits_start else target
    seen = report.observed.start if report.observed else {}
    own = {knob: seen[knob] for knob in target.wiring.attached if knob in seen}
    unknown = {knob: value for knob, value in own.items() if target.start.get(knob, value) is None}
    unsupported = {knob: why for knob, why in report.unsupported.items() if knob in target.wiring.in_process}
    space = {knob: _narrowed(target, knob, report) for knob in target.space}
    found = {pin: site for each in outcomes if each.attach for pin, site in each.attach.sites.items()}
    sites = {pin: replace(at, path=os.path.relpath(at.path, target.workdir.resolve())) for pin, at in found.items()}
    return replace(
        target,
        own={**target.own, **own},
        start=target.start | unknown,
        space={knob: dimension for knob, dimension in space.items() if dimension},
        observed=report.observed and replace(report.observed, sites=sites),
        wiring=replace(target.wiring, half_weights=bool(report.observed and report.observed.half_weights)),
        unsupported=unsupported,
        awaits_start=False,
    )


def _narrowed(target: Target, knob: str, report: AttachReport) -> Dimension | None:
    dimension, is_attached = target.space[knob], knob in target.wiring.attached
    if knob in report.unsupported and is_attached:
        return None
    if knob in report.unsupported and knob in target.wiring.in_process and isinstance(dimension, Subset):
        return Subset(dimension.subset_of) if dimension.subset_of else None  # The stack's own list still works.
    if knob == AMP_LEVEL and is_attached and isinstance(dimension, Choices) and report.observed:
        levels = tuple(level for level in dimension.choices if level in report.observed.levels)
        return Choices(levels) if levels else None
    return dimension
