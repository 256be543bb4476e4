"""A real `npu` device type. Its memory is the host's, and each kernel is the CPU's in the chip's arithmetic.

A process can never take the device back, so it is set up only where `STAND_IN_CHIP` names a chip.
"""

import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from autotune_kit._apply.patcher import Patcher
from autotune_kit._emulate.torch import FirstGeneration, SecondGeneration
from torch.utils._pytree import tree_leaves, tree_map

NAME = os.environ.get("STAND_IN_CHIP")
VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"]
WHOLE = ["convolution", "convolution_backward", "copy_", "native_group_norm"]  # A backend must supply these too.
# From torch_npu's AutoCastOps.cpp.
LOWERED = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "scaled_dot_product_attention"]
WIDENED = [
    "softmax.int",
    "log_softmax.int",
    "layer_norm",
    "group_norm",
    "mse_loss",
    "nll_loss",
    "cross_entropy_loss",
    "exp",
    "log",
]

aten, keys = torch.ops.aten, torch._C.DispatchKey
libraries = [torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")]
generator = torch.Generator()  # The card has a random stream of its own.
planted = {}  # By an operator's name, a function that is called with its kernel and arguments in the kernel's place.
runtime = SimpleNamespace(is_up=True, options={})
chip = None


def set_up(module):
    global chip
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", module)
    torch.Tensor.pin_memory = torch.Tensor.clone  # A backend in Python can supply no allocator for it.
    patcher = Patcher()
    with patcher.undo:  # The emulator's patches stand for torch_npu's scaler, which is here itself.
        chip = FirstGeneration(patcher) if NAME == "910A" else SecondGeneration()
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *(f"aten::{name}" for name in WHOLE)}
    for name in sorted(name[6:] for name in names if name.startswith("aten::")):
        is_view = name.partition(".")[0] in VIEWS
        libraries[0].impl(name, partial(_view if is_view else _aten_kernel, name), "PrivateUse1")
    if NAME == "910B":  # torch_npu has its own kernels for the whole of `matmul`.
        libraries[0].impl("matmul", partial(launch, "matmul", torch.matmul), "PrivateUse1")
        libraries[0].impl("matmul_backward", partial(launch, "matmul_backward", _matmul_backward), "PrivateUse1")
    libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in LOWERED + WIDENED:
        libraries[0].impl(name, partial(_autocast, name), "AutocastPrivateUse1")


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _view(name, *args, **kwargs):
    return _operator(name).redispatch(torch._C.DispatchKeySet(keys.CPU), *args, **kwargs)


def _aten_kernel(name, *args, **kwargs):
    operator = _operator("zeros" if name == "_efficientzerotensor" else name)  # A tensor here needs memory.
    if name not in ("copy_", "index.Tensor", "_index_put_impl_"):
        others = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_cpu and x.ndim and x.numel()]
        assert not others, f"Expected all tensors to be on the same device, in {name}"
    with _own_stream(torch.Tag.nondeterministic_seeded in operator.tags):
        # A number that stood for a tensor arrives unwrapped, and may fit only another overload.
        pairs = zip(operator._schema.arguments, args, strict=False)
        is_unwrapped = any(str(each.type) == "Tensor" and isinstance(x, int | float) for each, x in pairs)
        return launch(name.partition(".")[0], operator.overloadpacket if is_unwrapped else operator, *args, **kwargs)


def launch(name, kernel, /, *args, **kwargs):
    """Runs a kernel on CPU tensors that share the memory of its operands."""
    if not runtime.is_up:
        raise RuntimeError("the runtime has been finalized")
    originals = {}

    def on_host(x):
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if not torch.is_tensor(x):
            return x
        host = x if x.is_cpu else _pointed(torch.empty(0, dtype=x.dtype), x.untyped_storage().host, x)
        originals[id(host)] = x, host, (host.shape, host.stride(), host.data_ptr())
        return host

    def on_card(host):
        if id(host) in originals or not torch.is_tensor(host):
            return originals.get(id(host), (host,))[0]
        return _pointed(torch._C._acc.create_empty_tensor((0,), host.dtype), _storage(host), host)

    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
        args, kwargs = tree_map(on_host, (args, kwargs))
        with chip:
            result = planted[name](kernel, *args, **kwargs) if name in planted else kernel(*args, **kwargs)
        for x, host, before in originals.values():
            if before != (host.shape, host.stride(), host.data_ptr()):  # The kernel has resized its output.
                _pointed(x, _storage(host), host)
        return tree_map(on_card, result)


def _storage(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("npu", 0), memory.nbytes())
    storage.host = memory
    return storage


def _pointed(x, storage, like):
    return _view("set_.source_Storage_storage_offset", x, storage, like.storage_offset(), like.shape, like.stride())


@contextmanager
def _own_stream(is_random):
    if not is_random:
        yield
        return
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


def _matmul_backward(gradient, left, right, wanted):
    """It takes matrices, or batches of them."""
    return (gradient @ right.mT).sum_to_size(left.shape), (left.mT @ gradient).sum_to_size(right.shape)


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu") if name in LOWERED else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(keys.AutocastPrivateUse1)):
        args, kwargs = tree_map(
            lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, (args, kwargs)
        )
        return _operator(name)(*args, **kwargs)
