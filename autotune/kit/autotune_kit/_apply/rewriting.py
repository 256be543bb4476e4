"""Runs pinned files with their pins edited in. The files stay as they are, and tracebacks keep their line numbers."""

from __future__ import annotations

import ast
import atexit
import dis
import gc
import linecache
import runpy
import sys
import tokenize
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable, Container, Iterator, Sequence

from autotune_kit._apply.knobs import PinError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.source import Edit, Site, SourceFile


class Rewriter:
    """Compiles pinned files through `edit`. `header` is an import statement for the names that `edit` uses."""

    def __init__(self, patcher: Patcher, pins: Sequence[str], anchors: Sequence[str], edit: Edit, header: str) -> None:
        self._patcher, self._edit, self._header = patcher, edit, header
        self._anchors = dict(anchor.rpartition(" = ")[::2] for anchor in anchors)
        self._files = {pin: Path(pin.rpartition(":")[0]) for pin in pins}
        self._folder = Path.cwd()
        self._found: set[str] = set()
        self._codes: set[CodeType] = set()  # of the functions that have been compiled with their pins
        self._waiting: dict[FrameType, int] = {}  # each module that is running, and the line that it has reached
        self._script_trace = sys.gettrace()
        patcher.patch(SourceFileLoader, "get_code", self._get_code)
        patcher.patch(runpy, "_run_code", self._run_code)
        patcher.undo.callback(lambda: self._stop_waiting(*self._waiting))
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        self._follow_renamed_script(frames)
        self._change_running_code(frames)

    def check_files(self) -> None:
        """Raises for a pin whose file has not been imported and could not be. Call it as training begins."""
        for pin, file in self._files.items():
            package = getattr(sys.modules.get(file.parts[0]), "__path__", ())
            tops = (str(self._folder), *sys.path, *(str(Path(folder).parent) for folder in package))
            if pin not in self._found and not any(Path(top, file).is_file() for top in tops):
                raise PinError(f"fp32_ops: {pin!r} names a file that is neither in {tops[0]} nor on Python's path.")
        if self._anchors and self._patcher.is_first("warning of files"):
            atexit.register(self._warn_of_unused_files)

    def _warn_of_unused_files(self) -> None:
        for pin in self._files.keys() - self._found:
            self._patcher.unsupported([pin], "this training never ran that file")

    def _follow_renamed_script(self, frames: list[FrameType]) -> None:
        """A script that holds a pin's code takes the pin, whatever it is called by now."""
        scripts = [frame for frame in frames if frame.f_globals.get("__name__") in ("__main__", "__mp_main__")]
        for pin in self._anchors.keys() & self._files.keys() if scripts else ():
            with suppress(OSError, SyntaxError, PinError):
                _read_source(scripts[0].f_code.co_filename).find([pin], self._anchors)
                self._files[pin] = Path(scripts[0].f_code.co_filename)

    def _pins_of(self, path: str) -> list[str]:
        """A pin's file is relative to the working folder, or else to its package's parent."""

        def is_named(file: Path) -> bool:
            if (self._folder / file).is_file():
                return (self._folder / file).samefile(path)
            parts, depth = Path(self._folder, path).parts, len(file.parts)
            top = Path(*parts[:-depth])
            return parts[-depth:] == file.parts and (str(top) in sys.path or not (top / "__init__.py").exists())

        files = self._files.items()
        return [pin for pin, file in files if path.endswith(file.name) and Path(path).is_file() and is_named(file)]

    def _read(self, path: str) -> tuple[SourceFile, list[Site]]:
        source = _read_source(path)
        sites = source.find(self._pins_of(path), self._anchors)
        for site in sites:
            if site.pin not in self._found:
                self._found.add(site.pin)
                self._patcher.note("found", site.pin, path, source.anchor(site))
        return source, sites

    def _compiled(self, path: str, lines: Container[int] = range(sys.maxsize), bodies: bool = False) -> CodeType:
        """Compiles the top-level statements that begin in `lines`. With `bodies`, no `def` line is edited."""
        source, sites = self._read(path)
        if bodies:
            sites = [part for site in sites for part in (source.statements_in(site) if site.is_function else [site])]
        self._edit(source, sites)
        numbers = [number for number, item in enumerate(source.lines, 1) for _ in range(item.count("\n"))]
        if len(numbers) == len(source.lines):  # A compiler that reads source text then reads the edited one.
            linecache.cache[path] = (0, None, source.lines, path)
            self._patcher.undo.callback(linecache.cache.pop, path, None)
        tree = ast.parse("".join(source.lines), path)
        for node in ast.walk(tree):
            _renumber(node, numbers)
        futures = [node for node in tree.body if getattr(node, "module", "") == "__future__"]
        tree.body = [node for node in tree.body if node.lineno in lines or node in futures]
        start = len(futures) + (ast.get_docstring(tree) is not None)  # These statements must stay first.
        tree.body[start:start] = ast.parse(self._header).body
        code = compile(tree, path, "exec", dont_inherit=True)
        self._codes.update(_codes_in(code))
        return code

    def _get_code(self, get_code: Callable[..., Any], loader: Any, name: str) -> Any:
        """The cache of compiled files is neither read nor written for a pinned file."""
        return self._compiled(loader.path) if self._pins_of(loader.path) else get_code(loader, name)

    def _run_code(self, run: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        return run(self._compiled(code.co_filename) if self._pins_of(code.co_filename) else code, *args, **kwargs)

    def _change_running_code(self, frames: list[FrameType]) -> None:
        """The script itself was compiled before this ran, and so were the modules that it has imported so far."""
        running = {(frame.f_code.co_filename, frame.f_code.co_name) for frame in frames}
        modules = {frame.f_code.co_filename: frame for frame in frames if frame.f_code.co_name == "<module>"}
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        for path in filter(self._pins_of, {*modules, *(path for path in loaded if isinstance(path, str))}):
            reached = modules[path].f_lineno if path in modules else sys.maxsize
            for site in self._read(path)[1]:
                if site.last > reached:  # Tracing slows every call, so it is only for pins that are still to come.
                    self._waiting[modules[path]], modules[path].f_trace = reached, self._trace
                    sys.settrace(self._script_trace or (lambda *_: None))
                is_past = site.is_top_level and site.first <= reached
                if is_past or (path, site.scope.rpartition(".")[2]) in running:
                    raise PinError(f"fp32_ops: {site.pin!r} names code that had begun before the pins were applied.")
            self._change_functions(path)

    def _change_functions(self, path: str) -> None:
        """Gives new code to the functions of this file that exist already."""
        own = (each for each in gc.get_objects() if type(each) is FunctionType and each.__code__.co_filename == path)
        functions = [each for each in own if each.__code__ not in self._codes]
        codes = list(_codes_in(self._compiled(path, bodies=True))) if functions else []
        for function in functions:
            same = [code for code in codes if _place_of(code) == _place_of(function.__code__)]
            if len(same) == 1:
                exec(self._header, function.__globals__)
                self._patcher.undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = same[0]

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        """Waits until a running module comes to its next top-level statement, and runs the rest with its pins."""
        rest, last_line = None, None
        with self._patcher.guard():
            if event == "return" and frame in self._waiting:
                self._stop_waiting(frame)
                self._change_functions(frame.f_code.co_filename)
            elif event == "line" and frame.f_lineno > self._waiting.get(frame, sys.maxsize):
                rest, last_line = self._rest_of(frame)
        if rest:
            sys.call_tracing(exec, (rest, frame.f_globals))
            if last_line is None:
                raise SystemExit
            frame.f_lineno = last_line  # type: ignore[misc]
        return self._trace

    def _rest_of(self, frame: FrameType) -> tuple[CodeType | None, int | None]:
        """Returns the code to run in the frame's place, if it is time, and the line at which the frame then goes on."""
        path = frame.f_code.co_filename
        source, sites = self._read(path)
        tops = [site for site in source.sites if site.node in source.tree.body]
        self._waiting[frame] = done = min(site.last for site in tops if site.last >= self._waiting[frame])
        if frame.f_lineno <= done:
            return None, None
        if frame.f_globals.get("__name__") == "__main__":
            self._stop_waiting(frame)
            return self._compiled(path, range(done + 1, sys.maxsize)), None
        # An imported module has to return, so its frame skips to its last statement, and runs that as it was.
        last, outside = tops[-1], [site for site in sites if site.is_top_level]
        self._waiting[frame] = last.last
        is_guard = any(
            getattr(node, "id", "") == "__name__" for node in ast.walk(getattr(last.node, "test", last.node))
        )
        for site in outside:
            if site.first >= last.first and not is_guard:
                raise PinError(f"fp32_ops: {site.pin!r} ends a module that was being imported, and cannot be pinned.")
        if not outside or tops[-2].last <= done:
            return None, None
        starts = (line for _, line in dis.findlinestarts(frame.f_code) if line and line > tops[-2].last)
        return self._compiled(path, range(done + 1, tops[-2].last + 1)), next(starts)

    def _stop_waiting(self, *frames: FrameType) -> None:
        for frame in frames:
            del self._waiting[frame]
        if frames and not self._waiting:
            sys.settrace(self._script_trace)


def _read_source(path: str) -> SourceFile:
    with tokenize.open(path) as file:
        return SourceFile(file.read())


def _renumber(node: Any, numbers: list[int]) -> None:
    if getattr(node, "lineno", None):
        node.lineno = numbers[node.lineno - 1]
    if getattr(node, "end_lineno", None):
        node.end_lineno = numbers[node.end_lineno - 1]
        if node.end_lineno == node.lineno:
            node.end_col_offset = max(node.col_offset, node.end_col_offset)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _place_of(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars
