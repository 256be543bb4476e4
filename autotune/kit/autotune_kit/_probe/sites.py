"""Where an operator ran: its source line, the user's own line that led there, and the module around it."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
import weakref
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Callable, Iterable

_KIT = Path(__file__).parents[1]
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


@dataclass(eq=False)
class CallSite:
    """Each is made once, so that it can be compared and hashed by identity."""

    op: str | None
    line: str | None = None  # This and `function` are written as `fp32_ops` takes them.
    function: str | None = None
    source: str = ""
    called_from: str | None = None  # the user's own line, if `line` is in a library
    module: Callable[[], Any] = field(default=lambda: None)  # a weak reference
    is_nested: bool = False  # The line calls a container, and `module` is one of the framework's own inside it.
    is_backward: bool = False
    _backward: CallSite | None = None

    def in_backward(self) -> CallSite:
        """The site of the operators that differentiate this one."""
        self._backward = self._backward or replace(self, is_backward=True)
        return self._backward


class Sites:
    def __init__(self, skipped: Iterable[str], module_call: CodeType | None = None) -> None:
        """`skipped` are the framework's folders. `self` is a module in each frame that runs `module_call`."""
        self._skipped = (*(f"{folder}{os.sep}" for folder in (*skipped, _KIT)), "<frozen")
        self._module_call, self._folder = module_call, Path.cwd()
        self._known: dict[tuple[Any, ...], CallSite] = {}

    def here(
        self, op: str | None, module: Any = None, frame: FrameType | None = None, stop: CodeType | None = None
    ) -> CallSite:
        """Reads the stack from `frame`, or from the caller's, up to a frame that runs `stop`."""
        frame = frame or sys._getframe(1)
        inner = own = None
        depth = 0
        while frame and frame.f_code is not stop and (own is None or module is None):
            name = frame.f_code.co_filename
            if frame.f_code is self._module_call:
                module = frame.f_locals["self"] if module is None else module
                depth += inner is None
            elif own is None and not name.startswith(self._skipped):
                inner, own = inner or frame, None if _is_library(name) else frame
            frame = frame.f_back
        key = (op, id(module), inner and (inner.f_code, inner.f_lineno), own and (own.f_code, own.f_lineno))
        site = self._known.get(key)
        if site is None or (module is not None and site.module() is not module):
            site = self._known[key] = self._site(op, inner, own, is_nested=depth > 1)
            if module is not None:
                site.module = weakref.ref(module)
        return site

    def _site(self, op: str | None, inner: FrameType | None, own: FrameType | None, is_nested: bool) -> CallSite:
        if inner is None:
            return CallSite(op)
        code, file = inner.f_code, self._file(inner)
        function = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "").split(".<")[0]
        return CallSite(
            op,
            f"{file}:{inner.f_lineno}",
            None if function.startswith("<") else f"{file}:{function}",
            linecache.getline(code.co_filename, inner.f_lineno).strip(),
            f"{self._file(own)}:{own.f_lineno}" if own and own is not inner else None,
            is_nested=is_nested,
        )

    def _file(self, frame: FrameType) -> str:
        return _short_path(self._folder, frame.f_code.co_filename, frame.f_globals.get("__package__"))


@lru_cache(maxsize=None)
def _short_path(folder: Path, name: str, package: str | None) -> str:
    """The path from the working folder or, for a package elsewhere, from the package's parent."""
    path = folder / name
    if _is_library(name) or (package and folder not in path.parents):
        return "/".join(path.parts[-(package.count(".") + 2 if package else 1) :])
    return os.path.relpath(path, folder)


def _is_library(path: str) -> bool:
    return "-packages/" in path or path.startswith(_STANDARD_LIBRARY)
