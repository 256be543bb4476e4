"""Run by torchrun on two ranks: each engine trains a model whose squares overflow fp16, under each recipe in turn.

Rank 0 prints one JSON line for each pair.
"""

import json
import os
import sys

import torch
from autotune_kit._watch import torch as hooks
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import AttachedProcess
from torch import distributed, nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        wide = 500 * self.up(x)
        normed = wide / (wide * wide).sum(-1, keepdim=True).sqrt() + (wide * wide).mean() * 0
        return x + self.down(normed)


def net():
    return nn.Sequential(nn.Embedding(8, 8), Block(), nn.Linear(8, 8))


def plain_step(model, optimizer):
    def step(loss_of):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        return loss

    return step


def groups(model):
    weights = list(model.parameters())
    groups.latest = torch.optim.SGD([{"params": weights[:2]}, {"params": weights[2:]}], 0.1)
    return groups.latest


def ddp():
    model = nn.parallel.DistributedDataParallel(net().half())
    return plain_step(model, groups(model)), lambda: list(model.parameters())


def fsdp2():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = net(), distributed.device_mesh.init_device_mesh("cpu", (2,))
    for part in (model[1].up, model[1], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    return plain_step(model, groups(model)), lambda: [weight.full_tensor() for weight in model.parameters()]


def zero(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and nothing is compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    sharding = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_batch_size": 8, "fp16": {"enabled": True, "loss_scale": 2}, "zero_optimization": sharding}
    config["zero_allow_untested_optimizer"] = True
    engine = deepspeed.initialize(model=(model := net()), optimizer=groups(model), config=config)[0]

    def step(loss_of):
        engine.backward(loss := loss_of(engine))
        engine.step()
        step.scale = engine.optimizer.loss_scale
        return loss

    def weights():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return [weight.detach().clone() for weight in model.parameters()]

    return step, weights


def megatron():
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.transformer_config import TransformerConfig

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, fp16=True, use_cpu_initialization=True
    )

    class Parallel(ColumnParallelLinear):
        def forward(self, x):
            return super().forward(x)[0]

    inner = net()
    inner[1].down = Parallel(8, 8, config=config, init_method=nn.init.xavier_normal_)
    model = nn.parallel.DistributedDataParallel(Float16Module(config, inner))
    return plain_step(model, groups(model)), lambda: list(model.parameters())


ENGINES = {"ddp": ddp, "fsdp2": fsdp2, "zero2": lambda: zero(2), "zero3": lambda: zero(3), "megatron": megatron}
LINE = f"ranks.py:{Block.forward.__code__.co_firstlineno + 2}"
RECIPES = {
    "none": {},
    "O0": {"amp_level": "O0"},
    "bf16": {"amp_dtype": "bf16"},
    "line": {"fp32_ops": [LINE]},
    "function": {"fp32_ops": ["ranks.py:Block.forward"]},
    "module": {"fp32_ops": ["1"]},
    "operator": {"fp32_ops": ["op:mul"]},
    "scale": {"fp32_ops": [LINE], "loss_scale": 64},
    "warmup": {"fp32_ops": [LINE], "warmup": 4},
    "by-hand": {"fp32_ops": [LINE]},  # the same warm-up
}


def train(engine, warms_up):
    torch.manual_seed(0)
    step, weights = engine()
    torch.manual_seed(1 + distributed.get_rank())
    x = torch.randint(8, (4, 4))
    for update in (1, 2, 3):
        for group in groups.latest.param_groups if warms_up else ():
            group["lr"] = 0.1 * update / 4
        loss = step(lambda model: nn.functional.cross_entropy(model(x).float().flatten(0, 1), x.flatten()))
    own = torch.cat([weight.detach().float().flatten() for weight in weights()])
    distributed.broadcast(other := own.clone(), 1)
    return {"loss": loss.item(), "apart": (own - other).abs().max().item(), "scale": getattr(step, "scale", None)}


def main():
    for name in sys.argv[1:]:
        for recipe, knobs in RECIPES.items():
            run = AttachedProcess(parse_request(json.dumps({"knobs": knobs})))
            hooks.install(run)
            if not distributed.is_initialized():
                distributed.init_process_group("gloo")
            result = train(ENGINES[name], recipe == "by-hand") | {"steps": run.steps, "attached": run.active}
            run.remove_hooks()
            if distributed.get_rank() == 0:
                print("RESULT", json.dumps([name, recipe, result]), flush=True)


if __name__ == "__main__":
    main()
