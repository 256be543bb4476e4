"""The knobs in PyTorch. They are patches of classes and functions, so a saved or copied model holds no code of ours.

A later entry's patches wrap an earlier one's. So an update that is skipped does not count towards the warm-up, and the
loss scale sees an engine's config after the precision has been set in it.
"""

FILES = {
    "rate": ("lr_factor", "warmup"),
    "loss_scale": ("loss_scale", "drop_overflow"),
    "precision": ("amp_level", "amp_dtype", "switches"),
    "pins.cpu": ("cpu_ops",),
    "pins.operator_pins": ("operator_pins",),
    "pins.module_pins": ("module_pins",),
    "pins.source_pins": ("source_pins",),
}
