"""The training of `silent.py` on two ranks under ZeRO 3 in bf16, with a weight decay that it does not have."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch

from benchmarks.compare.scripts import silent

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo needs nothing compiled.
rank, has = silent.join_ranks(), set().__contains__
os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
config = {"train_batch_size": 16, "gradient_clipping": 5, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
with deepspeed.zero.Init(config_dict_or_path=config):
    model, _ = silent.build(has, rank)
optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.05, weight_decay=0.1)
engine, *_ = deepspeed.initialize(
    model=model, optimizer=optimizer, config=config | {"zero_allow_untested_optimizer": True}
)
for step in range(12):
    tokens = silent.batch(has, step, rank)
    logits = engine(tokens[:, :-1]).flatten(0, 1).float()
    engine.backward(torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()))
    engine.step()
