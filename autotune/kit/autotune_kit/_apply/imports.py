"""Runs a callback when the script imports a module."""

from __future__ import annotations

import sys
from typing import Any, Callable

from autotune_kit._apply.patcher import Patcher


def on_import(patcher: Patcher, name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback` with the module once it is imported, unless the patches have been undone by then."""
    waiting = [callback]

    def call(module: Any) -> None:
        with patcher.guard():
            while waiting:
                waiting.pop()(module)

    patcher.undo.callback(waiting.clear)
    _import_watcher.add(name, call)


class ImportWatcher:
    """An import hook that asks the other finders for a module, and calls its callbacks once the module has run."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()

    def add(self, name: str, callback: Callable[[Any], None]) -> None:
        is_running = getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)
        if name in sys.modules and not (is_running and name in self._callbacks):
            callback(sys.modules[name])
            return
        self._callbacks.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._callbacks or name in self._searching:  # Another watcher may ask us in turn.
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec and hasattr(spec.loader, "exec_module"):
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            name = module.__name__
            execute(module)
            for callback in self._callbacks.pop(name, ()):
                callback(sys.modules[name])

        loader.exec_module = exec_module


_import_watcher = ImportWatcher()
