"""What the nodes have, before the first trial and after the last."""

from __future__ import annotations

from dataclasses import replace

from autotune import audit, check
from autotune.core.errors import BrokenSetupError
from autotune.core.spec import MASKS, NodeFacts
from autotune.driver.session import StudySession
from autotune.engines import Engine
from autotune.target import render_baseline


def fit_parallel(session: StudySession, engine: Engine, wanted: int | None) -> int:
    """The trials to run at once. Nodes come and go, so it is asked before each start."""
    room = engine.capacity(session.target.request)
    slots = 1 if check.fixed_cards(session.target) else min(wanted or room, room)
    if slots > 1 and (shared := _shared_file(session)):
        session.warn(f"trials run one at a time, since they share a file: {shared}. Send it to {{out}} to lift that.")
        slots = 1
    if slots != session.manifest.problem.parallel:
        session.amend(problem=replace(session.manifest.problem, parallel=slots))
    return slots


def _shared_file(session: StudySession) -> str | None:
    if keys := session.target.shared_outputs:
        return f"{keys[0]} lies outside {{out}}"
    path = audit.checkpoint_read_back(session.facts())
    return path and f"the trainer writes and reads {path}"


def inspect_nodes(session: StudySession, engine: Engine) -> tuple[NodeFacts, ...]:
    """Also records their versions, and warns of any that differ from when the study began."""
    nodes = engine.inspect(render_baseline(session.target, 0, session.folder.trial(0)).launch)
    first = {node.name: node for node in session.manifest.nodes}
    for node in nodes:
        before = first.setdefault(node.name, node).versions
        session.warn(
            *(
                f"{what} on {node.name} changed during the study, from {before[what]} to {version}"
                for what, version in node.versions.items()
                # An uncommitted edit may be to the target file. The audit notices one to the job's code.
                if before.get(what, version).removesuffix("-dirty") != version.removesuffix("-dirty")
            )
        )
    session.amend(nodes=tuple(first.values()))
    return nodes


def require_usable(session: StudySession, nodes: tuple[NodeFacts, ...]) -> None:
    needs = session.target.request.resources
    large_enough = [node for node in nodes if all(node.resources.get(kind, 0) >= n for kind, n in needs.items())]
    problems = [f"{node.name}: {problem}" for node in large_enough for problem in node.problems]
    if large_enough and all(node.problems for node in large_enough):
        raise BrokenSetupError("\n  ".join([f"{session.target.path}: no node can run the trial.", *problems]))
    if "resources" not in session.target.file.trial.model_fields_set:
        hidden = (f"the {kind}s on {node.name}" for node in nodes for kind in MASKS if node.resources.get(kind))
        session.warn(*(f"trial.resources is not given, so trials see none of {cards}" for cards in hidden))
    session.warn(*problems, *(f"{node.name}: {warning}" for node in large_enough for warning in node.warnings))
