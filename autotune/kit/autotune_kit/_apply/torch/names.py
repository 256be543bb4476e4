"""The path by which the script's own model names each of its modules."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterator

import torch

from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import is_compiling
from autotune_kit._apply.torch.optimizers import never_compiled

WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def modules_in(module: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the module and its parts, with their paths. PyTorch's own walk fails on an unhashable module."""
    yield ".".join(path), module
    for name, child in module._modules.items():
        if child is not None:
            yield from modules_in(child, path if name in WRAPPER_NAMES else (*path, name))


def named_modules(model: Any) -> list[tuple[str, Any]]:
    """Returns paths that are the same on one card as on eight, and compiled or not. The whole model's is empty."""
    while list(model._modules.keys()) in [[name] for name in ("module", *WRAPPER_NAMES)]:  # as in DDP or an engine
        model = next(iter(model._modules.values()))
    return list(modules_in(model))


class ModuleNames:
    """Names each model when any part of it is first called or compiled, since a script may never call the whole.

    Modules are known by their `id`, as some cannot be hashed.
    """

    def __init__(self, patcher: Patcher, on_named: Callable[[list[tuple[str, Any]]], None] = lambda _: None) -> None:
        self._patcher, self._on_named = patcher, on_named
        self._named: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._paths: dict[int, str | None] = {}  # None for a wrapper
        self._parents: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parents_of: dict[int, list[int]] = {}
        hook = torch.nn.modules.module.register_module_module_registration_hook(self._register)
        patcher.undo.callback(hook.remove)
        patcher.patch(torch.nn.Module, "__call__", self._call, guarded=False)
        patcher.patch(torch, "compile", self._compile)

    def modules(self) -> dict[str, Any]:
        """Returns the named modules by path. A whole model goes by its class, and of equal paths the first counts."""
        named: dict[str, Any] = {}
        for key, module in list(self._named.items()):
            if self._paths[key] is not None:
                named.setdefault(self._paths[key] or type(module).__name__, module)
        return named

    def _register(self, parent: Any, name: str, child: Any) -> None:
        if not is_compiling():
            self._parents[id(parent)] = parent
            alive = [key for key in self._parents_of.get(id(child), ()) if key in self._parents]
            self._parents_of[id(child)] = [*alive, id(parent)]

    def _call(__self, __call: Any, __module: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and id(__module) not in __self._named:
            __self._name_guarded([__module])
        return __call(__module, *args, **kwargs)

    def _compile(self, compile: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled step calls no module from Python, so all models are named just before it is traced."""
        compiled = compile(*args, **kwargs)
        callbacks = torch._dynamo.callback.callback_handler.start_callbacks
        if self._name_all not in callbacks:
            callbacks.append(self._name_all)
            self._patcher.undo.callback(
                lambda: callbacks.remove(self._name_all) if self._name_all in callbacks else None
            )
        return compiled

    def _name_all(self, *_: Any) -> None:
        self._name_guarded(list(self._parents.values()))

    @never_compiled
    def _name_guarded(self, modules: list[Any]) -> None:
        with self._patcher.guard():
            for module in modules:
                if id(module) not in self._named:
                    self._name(module)

    def _name(self, module: Any) -> None:
        model = self._outermost(module)
        new = [(path, each) for path, each in named_modules(model) if id(each) not in self._named]
        for path, each in [*new, *((None, each) for _, each in modules_in(model))]:
            if id(each) not in self._named:
                self._named[id(each)], self._paths[id(each)] = each, path
        self._on_named(new)

    def _outermost(self, module: Any) -> Any:
        for key in reversed(self._parents_of.get(id(module), ())):
            parent = self._parents.get(key)
            if parent is not None and any(child is module for child in parent._modules.values()):
                return self._outermost(parent)
        return module
