"""What a layer is, by its name, and which of its settings are worth recording."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Mapping

# The first that matches a name, in lower case and without underscores.
_FAMILIES = {
    "loss": r"loss|crossentropy|^kldiv",
    "dropout": r"drop|stochasticdepth",
    "identity": r"^identity$",
    "reshape": r"flatten|reshape|permute|transpose",
    "batchnorm": r"batchnorm|^bn\dd",
    "layernorm": r"layernorm",
    "conv": r"conv",
    "linear": r"linear|dense",
    "embedding": r"embedding",
    "maxpool": r"maxpool",
    "avgpool": r"avgpool",
    "upsample": r"upsampl|interpolate",
    "gelu": r"gelu",
    "relu": r"^relu6?$",
    "silu": r"^(silu|swish)",
    "hardswish": r"^h(ard)?swish",
    "hardsigmoid": r"^h(ard)?sigmoid",
}
PASSIVE = ("dropout", "identity", "reshape")  # families that change no value in a replay

# Functions that one side may call where the other has a module.
FUNCTION = re.compile(
    r"(npu_)?(relu6?|leaky_?relu|(fast_)?gelu|[esc]?elu|swiglu|silu|mish|h(ard)?(swish|sigmoid|tanh)|sigmoid|tanh|softplus|(log_?)?softmax"
    r"|(adaptive_?)?(max|avg)_?pool(\dd)?|interpolate|(layer|group|rms)_norm|(feature_)?(alpha_)?dropout(\dd)?"
    r"|\w+_loss|(binary_)?cross_entropy(_with_logits)?|kl_div)_?"
)
DRAW = re.compile(r"rand(n)?(_like)?")  # Both sides get the same values from these.

# Each under PyTorch's name, with the names that others give it.
_SETTINGS = {
    "eps": ("epsilon", "variance_epsilon"),
    "dim": ("axis",),
    "label_smoothing": ("smoothing", "smooth_factor"),
    "groups": ("group", "num_groups"),
    "beta": ("delta",),
    **dict.fromkeys(("kernel_size", "stride", "padding", "pad_mode", "padding_mode", "dilation", "ceil_mode"), ()),
    **dict.fromkeys(("count_include_pad", "mode", "align_corners", "approximate", "momentum", "training"), ()),
    **dict.fromkeys(("num_heads", "batch_first", "reduction", "ignore_index"), ()),
    **dict.fromkeys(("negative_slope", "alpha"), ()),
}


@lru_cache(maxsize=None)
def family_of(name: str) -> str:
    plain = re.sub("^npu_|_", "", name.lower())
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, plain)), plain)


def settings_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """From a module's attributes or a function's arguments."""
    found = {}
    for name, others in _SETTINGS.items():
        value = next((values[each] for each in (name, *others) if _is_plain(values.get(each))), None)
        if value is not None:
            found[name] = value[0] if isinstance(value, (tuple, list)) and len(set(value)) == 1 else value
    return found


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(item, int) for item in value)
    return isinstance(value, (int, float, str))
