"""Replaces a framework's functions, and can put them back."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any, Callable, ContextManager, Sequence


class Patcher:
    """Closing `undo` removes all of its patches."""

    def __init__(self) -> None:
        self.undo = ExitStack()
        self._groups: set[str] = set()

    def is_first(self, group: str) -> bool:
        """Returns True once for each group of patches that several knobs share."""
        if group in self._groups:
            return False
        self._groups.add(group)
        self.undo.callback(self._groups.remove, group)
        return True

    def patch(self, owner: Any, name: str, wrapper: Callable[..., Any], guarded: bool = True) -> Callable[[], None]:
        """Sends calls of `owner.name` to `wrapper(original, ...)`, and returns a function that undoes this.

        In a study a failure of a `guarded` wrapper does not end the training. Code that a compiler traces cannot be
        guarded. Where the script may pass keywords of any name, a wrapper's own parameters begin with `__`, since
        Python 3.7 has no positional-only ones.
        """
        original, own = getattr(owner, name), vars(owner).get(name)
        is_live = True

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if is_live else original(*args, **kwargs)

        def undo() -> None:
            nonlocal is_live
            is_live = False  # The script may hold the function, or have wrapped it in turn.
            if vars(owner).get(name) is patched:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        if isinstance(owner, ModuleType):  # Pickle finds a function by these names.
            patched.__module__, patched.__qualname__ = owner.__name__, name
        setattr(owner, name, patched)
        self.undo.callback(undo)
        return undo

    def guard(self) -> ContextManager[Any]:
        """In a study, a failure within it does not end the training. Here it does, as the fix would be lost."""
        return ExitStack()

    def note(self, fact: str, *values: Any) -> None:
        """Tells a study what was just applied. Outside a study nobody listens."""

    def unsupported(self, knobs: Sequence[str], reason: str) -> None:
        print(f"{' and '.join(knobs)} cannot be applied: {reason}", file=sys.stderr)


class Outermost:
    """A wrapper for `Patcher.patch` that leaves alone each call which is made within another."""

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        self._wrapper, self.is_running = wrapper, False

    def __call__(__self, __original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if __self.is_running:
            return __original(*args, **kwargs)
        __self.is_running = True
        try:
            return __self._wrapper(__original, *args, **kwargs)
        finally:
            __self.is_running = False
