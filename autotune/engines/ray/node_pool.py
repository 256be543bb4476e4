"""The cluster's live nodes: what each has, and how its trials have gone."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import autotune
from autotune.core.spec import MASKS, LaunchSpec, NodeFacts
from autotune.core.trial import Ending, Outcome
from autotune.engines.devices import Node, visible
from autotune.engines.ray.broker_process import Members, Open

_FIRST_ANSWER_SECONDS = 60
_INSPECT_SECONDS = 180
_RAYS_OWN = ("node:", "accelerator_type:", "memory", "object_store_memory", "bundle_group_")
MOST_FAILURES = 3
ASIDE_SECONDS = 1800  # then it gets one more trial: people repair servers while a study runs


class NodeHealth:
    """How trials have gone on each node: where to retry one, and which nodes to stop using."""

    def __init__(self) -> None:
        self._failures: dict[str, list[float]] = defaultdict(list)  # since the node last ran a trial well
        self._failed_on: dict[Hashable, set[str]] = defaultdict(set)

    def add(self, node: str, run: Hashable, outcome: Outcome, now: float) -> bool:
        """Returns whether this outcome sets the node aside. `run` is the same for all attempts at one trial."""
        if outcome.ending is Ending.INFRASTRUCTURE:
            self._failures[node].append(now)
            self._failed_on[run].add(node)
            return node in self.set_aside(now)
        if outcome.ending not in (Ending.CANCELLED, Ending.INVALID):
            self._failures.pop(node, None)
        return False

    def failed_on(self, run: Hashable) -> set[str]:
        return set(self._failed_on.get(run, ()))

    def set_aside(self, now: float) -> set[str]:
        failures = self._failures.items()
        return {node for node, times in failures if len(times) >= MOST_FAILURES and now - times[-1] < ASIDE_SECONDS}


class NodePool:
    def __init__(self, opening: Open, report: Callable[[Members], None]) -> None:
        self._where = opening.where
        self._report = report
        self._lock = threading.RLock()
        self._members: dict[str, Node] = {}
        self._surveys: dict[str, Any] = {}  # of nodes that have not answered yet
        self.health = NodeHealth()
        self._unable: set[str] = set()  # where the trial's command or paths are missing
        self._reported: Members | None = None
        self._heard = time.monotonic()

    def members(self) -> tuple[Node, ...]:
        with self._lock:
            aside = self.health.set_aside(time.monotonic()) | self._unable
            return tuple(replace(node, set_aside=node.name in aside) for node in self._members.values())

    def silence(self) -> float:
        """Seconds since the cluster's head last answered."""
        return time.monotonic() - self._heard

    def discover(self) -> None:
        self._refresh()
        if self._surveys:
            ray.wait(list(self._surveys.values()), num_returns=len(self._surveys), timeout=_FIRST_ANSWER_SECONDS)
            self._refresh()
        self._publish()

    def keep_current(self) -> None:
        while True:
            time.sleep(1)
            with suppress(RayError):  # `silence` grows meanwhile
                self._refresh()
                self._publish()

    def record(self, run: Hashable, outcome: Outcome, names: Iterable[str]) -> list[str]:
        """Returns those of the nodes that are now set aside."""
        with self._lock:
            aside = [name for name in names if self.health.add(name, run, outcome, time.monotonic())]
            self._publish()
            return aside if len(self._members) > 1 else []

    def inspect(self, launch: LaunchSpec | None) -> tuple[NodeFacts, ...]:
        nodes, deadline = self.members(), time.monotonic() + _INSPECT_SECONDS
        asked = {node.ray_id: _run_on(node.ray_id, Node.facts, node, launch) for node in nodes if not node.problem}

        def answer(node: Node) -> NodeFacts:
            try:
                if not (problem := node.problem):
                    return cast(NodeFacts, ray.get(asked[node.ray_id], timeout=max(1, deadline - time.monotonic())))
            except RayError as error:
                problem = f"it gave no answer ({type(error).__name__})"
            return NodeFacts(node.name, node.resources, problems=(problem,))

        answers = tuple(map(answer, nodes))
        self._unable = {facts.name for facts in answers if facts.problems}
        self._publish()
        return answers

    def _publish(self) -> None:
        with self._lock:
            now = Members(self.members())
            if now != self._reported:
                self._reported = now
                self._report(now)

    def _refresh(self) -> None:
        live = {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}  # type: ignore[no-untyped-call]
        self._heard = time.monotonic()
        self._surveys = {node_id: survey for node_id, survey in self._surveys.items() if node_id in live}
        members = []
        for node_id, entry in live.items():
            if node := self._members.get(node_id) or self._describe(entry, live.values()):
                members.append(replace(node, ray_id=node_id, address=entry["NodeManagerAddress"]))
        with self._lock:
            self._members = {node.ray_id: node for node in sorted(members, key=lambda node: node.name)}

    def _describe(self, entry: Mapping[str, Any], live: Iterable[Mapping[str, Any]]) -> Node | None:
        """None until the node has said which autotune and which cards it has."""
        if isinstance(self._where, Node):
            return self._where
        node_id, name = entry["NodeID"], entry["NodeManagerHostname"]
        if node_id not in self._surveys:
            self._surveys[node_id] = _survey(node_id)
        if not ray.wait([self._surveys[node_id]], timeout=0)[0]:
            return None
        try:
            version, chip, masks = ray.get(self._surveys.pop(node_id))
        except RayError:
            return None  # it is asked again
        if sum(other["NodeManagerHostname"] == name for other in live) > 1:
            named = entry["NodeName"] != entry["NodeManagerAddress"]  # Ray's default for --node-name
            name = entry["NodeName"] if named else f"{name}-{node_id[:6]}"
        resources = {key: amount for key, amount in entry["Resources"].items() if not key.startswith(_RAYS_OWN)}
        counts = {kind: int(resources.get(kind, 0)) for kind in MASKS}
        cards = {kind: visible(kind, masks[kind], count)[:count] for kind, count in counts.items()}
        return Node(name, dict(sorted(resources.items())), cards, _version_problem(version), chip=chip)


def _version_problem(found: str | None) -> str:
    if found == autotune.__version__:
        return ""
    return (
        f"it has {f'autotune {found}' if found else 'no autotune'}, and the driver has {autotune.__version__}. "
        f"Install ascend-autotune=={autotune.__version__} in the Python that runs Ray there, and restart Ray there."
    )


def _survey(node_id: str) -> Any:
    def survey(variables: Mapping[str, str], ours: str) -> tuple[str | None, str, dict[str, str | None]]:
        # It is nested, so that it travels by value and runs on a node with another autotune, or none.
        import importlib
        import os

        try:
            version = importlib.import_module("autotune").__version__
        except (ImportError, AttributeError):
            version = None
        chip = importlib.import_module("autotune.engines.devices").npu_name() if version == ours else ""
        # Ray changes the masks of its workers, but /proc keeps those of the node.
        with open("/proc/self/environ", "rb") as file:  # noqa: PTH123
            started_with = dict(entry.partition("=")[::2] for entry in os.fsdecode(file.read()).split("\0"))
        return version, chip, {kind: started_with.get(name) for kind, name in variables.items()}

    return _run_on(node_id, survey, MASKS, autotune.__version__)


def _run_on(node_id: str, function: Callable[..., object], *arguments: object) -> Any:
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(*arguments)
