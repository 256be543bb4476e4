"""How trials have gone on each node: where to retry one, and which nodes to stop using."""

from __future__ import annotations

from collections import defaultdict

from autotune.core.recipe import Recipe
from autotune.core.trial import Ending, Outcome, Plan

MOST_FAILURES = 3
ASIDE_SECONDS = 1800  # then it gets one more trial: people repair servers while a study runs


class NodeHealth:
    def __init__(self) -> None:
        self._failures: dict[str, list[float]] = defaultdict(list)  # since the node last ran a trial well
        self._failed_on: dict[tuple[Recipe, int | None], set[str]] = defaultdict(set)

    def add(self, node: str, plan: Plan, outcome: Outcome, now: float) -> bool:
        """Whether this outcome sets the node aside."""
        if outcome.ending is Ending.INFRASTRUCTURE:
            self._failures[node].append(now)
            self._failed_on[plan.recipe, plan.seed].add(node)
            return node in self.set_aside(now)
        if outcome.ending not in (Ending.CANCELLED, Ending.INVALID):
            self._failures.pop(node, None)
        return False

    def failed_on(self, plan: Plan) -> set[str]:
        return set(self._failed_on.get((plan.recipe, plan.seed), ()))

    def set_aside(self, now: float) -> set[str]:
        failures = self._failures.items()
        return {node for node, times in failures if len(times) >= MOST_FAILURES and now - times[-1] < ASIDE_SECONDS}
