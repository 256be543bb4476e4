"""Write a short, commented target file for a user's job."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from autotune import check, configs, stacks
from autotune.configs.splice import flow_text
from autotune.core.errors import BadInputError
from autotune.core.files import write_user_file, writing
from autotune.core.layout import bundled
from autotune.core.placeholders import PLACEHOLDERS, fill
from autotune.core.recipe import SWITCHES
from autotune.core.secrets import redact, secrets_in, secrets_in_text
from autotune.core.spec import Request
from autotune.engines.devices import this_machine
from autotune.init.launch import Launch
from autotune.init.reference import ReferenceDraft
from autotune.target import Target, load_target

_HEADING = "# Paths are relative to this file. `autotune check` validates it, and `autotune run` searches."
_COMMENT_COLUMN = 36
_PLAIN_COMMAND = re.compile(r"[A-Za-z][\w ./={}-]* [\w ./={}-]*[\w}]")
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./~$-]+|\d?[|&;<>]+\S*")  # The loader refuses a shell's operators.

_Line = tuple[str, str]  # YAML, and a comment on it


def write_target(path: Path, name: str | None, launch: Launch, reference: ReferenceDraft) -> tuple[list[str], bool]:
    """Returns what to tell the user, and whether the target is ready to run.

    The file is loaded before it is written, so it has no mistake but the blanks that the user is told of.
    """
    folder, job, loadable = path.absolute().parent.resolve(), launch.job, reference
    if reference.questions:  # Stand-ins for the answers let the rest of the file be checked.
        loadable = replace(reference, logs=(), metric="metric", mode="max", values=(1,), take="last")
    name, secrets = name or _free_name(job, path), _variables_for_secrets(job)
    header = [(_HEADING, ""), (f"name: {flow_text(name)}", "the run folder is runs/NAME")]
    head = _text(header, _reference(loadable, folder), _trial(launch, _command(job, {}), folder))
    search = _search(launch, _loaded(path, head).space)
    target, command = _loaded(path, head + _text(search)), _command(job, secrets)
    budget = [("budget: {trials: 30}", "confirmation included; device_hours caps the card-hours")]
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
    write_user_file(path, _text(header, _reference(reference, folder), _trial(launch, command, folder), search, budget))
    mismatches = check.compare(target)
    unset = [name for secret, name in secrets.items() if os.environ.get(name) != secret]
    faults = [
        *(f"Cannot start on this machine: {problem}." for problem in check.start_problems(target)),
        *(f"A secret in your command was not written down. Export it as {name} before a run." for name in unset),
        *check.cautions(target),
        *reference.questions,
    ]
    notes = [*_summary(launch, command, reference, target), *launch.notes, *target.notes]
    notes += [*(mismatch.evidence for mismatch in mismatches), *faults]
    is_ready = not faults and all(check.recipe_of(mismatch, target) for mismatch in mismatches)
    return [redact(note, secrets) for note in notes], is_ready


def _variables_for_secrets(job: stacks.Job) -> dict[str, str]:
    """Each secret in the command, with a variable to take it from: the one that holds it already, if any."""
    text, exported = " ".join([*job.argv, *job.env.values()]), secrets_in(os.environ)
    named: dict[str, str] = {}
    for secret, name in (secrets_in_text(text) | secrets_in(job.env)).items():
        name = re.sub(r"\W|^(?=\d)", "_", name.upper())
        named[secret] = f"{name}_{len(named)}" if name in named.values() else name
    return {secret: name for secret, name in (named | exported).items() if secret in text}


def _loaded(path: Path, text: str) -> Target:
    try:
        return load_target(path, text, device=Request(this_machine().resources).device)
    except BadInputError as error:
        problem = re.sub(rf"^{re.escape(str(path))}(, line \d+)?: ", "", str(error), flags=re.MULTILINE)
        raise BadInputError(f"{path} was not written, as it would be mistaken: {problem}") from None


def _summary(launch: Launch, command: str, reference: ReferenceDraft, target: Target) -> Iterator[str]:
    stack, request = launch.stack, launch.request
    yield f"Stack: {stack.name}." if stack else "No known stack."
    yield f"Command: {command}"
    on_nodes = f" on each of {request.nodes} nodes" if request.nodes > 1 else ""
    takes = f"{request.devices / request.nodes:g} {request.device}{on_nodes}"
    yield f"Each trial takes {takes if request.resources else 'one card, or the CPU where there is none'}."
    yield f"Searching: {', '.join(target.space) or 'nothing'}."
    if not reference.questions:
        goal = f"{reference.metric} {target.reference.value:.6g} ({reference.mode})"
        goal = "the loss curve" if reference.take == "curve" else goal
        yield f"Reference: {goal}, within {reference.tolerance} ({reference.why_tolerance})."
    yield from reference.notes
    if not target.has_seed_knob:
        yield "No seed knob was found, so no answer can be confirmed. Add trial.knobs.seed."


def _text(*sections: Sequence[_Line]) -> str:
    lines = (line for section in sections for line in section)
    return "".join(f"{yaml:<{_COMMENT_COLUMN}}  # {note}\n" if note else f"{yaml}\n" for yaml, note in lines)


def _free_name(job: stacks.Job, path: Path) -> str:
    """A name that no other target in the folder has, since two of one name would share a run folder."""
    name = (job.config.path.stem if job.config else job.workdir.resolve().name)[:80] or "target"
    taken = set()
    for other in path.parent.glob("*.y*ml"):
        with suppress(BadInputError):
            config = configs.load(other)
            taken.add(str(config.get("name")) if "trial" in config else None)
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _section(heading: _Line, *entries: tuple[str, object, str]) -> list[_Line]:
    """An entry whose value is `None` or false is left out, and one whose value is empty text is a blank."""
    return [heading, *((f"  {key}: {text}", note) for key, text, note in entries if text or text == "")]


def _reference(reference: ReferenceDraft, folder: Path) -> list[_Line]:
    values, theirs, logs = reference.values, reference.config, [_path(log, folder) for log in reference.logs]
    goal = (
        ("metric", flow_text(reference.metric) if reference.metric else "", "as the trainer's log names it"),
        ("mode", flow_text(reference.mode) if reference.mode else "", "max if higher is better, else min"),
        ("value", flow_text(list(values) if values[1:] else values[0]) if values else "", "or a list, one a seed"),
    )
    return _section(
        ("reference:", "what the GPU run achieved"),
        *(() if reference.take == "curve" else goal),
        ("take", flow_text(reference.take), "last, best, or curve to match the loss"),
        ("tolerance", flow_text(reference.tolerance), reference.why_tolerance),
        ("log", logs and f"[{', '.join(logs)}]", "trials that fall behind it are stopped early"),
        ("config", theirs and _path(theirs, folder), "`autotune check` compares yours with it"),
        ("devices", reference.devices is not None and str(reference.devices), ""),
    )


def _trial(launch: Launch, command: str, folder: Path) -> list[_Line]:
    job, stack, request = launch.job, launch.stack, launch.request
    resources = {kind: amount if amount % 1 else int(amount) for kind, amount in request.resources.items()}
    starts = {name: knob.start for name, knob in launch.knobs.items() if knob.start}
    older_way = "msrun needs MindSpore 2.3; before that: mpirun -n {devices} python" if job.argv[0] == "msrun" else ""
    lines = _section(
        ("trial:", "how to train once"),
        ("command", command if _PLAIN_COMMAND.fullmatch(command) else flow_text(command), older_way),
        ("workdir", _path(job.workdir, folder), "where the command runs"),
        ("config", job.config and _path(job.config.path, folder), "the starting point; never modified"),
        ("resources", resources and flow_text(resources), "NPU, GPU or CPU, on each of a trial's nodes"),
        ("nodes", request.nodes > 1 and request.nodes, ""),
        ("stack", stack and stack.name, "knows this repo's keys, flags and log lines"),
        ("attach", (not stack or stack.framework) and "true", "applies the other knobs inside the unedited script"),
        ("log", launch.log_files and flow_text({"files": [launch.log_files]}), ""),
        ("wait", launch.waits_for_all and "all", "the trainer runs in the background"),
        ("start", starts and flow_text(starts), "values that every trial starts from"),
    )
    if launch.knobs:
        lines.append(("  knobs:", "where each value goes: key, flag or env"))
    return lines + [(f"    {name}: {flow_text(dict(knob.binding))}", "") for name, knob in launch.knobs.items()]


def _search(launch: Launch, by_default: Collection[str]) -> list[_Line]:
    """The space is written out if a knob was found by its name, since no named space knows that knob's units."""
    found = {name: dict(knob.search) for name, knob in launch.knobs.items() if knob.search}
    if not found:
        return [("# search: {lr: {choices: [...]}}", "by default, all that the stack and attach can set")]
    usual = {**configs.load(bundled("search_spaces") / "attach.yaml").data, SWITCHES: "auto"}
    space = {name: usual.get(name) for name in by_default} | found
    heading = ("search:", "keep the values that your trainer takes")
    return _section(heading, *((knob, flow_text(values), "") for knob, values in space.items()))


def _command(job: stacks.Job, secrets: Mapping[str, str]) -> str:
    def quoted(word: str) -> str:
        is_plain = _NEEDS_NO_QUOTES.fullmatch(fill(word, dict.fromkeys(PLACEHOLDERS, "_")))
        for secret in sorted(secrets, key=len, reverse=True):
            word = word.replace(secret, f"{{env:{secrets[secret]}}}")
        return word if is_plain else shlex.quote(word)

    return " ".join([*(f"{name}={quoted(text)}" for name, text in job.env.items()), *map(quoted, job.argv)])


def _path(path: Path, folder: Path) -> str:
    """The path relative to the folder, unless the two share only the root."""
    absolute = path.absolute().parent.resolve() / path.absolute().name
    related = os.path.commonpath([absolute, folder]) != absolute.anchor
    return flow_text(os.path.relpath(absolute, folder) if related else str(absolute))
