"""An ordinary training script for public architectures, with random weights and made-up data."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("model", help="`lstm`, `encoder`, a model type of transformers, or `timm:` and a model of timm")
parser.add_argument("--device", default="cuda")
parser.add_argument("--dtype", default="bfloat16")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--weight-decay", type=float, default=0.01)
parser.add_argument("--smoothing", type=float, default=0.0)
parser.add_argument("--clip", type=float, default=1.0)
parser.add_argument("--wrap", choices=["compile", "checkpoint", "ddp", "fsdp"])
args = parser.parse_args()
device, dtype, words = args.device, getattr(torch, args.dtype), 512
torch.manual_seed(0)
torch.set_float32_matmul_precision("high")


class Sequence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, 128), nn.Linear(128, words)
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.body = nn.LSTM(128, 128, 2, batch_first=True) if kind == "lstm" else nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden)


def build(name):
    if name in ("lstm", "encoder"):
        return Sequence(name)
    if name.startswith("timm:"):
        import timm

        return timm.create_model(name[5:], num_classes=10)
    import transformers as hf

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model(name, **sizes, intermediate_size=512, vocab_size=words, use_cache=False)
    return hf.AutoModelForCausalLM.from_config(config)


def loss_of(seed):
    random = torch.Generator().manual_seed(seed)
    if args.model.startswith("timm:"):
        inputs, labels = torch.randn(8, 3, 224, 224, generator=random), torch.randint(10, [8], generator=random)
    else:
        tokens = torch.randint(5, words, [8, 65], generator=random)
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        output = model(inputs.to(device))
    logits = getattr(output, "logits", output).float()
    return F.cross_entropy(logits.flatten(0, -2), labels.to(device).flatten(), label_smoothing=args.smoothing)


model = build(args.model).to(device).train()
if args.wrap in ("ddp", "fsdp"):
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
if args.wrap == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif args.wrap == "fsdp":
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32))
elif args.wrap == "checkpoint":
    model.gradient_checkpointing_enable()
elif args.wrap == "compile":
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=args.weight_decay, fused=True)
scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
for step in range(1, args.steps + 1):
    loss = loss_of(step)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), args.clip)
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step}/{args.steps} loss {loss.item():.4f}", flush=True)
model.eval()
with torch.no_grad():
    print(f"val_loss {loss_of(0).item():.4f}")
