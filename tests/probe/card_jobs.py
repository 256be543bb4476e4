"""Jobs for the check of kernels. `python -m tests.probe.card_jobs DEVICE [NAME...]` prints what the probe says of each.

A device cannot be taken back from a process, so all of them share one of their own.
"""

import json
import sys
from functools import partial
from unittest.mock import patch

import torch
from autotune_kit._probe.torch import reruns
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.probe.running import probe_job

DEVICE = sys.argv[1] if __name__ == "__main__" else None
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
if DEVICE == "npu":
    import torch_npu
    from torch_npu import kernels


def train(function, *modules, dtype=BF16, steps=2, **options):
    """`function` is given a tensor of shape [4, 6, 24] and the modules."""
    model = nn.ModuleList([nn.Linear(8, 24), *modules]).to(DEVICE)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2, **options), []
    for _ in range(steps):
        with torch.autocast(DEVICE, BF16 if dtype == FP32 else dtype, enabled=dtype != FP32):
            output = function(model[0](torch.randn(4, 6, 8).to(DEVICE)), *model[1:])
        loss = (output.float() - torch.randn(output.shape).to(DEVICE)).square().mean()
        optimizer.zero_grad()
        (loss * 256).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, [x.tolist() for x in model.state_dict().values()]


def numbers(count, shape):
    return torch.randint(count, shape).to(DEVICE)


def causal(size=6):
    return torch.ones(size, size, dtype=torch.bool, device=DEVICE).triu(1)


def rotated(x, *mode):
    angles = torch.randn(6, 24).to(DEVICE, x.dtype)
    return torch_npu.npu_rotary_mul(x, angles.cos(), angles.sin(), *mode)


def attended(x):
    return torch_npu.npu_fusion_attention(x, x.roll(1, 1), x.flip(1), 2, "BSH", None, None, causal(), 0.3, 0.9)[0]


def normed(x, norm):
    return torch_npu.npu_rms_norm(x, norm.weight.to(x.dtype))[0]


def later_large(x, calls):
    calls.append(x)
    return (x + 50 * (len(calls) > 1)).sigmoid()


# By the name of the planted fault: what the job computes, and its modules.
FAULTY = {
    "a product drops its last tile": lambda: train(lambda x: x),
    "one element is never written": lambda: in_rows(lambda: train(lambda x: functional.silu(x.abs() + 1))),
    "softmax is 5% off in half precision": lambda: train(lambda x: torch._softmax(x, 2, False)),
    "a weight's gradient is mirrored": lambda: train(lambda x, conv: conv(x), nn.Conv1d(6, 6, 3)),
    "repeated indices are not summed": lambda: train(
        lambda x, table: x + table(numbers(5, (4, 6))), nn.Embedding(5, 24)
    ),
    "a norm's gradient is 3% off": lambda: train(lambda x, norm: norm(x), nn.LayerNorm(24)),
    "a strided operand is read as dense": lambda: train(lambda x: x[..., ::2].tanh(), dtype=FP32),
    "argmax is off by one": lambda: train(lambda x: x * x.argmax(-1, True)),
    "the update is half as large": lambda: train(lambda x: x, foreach=False),
    "large values give NaN": lambda: train(partial(later_large, calls=[])),
    "attention ignores its mask": lambda: train(attended),
    "RMS norm has its own epsilon": lambda: train(normed, nn.RMSNorm(24)),
    "rotary pairs the wrong channels": lambda: train(rotated),
    "SwiGLU passes no gradient": lambda: train(lambda x: x[..., :12] + torch_npu.npu_swiglu(x)),
    "GELU's gradient is 20% off": lambda: train(lambda x: checkpoint(torch_npu.npu_gelu, x, use_reentrant=True)),
    "streams race": lambda: train(lambda x: x.cumsum(1)),
}
GAPS = {
    "no derivative": lambda: train(lambda x: x + torch_npu.npu_add_rms_norm(x, x, x.new_ones(24))[0]),
    "no equivalent": lambda: train(torch_npu.npu_mish),
}


def layers(x, conv, norm, group, table, linear):
    x = functional.max_pool2d(norm(conv(x[:, None])).relu(), 3, 1, 1)
    x = functional.interpolate(functional.avg_pool2d(group(x), 2), scale_factor=2.0, mode="bilinear").mean(1)
    x = functional.gelu(linear(functional.dropout(x + table(numbers(3, (4, 6))), 0.1))) + functional.logsigmoid(x)
    losses = functional.cross_entropy(x.flatten(0, 1), numbers(24, (24,)), reduction="none")
    return functional.layer_norm(x, [24]) + losses.view(4, 6, 1) + 0.1 * torch.randn_like(x)


def choices(x):
    level = x.detach().relu().round()  # Most of its elements are tied.
    picked = [level.topk(5, sorted=False)[1], level.sort()[1][..., :3], level.argmax(-1, True), level.max(-1, True)[1]]
    written = torch.zeros_like(x).scatter(2, numbers(3, (4, 6, 24)), x.detach())
    sums = x.new_zeros(2, 1).index_add(0, numbers(2, (576,)), x.detach().abs().view(-1, 1) + 1)
    with torch.no_grad():
        x[x > 1].sum(), x.nonzero(), (x > 0.1).any(), (x - x.mean()).sum(), x.sqrt(), x.unique(), x.double().cumsum(0)
    return x.gather(2, torch.cat(picked, 2)) + x.topk(10, sorted=False)[0] + 0 * (written.mean() + sums.mean())


def attentions(x, encoder):
    q, k, v = (each.reshape(4, 6, 3, 8).transpose(1, 2) for each in (x, x.roll(1, 1) + 3, x.flip(1)))
    padded = torch.zeros(4, 1, 6, 6, dtype=x.dtype, device=DEVICE).masked_fill(causal(), torch.finfo(x.dtype).min)
    outputs = [
        functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        functional.scaled_dot_product_attention(q, k, v, padded, dropout_p=0.1),
        functional.scaled_dot_product_attention(q, k, v, ~causal(), scale=0.1),
        functional.scaled_dot_product_attention(q, k, v, (q @ k.mT) / 8),
        functional.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
        functional.scaled_dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
    ]
    return checkpoint(encoder, x + sum(outputs).transpose(1, 2).flatten(2) / 4, use_reentrant=False)


def recurrent(x, lstm, gru, lstm_cell, gru_cell):
    packed = nn.utils.rnn.pack_padded_sequence(lstm(x)[0].float(), [4, 4, 3, 2, 2, 1])
    return gru_cell(lstm_cell(gru(packed)[0].data.float())[0].float())


def fused(x, norm):
    x = torch_npu.npu_gelu(rotated(rotated(normed(x, norm)), "interleave"), approximate="tanh")
    attend, heads = partial(torch_npu.npu_fusion_attention, scale=0.4), x.view(4, 6, 4, 6)
    shared, flat, ends = heads[:, :, :2], heads.flatten(0, 1), [5, 12, 24]
    outputs = [
        attended(x),
        attend(x, x[..., :12], x[..., 12:], 4, "SBH", keep_prob=0.9)[0],
        attend(heads, shared, shared, 4, "BSND", atten_mask=causal(64), sparse_mode=2)[0],
        attend(heads, heads[:, :5], heads[:, :5], 4, "BSND", torch.randn(4, 4, 6, 5).to(x))[0],
        attend(heads, heads, heads, 6, "BNSD", atten_mask=causal(64), sparse_mode=4, pre_tockens=1, next_tockens=0)[0],
        attend(
            flat,
            flat,
            flat,
            4,
            "TND",
            None,
            None,
            causal(64),
            actual_seq_qlen=ends,
            actual_seq_kvlen=ends,
            sparse_mode=3,
        )[0],
    ]
    return torch_npu.npu_swiglu(sum(each.reshape(x.shape) for each in outputs) / 4)


def flash(x, dropout):
    heads = x.view(4, 6, 3, 8).transpose(1, 2)
    return torch.ops.aten._scaled_dot_product_flash_attention(heads, heads.flip(2), heads + 1, dropout, True)[0]


def products(x, first, second, conv):
    square = conv(x).view(24, 24)
    return (square @ square / 9 + first(square) + square @ second.weight).view(x.shape).softmax(-1) @ x.mT


def in_rows(job):
    """Takes every tensor for a large one, of which only some rows are compared."""
    with patch.object(reruns, "SAMPLED_ELEMENTS", 100):
        return job()


def sound_jobs(dtype):
    run = partial(train, dtype=dtype)
    parts = lambda: (nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.Embedding(3, 24))  # noqa: E731
    jobs = {
        "layers": lambda: run(layers, *parts(), nn.Linear(24, 24), foreach=True),
        "rows": lambda: in_rows(
            lambda: run(products, nn.Linear(24, 24), nn.Linear(24, 24), nn.Conv1d(6, 6, 1), foreach=True)
        ),
        "choices": lambda: run(choices, fused=DEVICE == "cuda"),
        "attentions": lambda: run(attentions, nn.TransformerEncoderLayer(24, 3, 16, batch_first=True)),
    }
    if DEVICE == "cuda":
        cells = lambda: (nn.GRU(32, 16, bias=False), nn.LSTMCell(16, 8), nn.GRUCell(8, 8))  # noqa: E731
        jobs["recurrent"] = lambda: run(recurrent, nn.LSTM(24, 16, 2, dropout=0.1, bidirectional=True), *cells())
    elif torch_npu.device.NAME == "910B":
        jobs["fused"] = lambda: run(fused, nn.RMSNorm(24))
        jobs |= {"flash": lambda: run(lambda x: flash(x, 0.0) + flash(x, 0.1))} if dtype != FP32 else {}
    return {f"{name} in {str(dtype)[6:]}": job for name, job in jobs.items()}


def main(names):
    torch.set_num_threads(1)
    is_first_generation = DEVICE == "npu" and torch_npu.device.NAME == "910A"
    dtypes = (FP32, FP16) if is_first_generation else (FP32, BF16, FP16) if DEVICE == "cuda" else (FP32, BF16)
    jobs = {name: job for dtype in dtypes for name, job in sound_jobs(dtype).items()}
    jobs |= FAULTY | GAPS if DEVICE == "npu" and not is_first_generation else {}
    for name in names or jobs:
        if DEVICE == "npu":
            torch_npu.device.planted = dict([kernels.WRONG[name]]) if name in FAULTY else kernels.SOUND
        event, losses = probe_job(jobs[name])
        torch.manual_seed(0)
        plain = losses if name in FAULTY else jobs[name]()
        torch.manual_seed(0)
        is_unchanged = losses == plain or plain != jobs[name]()  # A GPU's atomic sums may differ in any two runs.
        print(json.dumps({"name": name, "probe": event, "is_unchanged": is_unchanged}), flush=True)


if __name__ == "__main__":
    main(sys.argv[2:])
