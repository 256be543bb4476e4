"""`autotune export`: a study's answer, in the form that the user's repo takes."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import Folder, Storage

if TYPE_CHECKING:
    from autotune.core.decisions import Verdict
    from autotune.core.snapshot import Export


def export(
    folder: Folder,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write best.yaml to this file.")] = None,
    patch: Annotated[bool, typer.Option("--patch", help="Print a patch for `git apply`.")] = False,
    command: Annotated[bool, typer.Option("--command", help="Print the full command line.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every form as one JSON object.")] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Change your config and pinned lines in place.")] = False,
    hook: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write attach's changes as a Python file for your script.")
    ] = None,
    kit: Annotated[
        Path | None, typer.Option(metavar="DEST", help="Copy the kit and the recipe into your script's folder.")
    ] = None,
    storage: Storage = None,
) -> None:
    """Print the recovered config, a patch or the command line, or put the recipe into your repo."""
    from autotune import export, study
    from autotune.core.errors import BadInputError
    from autotune.core.layout import RunFolder

    if patch + command + as_json > 1:
        raise BadInputError("give only one of --patch, --command and --json; --json holds the other two.")
    if patch and output:
        raise BadInputError("--output writes the config. To keep the patch, redirect it: --patch > fix.patch")
    snapshot, files = study.read_snapshot(folder, storage), RunFolder(folder)
    stored, verdict = passing_export(snapshot.export, snapshot.verdict), snapshot.verdict
    if stored is None:
        say(f"Nothing to export: no recipe has {'recovered the reference' if verdict else 'passed yet'}.")
        raise typer.Exit(1)
    if apply:
        export.require_own_config(stored, files)
    answer = export.open_export(stored, files)
    whole_patch = export.config_patch(answer) + export.source_patch(answer) if patch or as_json else ""
    prints_best = not (output or apply or hook or kit or patch or command)
    best = export.best_text(answer) if prints_best or output or as_json else ""
    if "<secret " in best:
        say("The study stores no secret, so put yours in the place of each <secret N>.")
    _write(answer, output, apply, hook, kit)
    if as_json:
        forms = {"best": best, "patch": whole_patch, "command": export.command_line(answer)}
        facts = {"elsewhere": answer.elsewhere, "config": answer.config_path, "workdir": answer.workdir}
        head = {"verdict": verdict.kind if verdict else None, "recipe": answer.recipe.to_json()}
        print(json.dumps(head | forms | facts | {"window": answer.window}))
    elif command:
        _print_command(answer, export.command_for(answer, output, files.best), export.command_line(answer))
    elif patch:
        _print(whole_patch)
        if not whole_patch:
            say("No config value or line of your source changes, so the patch is empty.")
    elif prints_best:
        _print(best)
    if not (command or as_json):
        is_whole = (apply or patch) and export.holds_all(answer)
        _say_what_is_left(
            answer, has_hook=bool(hook) or is_whole, has_kit=bool(kit), has_config=bool(apply or output or patch)
        )


def passing_export(export: Export | None, verdict: Verdict | None) -> Export | None:
    """Returns the export if its recipe has passed, and warns if it is not confirmed, or not on the whole run."""
    kind = verdict.kind if verdict else "unfinished"
    if export is None or kind == "not-recovered":
        return None
    if kind != "recovered":
        say(f"This recipe is not confirmed: the study is {kind}.")
    if export.coverage:
        say(export.coverage)
    return export


def _write(answer: Export, output: Path | None, apply: bool, hook: Path | None, kit: Path | None) -> None:
    from autotune import export

    if output:
        export.write_best(answer, output)
        say(f"Wrote {output}.")
    if apply:
        changed = export.apply(answer)
        is_needed = answer.patch or export.own_pins(answer)
        unchanged = "Your files hold the recipe already." if is_needed else "Your config needs no change."
        say(f"Changed {', '.join(map(str, changed))}." if changed else unchanged)
    if hook:
        export.write_hook(answer, hook)
        script = answer.script or "your training script"
        say(f"Wrote {hook}. Make `import {hook.stem}` the first import of {script}, after any from `__future__`.")
        _say_unless_beside_script(answer, hook.parent)
    if kit:
        say(f"Wrote {export.put_kit(answer, kit)}, with the changes in its recipe.json.")
        say("For every other knob your script's own value holds, which must be the one in trial.start.")
        _say_unless_beside_script(answer, kit)


def _say_unless_beside_script(answer: Export, folder: Path) -> None:
    if answer.script and Path(answer.script).resolve().parent != folder.resolve():
        say(f"That is not beside {answer.script}, so put {folder.resolve()} on its PYTHONPATH.")


def _say_what_is_left(answer: Export, *, has_hook: bool, has_kit: bool, has_config: bool) -> None:
    if (has_hook or has_kit) and answer.patch and not has_config:
        say("The recipe also changes your config: see --patch, or --apply.")
    done = [option for option, is_written in (("--hook", has_hook), ("--kit", has_kit)) if is_written]
    if left := [line for line in answer.elsewhere if not any(f"(autotune export {option}" in line for option in done)]:
        say("\n  ".join(("The recipe also changes how training is started (see --command):", *left)))


def _print_command(answer: Export, line: str | None, after_applying: str) -> None:
    say(f"Run it in {answer.workdir}" + ("." if line else ", after `autotune export --apply` or `git apply`."))
    if answer.secret_names:
        say(f"It takes these secrets from your shell: {', '.join(answer.secret_names)}.")
    if answer.uses_kit:
        say("Your script imports autotune_kit, from PYTHONPATH or from the copy that `autotune export --kit` makes.")
    _print(f"{line or after_applying}\n")


def _print(text: str) -> None:
    """Writes bytes, since a BOM, CRLF and Chinese must not depend on the locale."""
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()


def say(text: str) -> None:
    print(text, file=sys.stderr)
