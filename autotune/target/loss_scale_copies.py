"""Find a loss scale that a job keeps in two places.

One place multiplies the loss and the other divides the gradient, so moving only one would change the learning rate.
"""

from __future__ import annotations

import re
from dataclasses import replace

from autotune.commands import flags
from autotune.configs.tree import scalar
from autotune.core.recipe import LOSS_SCALE, number
from autotune.target.bindings import Binding, Wiring
from autotune.target.commands import mentions
from autotune.target.located_yaml import LocatedYaml

# These match a name in lower case, without its separators.
_LOSS_SCALE = re.compile(r"(loss|grad|gradient|amp|fp16|static|fixed|un)scal|scalesense|(?<!con)sens(value)?$")
_OTHER_PURPOSE = re.compile(r"window|interval|init|^min|min$|max|mode$|enable|^(use|is|need)|dynamic|power|growth")
_SIZE = re.compile(r"im(a?ge?)|size|res|crop|lr")


def with_scale_copies(source: LocatedYaml, wiring: Wiring) -> Wiring:
    """A place that is named like a loss scale and holds the same number follows it. A less certain one is named."""
    own, job, stack = wiring.bindings.get(LOSS_SCALE), wiring.job, wiring.stack
    if stack and not (stack.scale_key or stack.in_trainer):
        return wiring  # Its repo is known to keep the scale once.
    if own is None and stack and LOSS_SCALE in wiring.of_stack:
        own = Binding(stack.scale_key, f"--{stack.scale_key}")
    if own is None or (scale := number(wiring.read()[LOSS_SCALE])) is None:
        return wiring
    taken = {name for at in (own, *wiring.bindings.values()) for name in (*at.keys, at.flag, at.env)}
    taken.add(own.flag and flags.key(own.flag))  # A flag beats the key of its own name.
    places = {name: Binding(env=name) for name in job.env}
    places |= {name: Binding(flag=name) for name in flags.named_values(flags.words_of(job.argv))}
    places |= {name: Binding(key=name) for name in (job.config.leaves() if job.config else ())}
    copies, suspects = {}, []
    for name, place in places.items():
        plain, value = re.sub(r"[\W_]", "", name.lower()), number(scalar(str(place.read(job, is_list=False))))
        if name in taken or not value or _OTHER_PURPOSE.search(re.sub(r".*\.|[\W_]", "", name.lower())):
            continue
        is_named = bool(_LOSS_SCALE.search(plain))
        if is_named and value == scale and (not place.key or mentions("config", [*job.argv, *job.env.values()])):
            copies[name] = place
        elif is_named or (value == scale > 1 and "scal" in plain and not _SIZE.search(plain)):
            suspects.append(name)
    if copies:
        undo = "If it is something else, give it an entry of its own in trial.knobs."
        source.note(("trial",), f"{', '.join(copies)} holds the loss scale too, so it moves with loss_scale. {undo}")
    if suspects:
        fix = "If so, set both under trial.knobs.loss_scale.values, or a new scale would act as a new LR."
        source.note(("trial",), f"{', '.join(suspects)} may be the same loss scale, and is not moved with it. {fix}")
    return replace(wiring, scale_copies=tuple(copies.values()))
