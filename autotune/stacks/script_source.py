"""A training script's source, and the keys of its config that it reads. Nothing is run."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.configs import flags
from autotune.stacks.resolved_args import ResolvedArgs

_CONFIG_NAME = re.compile(r"conf|cfg|arg|hparam", re.IGNORECASE)


@dataclass(frozen=True)
class _Use:
    key: str
    overwrites: bool
    conditions: tuple[tuple[ast.expr, bool], ...]  # of the branches around it, with the result that leads there


def source_files(args: ResolvedArgs) -> list[Path]:
    """The training script, then its `src` folder. Empty if the script is not on this machine or is only a wrapper."""
    job = args.job
    scripts = [job.workdir / word for word in flags.words_of(job.argv) if word.endswith(".py")]
    scripts += [folder / "train.py" for folder in job.config.path.parents[:3]] if job.config else []
    for script in filter(Path.is_file, scripts):
        files = [script, *sorted(script.parent.glob("src/**/*.py"))]
        if b"Model(" in script.read_bytes() or any(map(args.has, _keys_read(files, args))):
            return files
    return []


def script_code(args: ResolvedArgs) -> str:
    return "".join(re.sub(r"#.*", "", path.read_text("utf-8", "replace")) for path in source_files(args)[:1])


def keys_in_effect(args: ResolvedArgs, keys: Sequence[str]) -> list[str]:
    """Those that the config has and, if it can be read, the script uses. Configs keep many that it does not."""
    files = source_files(args)
    read = _keys_read(files, args) if files else keys
    return [key for key in keys if args.has(key) and key in read]


def _keys_read(files: Iterable[Path], args: ResolvedArgs) -> set[str]:
    """Left out are the branches that the job's own values rule out, and the keys that the code sets for itself."""
    read, overwritten = set(), set()
    for use in (use for path in files for use in _uses_in(path, path.stat().st_mtime_ns)):
        results = [(_evaluate(test, args), wanted) for test, wanted in use.conditions]
        if use.overwrites and all(result is wanted for result, wanted in results):
            overwritten.add(use.key)
        elif not use.overwrites and all(result in (wanted, None) for result, wanted in results):
            read.add(use.key)
    return read - overwritten


@functools.lru_cache(maxsize=1024)
def _uses_in(path: Path, modified: int) -> tuple[_Use, ...]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escape sequences
            return tuple(_uses(ast.parse(path.read_bytes()), ()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ()


def _uses(node: ast.AST, conditions: tuple[tuple[ast.expr, bool], ...]) -> Iterator[_Use]:
    if isinstance(node, ast.If):
        yield from _uses(node.test, conditions)
        for branch, result in ((node.body, True), (node.orelse, False)):
            for statement in branch:
                yield from _uses(statement, (*conditions, (node.test, result)))
    elif isinstance(node, ast.Assign) and (key := _key(node.targets[0])):
        if isinstance(node.value, ast.Constant) or ast.unparse(node.value).endswith("()"):
            yield _Use(key, True, conditions)
        yield from _uses(node.value, conditions)
    elif key := _key(node):
        yield _Use(key, False, conditions)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _uses(child, conditions)


def _key(node: ast.AST) -> str | None:
    """`config.lr`, `config["lr"]`, `config.get("lr")` and `getattr(config, "lr")` all read `lr`."""
    match node:
        case (
            ast.Subscript(value=owner, slice=ast.Constant(value=str(key)))
            | ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[ast.Constant(value=str(key)), *_])
            | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(key)), *_])
            | ast.Attribute(value=owner, attr=key)
        ):
            name = getattr(owner, "id", None) or getattr(owner, "attr", "")
            return key if _CONFIG_NAME.search(name) else None
    return None


def _evaluate(test: ast.expr, args: ResolvedArgs) -> bool | None:
    """Only a key's text against constants, which is how a script chooses its model and its schedule."""
    if not (isinstance(test, ast.Compare) and (key := _key(test.left)) and isinstance(args.given(key), str)):
        return None
    match test.ops, test.comparators:
        case [ast.Eq() | ast.NotEq() as operator], [ast.Constant(value=str(text))]:
            return (args.text(key) == text) == isinstance(operator, ast.Eq)
        case [ast.In() | ast.NotIn() as operator], [ast.Tuple(elts=items) | ast.List(elts=items)]:
            return any(getattr(item, "value", None) == args.text(key) for item in items) == isinstance(operator, ast.In)
    return None
