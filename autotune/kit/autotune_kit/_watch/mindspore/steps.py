"""The outermost calls that train: of a gradient function, an optimizer, a cell, or a graph that holds one of them."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Callable

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._nested import replaced
from autotune_kit._recipe import RecipeError
from autotune_kit._watch.run import Run

if TYPE_CHECKING:
    from autotune_kit._watch.mindspore.reporter import Reporter


class Steps:
    reporter: Reporter

    def __init__(self, run: Run) -> None:
        self.pending: list[Callable[[], None]] = []  # set-up that waits until the script has finished a constructor
        self.is_probing = False
        self._run = run
        self._training: set[int] = set()
        self._classes: set[type] = set()
        self._is_open = self._is_compiled = self._is_marked = False
        self.mark = ops.constexpr(lambda: self._mark(), name="mark_training", reuse_result=False)
        api = sys.modules[ms.jit.__module__]
        run.patch(getattr(api, "_JitExecutor", None) or api._MindsporeFunctionExecutor, "__call__", self._function)
        run.patch(nn.Cell, "compile_and_run", self._graph)

    def watch(self, cell: Any) -> None:
        """Its calls are known to train. Python looks for `__call__` on the class."""
        self._training.add(id(cell))
        if type(cell) not in self._classes:
            self._classes.add(type(cell))
            self._run.patch(type(cell), "__call__", self._cell)

    def call(self, call: Callable[[], Any], uncompiled: Callable[[], Any], args: Any) -> Any:
        """Of a function that is known to train."""
        return self._observed(None, None, call, uncompiled, args)

    def _mark(self) -> bool:
        """Code of ours that trains calls this. It runs while a graph is compiled, and tells whether that is so."""
        self._is_marked = True
        return self._is_compiled

    def _cell(self, __original: Callable[..., Any], __cell: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(__original, __cell, *args, **kwargs)
        return self._observed(__cell, id(__cell), call, partial(_construct, __cell, args, kwargs), args)

    def _graph(self, __original: Callable[..., Any], __cell: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._compiled, __original, __cell, *args, **kwargs)
        return self._observed(__cell, id(__cell), call, partial(_construct, __cell, args, kwargs), args)

    def _function(self, __original: Callable[..., Any], __executor: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._compiled, __original, __executor, *args, **kwargs)
        return self._observed(None, id(__executor.fn), call, partial(__executor.fn, *args, **kwargs), args)

    def _compiled(self, *call: Any, **kwargs: Any) -> Any:
        with replaced(vars(self), "_is_compiled", True):
            return call[0](*call[1:], **kwargs)

    def _observed(
        self, target: Any, key: int | None, call: Callable[[], Any], uncompiled: Callable[[], Any], args: Any
    ) -> Any:
        if self._is_open or not self._run.active:
            return call()
        self._is_open, self._is_marked = True, False
        try:
            is_known = key is None or key in self._training
            with self._run.guard():
                while self.pending:
                    self.pending.pop(0)()
                if is_known or not self._run.steps:
                    self.reporter.before(args, uncompiled)
            self._is_marked = False
            outputs = call() if self._run.steps else self._first(call)
            if self._run.active and (is_known or self._is_marked):
                self._training.add(key or 0)
                with self._run.guard():
                    self.reporter.after(target, outputs)
            return outputs
        finally:
            self._is_open = False

    def _first(self, call: Callable[[], Any]) -> Any:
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


def _construct(cell: Any, args: Any, kwargs: Any) -> Any:
    return cell.construct(*args, **kwargs)
