"""Applies a recipe in MindSpore.

Hooks do not fire in a compiled graph, so each change becomes part of the script's own cells and functions before they
are compiled. The code that runs in a step therefore keeps to the Python that MindSpore's graph compiler accepts.
"""

# The loss scale wraps the script's loss function, so it comes before the pins, which then see the function unwrapped.
FILES = {
    "cpu": ("cpu_ops",),
    "precision": ("amp_level", "amp_dtype"),
    "loss_scale": ("loss_scale", "drop_overflow"),
    "pins": ("module_pins", "operator_pins"),
    "source_pins": ("source_pins",),
    "rate": ("lr_factor", "warmup", "optimizer_scale"),
}
