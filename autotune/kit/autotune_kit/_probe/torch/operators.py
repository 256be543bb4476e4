"""One call of an operator: what it reads and writes, and how it is done again on the shadows."""

from __future__ import annotations

import re
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, Callable, Iterator

import torch

from autotune_kit._apply.torch.fp32 import map_operands, tensors_among
from autotune_kit._apply.torch.fused import FUSED_EQUIVALENTS
from autotune_kit._probe.blame import HALVES, Half
from autotune_kit._probe.sites import CallSite
from autotune_kit._probe.torch.equivalents import CARD_ATTENTION, attention, cuda_equivalent
from autotune_kit._probe.torch.shadows import HALF_TYPES, Shadows, is_float, strided_copy, widened

TF32 = Half("tf32", 3.39e38, 2.0**-136, 2.0**-10)
_PRODUCTS = r"b?mm|addb?mm|baddbmm|matmul|linear|convolution(_backward)?"
_SHAPE_ONLY = r"\w+_like|new_\w+"
_COPIES = r"(_foreach_)?(copy|zero)_|clone|_to_copy|cat|stack|\w+_copy|embedding|index(_select)?|(zeros|ones)(_like)?"
_BRANCHES = r"(threshold|hardtanh|hardswish|hardsigmoid|leaky_relu)_backward"  # Their slope jumps with `self`.
# These add in the tensor's own type, and on a card in any order.
_SUMS_IN_PLACE = r"_?(index_(add|put|reduce)|scatter_(add|reduce)|put|col2im|cum(sum|prod))\w*"
_SUMS_IN_PLACE += r"|\w*(embedding|pool|upsample|pad|unfold)\w*_backward"
# These compute nothing, draw random numbers, or read the chip's overflow flag.
_UNCHECKED = rf"{_SHAPE_ONLY}|\w*dropout\w*|_amp_\w+|\w+_float_status|_?npu_(dtype|format)_cast\w*|\w+_flatten_weight"
_ROW_WISE = r"b?mm|addmm|baddbmm|matmul|linear|convolution|_to_copy|(copy|zero|fill)_"  # So is any pointwise operator.
_WHOLE = "convolution|cudnn_grid_sampler"  # Their backward operators cannot be checked in some rows, or on the CPU.
_UNDECLARED = ("running_mean", "running_var", "dropout_state")
_PLAIN_NAMES = {"_to_copy": "cast", "to": "cast", "rsub": "sub", "mm": "matmul", "bmm": "matmul", "addmm": "linear"}


class Operator:
    """What the probe needs to know of an operator, worked out once."""

    def __init__(self, func: Any) -> None:
        self.func, self.name = func, func.overloadpacket.__name__
        self.arguments = [each.name for each in func._schema.arguments]
        self.plain_name = _PLAIN_NAMES.get(self.name) or re.sub(r"^(native_|_foreach_|_)|_$", "", self.name)
        self.is_foreign = func.namespace != "aten"  # Such a schema may not declare its writes or its randomness.
        self.is_collective = "c10d" in func.namespace or "hcom" in self.arguments
        self.may_alias = self._is("to|type_as|reshape|contiguous|flatten")  # Only inference mode shows these.
        self.is_skipped = (func.is_view and not self.may_alias) or torch.Tag.inplace_view in func.tags
        self.is_skipped |= func.namespace == "profiler"
        self.is_skipped |= self._is(r"\w*empty\w*|_unsafe_view|record_stream|_?pin_memory|is_\w+|equal|_assert\w+")
        # The schemas do not say that batch norm writes its statistics, or cuDNN its state of dropout.
        self.written = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        self.written += [name for name in self.arguments if name in _UNDECLARED and "backward" not in self.name]
        self.unread = {each.name for each in func._schema.arguments if each.is_out}
        self.unread |= {"self"} if self._is(rf"(_foreach_)?(copy|zero|fill)_|{_SHAPE_ONLY}") else set()
        is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        self.is_sampler = is_seeded and (func._schema.is_mutable or self._is(r"rand\w*|bernoulli|multinomial|poisson"))
        self.is_random = is_seeded or self.is_foreign
        self.draws_by_type = self._is("native_dropout|normal")  # In another type these may draw other numbers.
        self.has_branches = self._is(_BRANCHES)
        self.is_copy = self._is(_COPIES)
        self.is_product = self._is(_PRODUCTS)
        self.is_layer = self.is_product or self._is(r"\w*attention\w*|topk|sort")
        self.is_sum = self._is(r"(_foreach_)?(add|sub)_?|rsub|cat|stack|where")
        self.is_paired = self._is(r"_(amp_)?foreach_\w+|_fused_(adam|sgd|adagrad)\w*")  # It works item by item.
        self.picks_index = self._is("argm(ax|in)|m(ax|in)|_to_copy")
        self.is_card_attention = self._is(CARD_ATTENTION)

        # The rest serves the check of kernels.
        self.equivalent = FUSED_EQUIVALENTS.get(self.name) if func.namespace == "npu" else None
        self.is_unknown = self.is_foreign and not self.equivalent
        self.is_stock = not self.is_foreign and f"aten/{func.name()[6:]}/CPU" not in torch.library._impls
        results = [str(each.type) for each in func._schema.returns]
        is_drawn = is_seeded and not (self.equivalent or {"dropout_p", "dropout"} & set(self.arguments))
        self.is_checked = bool(self.written or any("Tensor" in each for each in results))
        self.is_checked &= not (is_drawn or self.is_collective or self.may_alias or self._is(_UNCHECKED))
        self.has_ties = "Tensor" in results and self._is("arg(max|min|sort)|sort|topk|kthvalue")
        self.has_ties |= len(results) == 2 and self._is("(cum)?m(ax|in)|(nan)?median|mode")
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")
        has_further_results = len(results) > 1 and not (self.has_ties or "backward" in self.name)
        self.has_own_backward = self.is_foreign or is_composite or has_further_results or self._is(_WHOLE)
        self.has_own_backward &= not func._schema.is_mutable or "batch_norm" in self.name
        self.holds_products = self.is_product or self._is(r"\w*(mm|mv|dot|dist|linear|attention|rnn|lstm|gru)(_\w*)?")
        self.is_row_wise = torch.Tag.pointwise in func.tags or self._is(_ROW_WISE)
        self.has_free_signs = self._is("_?linalg_(svd|eigh?|qr)|geqrf")  # Either sign of each vector is right.
        self.sums_in_place = self._is(_SUMS_IN_PLACE)
        self.may_collide = self._is(r"_?(scatter|index_put(_impl)?|index_copy|put)_?")

    def _is(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self.name))


operator_of = lru_cache(maxsize=None)(Operator)


class OperatorCall:
    def __init__(self, operator: Operator, args: Any, kwargs: dict[str, Any], shadows: Shadows) -> None:
        self.operator, self._shadows = operator, shadows
        self._positions = len(args)
        self.site: CallSite | None = None  # The tracer fills it in when it is first needed.
        self.given = {**dict(zip(operator.arguments, args)), **kwargs}
        by_name = {name: tensors_among(value) for name, value in self.given.items()}
        self.tensors = [x for tensors in by_name.values() for x in tensors]
        self.read = [x for name in by_name if name not in operator.unread for x in by_name[name] if is_float(x)]
        targets = [(name, x) for name in dict.fromkeys(operator.written) for x in by_name.get(name, ())]
        # The shadows take the real run's branches, so a scaler's verdict is the real one.
        self.written = [x for name, x in targets if is_float(x) and name != "found_inf"]
        self._discrete = [x for name, x in targets if not is_float(x) or name == "found_inf"]
        self._scratch: dict[int, Any] = {}
        self._random_state: RandomState | None = None
        self.is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors)
        self.has_values = any(map(shadows.has_values, self.read + self.written))
        is_narrow_product = operator.is_product and self.read and self.read[0].dtype != torch.float64
        self.product_type = product_type(self.read[0].device) if is_narrow_product else None

    @property
    def rounds(self) -> bool:
        """Whether half precision can make its result differ from fp32's, even if its inputs are exact."""
        default = None if self.tensors else torch.get_default_dtype()
        made = self.given.get("dtype") or next((x.dtype for x in self.written), default)
        if self.operator.is_copy:
            return made in HALF_TYPES and any(x.dtype != made for x in self.read or self.tensors)
        return made in HALF_TYPES or bool(self.product_type) or any(x.dtype in HALF_TYPES for x in self.read)

    def prepare(self, has_shadow: bool) -> None:
        """Keeps what the real operator is about to change."""
        for x in self._discrete:
            self._scratch[id(x)] = x.clone()
            if x.layout is torch.strided and not x.is_floating_point():  # `x` may be a view of a float's bytes.
                self._shadows.forget(x)
        for x in self.written if has_shadow else ():
            self._shadows.materialize(x)
        if self.operator.is_random and has_shadow and self.tensors:
            self._random_state = RandomState(self.tensors[0].device, self.given.get("generator"))

    def inputs_of(self, index: int, result: Any) -> list[Any]:
        """Returns the tensors from which the `index`th result is made."""
        if self.given.get("training") or self.given.get("train"):  # A norm's running statistics feed only themselves.
            running = [self.given.get("running_mean"), self.given.get("running_var")]
            return [x for x in self.read if x is result or not any(x is each for each in running)]
        if not self.operator.is_paired:
            return self.read
        values = [value for name, value in self.given.items() if name not in self.operator.unread]
        items = [each[index % len(each)] if isinstance(each, (list, tuple)) and each else each for each in values]
        return list(filter(is_float, items))

    def in_fp32(self) -> Any:
        """Runs the operator on the shadows."""
        drops = self.given.get("dropout_p") if self.operator.is_card_attention else self.given.get("dropout")
        if self.operator.draws_by_type or drops:
            return self.narrowed()
        given = map_operands(self._widened, self.given)
        if self.operator.is_card_attention:
            return attention(given)
        if self.operator.has_branches:
            given["self"] = widened(self.given["self"]).to(given["self"].device)
        if "half_to_float" in given:
            given["half_to_float"] = False
        if "dtype" in self.operator.arguments and not (self.tensors or given.get("dtype")):  # The default is half.
            given["dtype"] = torch.float32
        if self.product_type and not self.written:  # In this chip's fp32 the shadow would round as the real one does.
            home = tensors_among(given)[0].device
            wide = map_operands(partial(_double, device=home if home.type == "cuda" else "cpu"), given)
            return map_operands(lambda x: x.to(home, torch.float32) if is_float(x) else x, self._run(wide))
        with _exact_convolutions(self.operator.is_product and self.tensors[0].device.type != "cpu"):
            return self._run(given)

    def narrowed(self) -> Any:
        """Passes the shadows' error through an operator that cannot be done in fp32. Its own rounding stays unseen."""
        drops = self.given.get("dropout")

        def narrow(x: Any) -> Any:
            if not is_float(x):
                # Only with dropout was the forward pass narrowed too, so that its workspace fits.
                return self._discrete_copy(x) if torch.is_tensor(x) and drops else self._scratch.get(id(x), x)
            return strided_copy(self._shadows.exact(x) if self._shadows.has_values(x) else x, x)

        return map_operands(lambda x: widened(x) if is_float(x) else x, self._run(map_operands(narrow, self.given)))

    def on_cpu(self, given: dict[str, Any]) -> Any:
        """Runs the CPU's kernel, or what stands in for it. Raises NotImplementedError if there is neither."""
        operator, by_name = self.operator, cuda_equivalent(self.operator.name)
        if by_name or operator.is_card_attention:
            return (by_name or attention)(given)
        if operator.has_free_signs or (operator.is_unknown and operator.func.namespace == "npu"):
            raise NotImplementedError
        plain = None if operator.is_stock else torch._decomp.decomposition_table.get(operator.func)
        return self.invoke(operator.equivalent or plain or operator.func, given)

    def invoke(self, function: Callable[..., Any], given: dict[str, Any]) -> Any:
        names = self.operator.arguments[: self._positions]
        return function(*map(given.get, names), **{name: given[name] for name in given if name not in names})

    def _widened(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            if isinstance(x, torch.device) and self._shadows.is_on_host:
                return torch.device("cpu")
            return torch.float32 if isinstance(x, torch.dtype) and x in HALF_TYPES else x
        if is_float(x) and id(x) not in self._scratch:
            exact = self._shadows.exact(x)
            return exact.clone() if exact is x and self.operator.is_foreign else exact
        x = widened(self._discrete_copy(x))
        return x.cpu() if self._shadows.is_on_host else x

    def _discrete_copy(self, x: Any) -> Any:
        """Returns what the shadows use for a tensor that has no shadow, which they must not change."""
        workspace: Any = self.given.get("workspace", self.given.get("reserve"))
        if "rnn" in self.operator.name and x is workspace and x.numel():
            known = self._shadows.workspaces
            return known.get(x.untyped_storage(), x) if self.given.get("dropout") else known[x.untyped_storage()]
        return self._scratch.get(id(x), x)

    def _run(self, given: dict[str, Any]) -> Any:
        with ExitStack() as undo:
            if self._random_state:
                undo.callback(RandomState(self.tensors[0].device, self.given.get("generator")).restore)
                self._random_state.restore()
            return self.invoke(self.operator.func, given)


class RandomState:
    """The present state of each generator from which an operator on this device may draw."""

    def __init__(self, device: Any, generator: Any = None) -> None:
        pairs: list[Any] = [(torch.get_rng_state, torch.set_rng_state)]
        pairs += [(generator.get_state, generator.set_state)] if generator else []
        if device.type != "cpu":
            card = getattr(torch, device.type)
            pairs.append((partial(card.get_rng_state, device), lambda state: card.set_rng_state(state, device)))
        self._saved = [(get, put, get()) for get, put in pairs]

    def restore(self) -> bool:
        """Returns whether anything had been drawn. A needless restoring would reseed cuDNN's dropout."""
        changed = [(put, state) for get, put, state in self._saved if not torch.equal(get(), state)]
        for put, state in changed:
            put(state)
        return bool(changed)


def _double(x: Any, device: Any) -> Any:
    return x.to(device).double() if is_float(x) and not x.is_complex() else x


@lru_cache(maxsize=None)
def product_type(device: Any) -> Half | None:
    """Returns the type to which this device rounds the operands of an fp32 product, as a first-generation 910 does."""
    if device.type == "meta":
        return None
    values = torch.tensor([1 + 2.0**-20, 2.0**-40], dtype=torch.float32).repeat(64, 32).to(device)
    fine, tiny = torch.mm(values, torch.eye(64, dtype=torch.float32, device=device))[0, :2].tolist()
    return HALVES["fp16"] if not tiny else TF32 if fine == 1 else None


@contextmanager
def _exact_convolutions(is_needed: bool) -> Iterator[None]:
    """Convolutions keep only 11 bits of fp32 by default, on a GPU and on a 910B."""
    npu = getattr(getattr(torch, "npu", None), "conv", None)
    owner, flag = (npu, "allow_hf32") if npu else (torch.backends.cudnn, "allow_tf32")
    with ExitStack() as undo:
        if is_needed and getattr(owner, flag):
            undo.callback(setattr, owner, flag, True)
            setattr(owner, flag, False)
        yield
