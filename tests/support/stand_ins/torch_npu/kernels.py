"""Other kernels than the CPU's, for `device.planted`: wrong ones, and sound ones that differ as a real card's do."""

import random

import torch

_draws = random.Random(0)


def _first(change):
    """Changes a kernel's first result."""

    def kernel(plain, *args, **kwargs):
        result = plain(*args, **kwargs)
        return change(result) if torch.is_tensor(result) else type(result)([change(result[0]), *result[1:]])

    return kernel


def _drops_last_tile(plain, left, right):
    """The sum stops at a multiple of 16."""
    whole = left.shape[1] // 16 * 16 or left.shape[1]
    return plain(left[:, :whole], right[:whole])


def _forgets_last_element(result):
    result.view(-1)[-1] = 0
    return result


def _races(result):
    """Every other call, a block is read before it is written."""
    _races.calls = getattr(_races, "calls", 0) + 1
    return result.index_fill(0, torch.tensor([_draws.randrange(len(result))]), 0) if _races.calls % 2 else result


def _overwrites_repeats(plain, gradient, indices, count, *_):
    return gradient.new_zeros(count, gradient.shape[-1]).index_put((indices.flatten(),), gradient.flatten(0, -2))


def _lax_in_half(plain, x, *args):
    return plain(x, *args) * (1 if x.dtype == torch.float32 else 1.05)


def _fails_on_large_values(plain, x):
    return torch.where(x > 45, torch.nan, plain(x)) if x.dtype != torch.float32 else plain(x)


# By the fault's name, the operator and its kernel.
WRONG = {
    "a product drops its last tile": ("mm", _drops_last_tile),
    "one element is never written": ("silu", _first(_forgets_last_element)),
    "softmax is 5% off in half precision": ("_softmax", _lax_in_half),
    "a weight's gradient is mirrored": (
        "convolution_backward",
        lambda plain, *args: tuple(x.flip(-1) if index == 1 else x for index, x in enumerate(plain(*args))),
    ),
    "repeated indices are not summed": ("embedding_dense_backward", _overwrites_repeats),
    "a norm's gradient is 3% off": ("native_layer_norm_backward", _first(lambda x: x * 1.03)),
    "a strided operand is read as dense": (
        "tanh",
        lambda plain, x: plain(x.as_strided(x.shape, torch.empty(x.shape).stride())),
    ),
    "argmax is off by one": ("argmax", _first(lambda x: (x - 1).abs())),
    "the update is half as large": ("addcdiv_", lambda plain, *args, value: plain(*args, value=value / 2)),
    "large values give NaN": ("sigmoid", _fails_on_large_values),
    "attention ignores its mask": ("npu_fusion_attention", lambda plain, *args: plain(*args[:7], None, *args[8:])),
    "RMS norm has its own epsilon": ("npu_rms_norm", lambda plain, x, gamma, *_: plain(x, gamma, 0.1)),
    "rotary pairs the wrong channels": ("npu_rotary_mul", lambda plain, *args: plain(*args[:3], "interleave")),
    "SwiGLU passes no gradient": ("npu_swiglu_backward", _first(torch.zeros_like)),
    "GELU's gradient is 20% off": ("npu_gelu_backward", _first(lambda x: x * 0.8)),
    "streams race": ("cumsum", _first(_races)),
}


def _in_tf32(plain, *args, **kwargs):
    """It truncates, which is worse than rounding."""
    cut = [(x.view(torch.int32) & ~0x1FFF).view(x.dtype) if x.dtype == torch.float32 else x for x in args]
    return plain(*cut, **kwargs)


def _adds_atomically(plain, target, axis, indices, source, **options):
    """One at a time, in any order and in the tensor's own type."""
    target = target.clone()
    for index in _draws.sample(range(len(indices)), len(indices)):
        target.select(axis, indices[index]).add_(source.select(axis, index))
    return target


def _picks_last_tie(plain, x, axis, *args):
    result = plain(x.flip(axis), axis, *args)
    return x.shape[axis] - 1 - result if torch.is_tensor(result) else (result[0], x.shape[axis] - 1 - result[1])


def _unsorted_top(plain, x, count, axis=-1, largest=True, is_sorted=True):
    values, indices = plain(x.flip(axis), count, axis, largest, True)
    indices = x.shape[axis] - 1 - indices
    return (values, indices) if is_sorted else (values.flip(axis), indices.flip(axis))


def _first_write_wins(plain, target, axis, indices, source, **options):
    is_tensor = torch.is_tensor(source)
    return plain(target, axis, indices.flip(axis), source.flip(axis) if is_tensor else source, **options)


def _leaves_weight_unset(plain, *args):
    loss, weight = plain(*args)
    return loss, weight if args[3] else torch.full_like(weight, _draws.random())


SOUND = {
    **dict.fromkeys(("mm", "bmm", "addmm"), _in_tf32),
    "index_add": _adds_atomically,
    "argmax": _picks_last_tie,
    "max": lambda plain, *args: _picks_last_tie(plain, *args) if args[1:] else plain(*args),
    "topk": _unsorted_top,
    "scatter": _first_write_wins,
    "nll_loss_forward": _leaves_weight_unset,
    "sum": lambda plain, x, *args, **kwargs: plain(x.flip(args[0]) if args and args[0] else x, *args, **kwargs),
    # Its buffer is empty on a GPU.
    "log_sigmoid_forward": lambda plain, x: (plain(x)[0], torch.empty(0)),
    "log_sigmoid_backward": lambda plain, gradient, x, _: gradient * (-x).sigmoid(),
}
