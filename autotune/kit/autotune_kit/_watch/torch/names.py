"""The path by which the user's own model names each module, and which modules are pinned."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, Hashable, Iterable, Sequence

import torch
from torch import nn

from autotune_kit._apply.entries import matches_module as matches
from autotune_kit._pins import resolve
from autotune_kit._watch.run import Run

WRAPPED = (["module"], ["_orig_mod"])  # the only child of DistributedDataParallel, an averaged model and the like

is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)  # or exporting


@dataclass
class Place:
    name: str  # a path, or the class of a module that has no owner
    is_root: bool
    pinned_as: str | None = None  # the name of the outermost pinned module that holds it
    narrow_dtype: Any = None  # in which the script kept this model's weights, if the recipe has widened them


class Names:
    """A script may never call its model, only `forward`, `training_step` or its parts. So owners are tracked."""

    def __init__(self, run: Run, pins: Sequence[str]) -> None:
        self.places: weakref.WeakKeyDictionary[Any, Place | None] = weakref.WeakKeyDictionary()  # None: a wrapper
        self._owners: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
        self._pins = pins
        self._covered: dict[str, set[str]] = {}  # for each pin that has matched, the `pinned_as` of its modules
        if hasattr(nn.modules.module, "register_module_module_registration_hook"):  # since PyTorch 2.0
            run.on_detach(nn.modules.module.register_module_module_registration_hook(self._registered).remove)

    def add(self, module: Any) -> list[Any]:
        """Names the model that this module is part of, and returns the modules that are new."""
        model = self._outermost(module)
        new = [inner for inner in model.modules() if inner not in self.places]
        while [name for name, _ in model.named_children()] in WRAPPED:
            self.places.setdefault(model, None)
            model = next(model.children())
        unnamed = set(new)
        for path, inner in model.named_modules(remove_duplicate=False):
            if inner in unnamed:
                self.places.setdefault(inner, Place(path or type(inner).__name__, is_root=not path))
        for path, inner in model.named_modules(remove_duplicate=False) if self._pins else ():
            if inner in unnamed:
                self._pin(path, inner)
        return new

    def check_pins(self) -> None:
        """Raises, with the nearest names, for a pin that none of the models seen so far has."""
        unmatched = [pin for pin in self._pins if pin not in self._covered]
        if unmatched:
            resolve(unmatched, {place.name: module for module, place in self.places.items() if place})

    def pins_outside(self, names: Iterable[str]) -> list[str]:
        return [pin for pin in self._pins if self._covered.get(pin, set()).isdisjoint(names)]

    def _pin(self, path: str, module: Any) -> None:
        for pin in self._pins:
            if matches(pin, path, module):
                # Its parts too: a list is never called, and checkpointing calls them from outside.
                for place in filter(None, map(self.places.get, module.modules())):
                    place.pinned_as = place.pinned_as or path or type(module).__name__
                    self._covered.setdefault(pin, set()).add(place.pinned_as)

    def _outermost(self, module: Any) -> Any:
        for owner in (reference() for reference in reversed(self._owners.get(module, ()))):
            if owner is not None and any(child is module for child in owner.children()):
                return self._outermost(owner)
        return module

    def _registered(self, owner: Any, name: str, child: Any) -> None:
        if child is not None and isinstance(child, Hashable) and not is_compiling():
            alive = [reference for reference in self._owners.get(child, ()) if reference() is not None]
            self._owners[child] = [*alive, weakref.ref(owner)]
