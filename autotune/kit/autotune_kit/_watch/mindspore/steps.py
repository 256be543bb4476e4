"""The outermost calls that train: of a gradient function, an optimizer, a cell, or a graph that holds one of them."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._apply.knobs import RecipeError
from autotune_kit._watch.run import AttachedProcess


class TrainingCalls:
    """`before` gets a call's arguments, its uncompiled form and whether it is compiled; `after` its cell and result."""

    def __init__(self, run: AttachedProcess, before: Callable[..., None], after: Callable[[Any, Any], None]) -> None:
        self.is_probing = False
        self.pins: set[str] = set()  # that have run in a training call, or were compiled into one
        self._run, self._before, self._after = run, before, after
        self._pending: list[Callable[[], None]] = []
        self._training: set[int | None] = {None}  # the ids of the cells and functions that train
        self._is_open = self._is_marked = False
        self._pins_now: set[str] = set()
        # Our code that trains calls this, which also runs while a graph is compiled.
        self.mark = ops.constexpr(lambda: setattr(self, "_is_marked", True), name="mark_training", reuse_result=False)
        api = sys.modules[ms.jit_class.__module__]
        executor = getattr(api, "_JitExecutor", None) or api._MindsporeFunctionExecutor
        run.patch(executor, "__call__", self._function, guarded=False)
        run.patch(nn.Cell, "compile_and_run", self._cell, guarded=False)
        run.patch(nn.Cell, "compile", self._compile, guarded=False)
        run.listen("ran", self._pins_now.add)

    def watch(self, cell: Any, setup: Callable[[], None]) -> None:
        """Declares that the cell's calls train. `setup` waits for the next call, as the cell is still being made."""
        self._training.add(id(cell))
        self._pending.append(setup)
        if self._run.is_first(f"calls of {id(type(cell))}"):  # Python looks for `__call__` on the class.
            self._run.patch(type(cell), "__call__", self._cell, guarded=False)

    def finish_setup(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def _cell(self, __original: Callable[..., Any], __cell: Any, *args: Any, **kwargs: Any) -> Any:
        call, uncompiled = partial(__original, __cell, *args, **kwargs), lambda: __cell.construct(*args, **kwargs)
        return self.observe(call, uncompiled, args, __cell, is_compiled=ms.get_context("mode") == ms.GRAPH_MODE)

    def _function(self, __original: Callable[..., Any], __executor: Any, *args: Any, **kwargs: Any) -> Any:
        call, uncompiled = partial(__original, __executor, *args, **kwargs), partial(__executor.fn, *args, **kwargs)
        return self.observe(call, uncompiled, args, __executor.fn, is_compiled=True)

    def _compile(self, __original: Callable[..., Any], __cell: Any, *args: Any, **kwargs: Any) -> Any:
        """`Model.build` compiles a step ahead of its first call, which then finds nothing left to compile."""
        return self.observe(partial(__original, __cell, *args, **kwargs), None, (), __cell)

    def observe(self, call: Any, uncompiled: Any, args: Any, callee: Any = None, is_compiled: bool = False) -> Any:
        """Makes the call. Without a `callee` it is known to train, and without `uncompiled` it only compiles."""
        if self._is_open or not self._run.active:
            return call()
        self._is_open, key = True, None if callee is None else id(callee)
        try:
            with self._run.guard():
                self.finish_setup()
                if uncompiled and (key in self._training or not self._run.steps):
                    self._before(args, uncompiled, is_compiled)
            self._is_marked = False
            self._pins_now.clear()
            outputs = call() if self._run.steps else self._first_call(call)
            if self._run.active and (key in self._training or self._is_marked):
                self._training.add(key)
                self.pins |= self._pins_now
                with self._run.guard():
                    if uncompiled:
                        self._after(callee, outputs)
            return outputs
        finally:
            self._is_open = False

    def _first_call(self, call: Callable[[], Any]) -> Any:
        """Our code is compiled with the script's. If the call works without ours, the failure was ours."""
        try:
            return call()
        except Exception as error:
            if not self._is_marked or isinstance(error, RecipeError):
                raise
            failure = error
        self._run.remove_hooks()
        outputs = call()
        with self._run.guard():
            raise failure
        return outputs
