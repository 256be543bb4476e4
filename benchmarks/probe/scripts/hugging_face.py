"""Trains the model in ./model on ./rows.json: `hugging_face.py trainer|sft|dpo|zero2|zero3|fsdp2 [--fault]`.

With `--fault` the rate is 1e-6 and the weights are bf16, so that nearly every update is rounded away.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

kind, is_faulty = sys.argv[1], "--fault" in sys.argv
rows = json.loads(Path("rows.json").read_text())
options = {"output_dir": "out", "use_cpu": True, "bf16": True, "per_device_train_batch_size": 2, "report_to": []}
options |= {"max_steps": 20, "learning_rate": 1e-6 if is_faulty else 1e-4, "gradient_accumulation_steps": 2}
if kind.startswith("zero"):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, with nothing to compile
    zero = {"stage": int(kind[-1]), "reduce_bucket_size": 100000}
    options["deepspeed"] = {"bf16": {"enabled": True}, "zero_optimization": zero, "train_batch_size": "auto"}
    options["deepspeed"] |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16 if is_faulty else torch.float32)
if kind == "fsdp2":  # accelerate turns FSDP on only for an accelerator, so the model is sharded here
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
if kind in ("sft", "dpo"):
    import datasets
    import trl

    config, trainer = (trl.SFTConfig, trl.SFTTrainer) if kind == "sft" else (trl.DPOConfig, trl.DPOTrainer)
    pairs = [{"prompt": row["instruction"], "chosen": row["output"], "rejected": row["output"][::-1]} for row in rows]
    data = datasets.Dataset.from_list(pairs if kind == "dpo" else [{"text": row["output"]} for row in rows])
    trainer(model, args=config(**options), train_dataset=data, processing_class=tokenizer).train()
else:
    data = [{"input_ids": (ids := tokenizer(row["output"]).input_ids[:8]), "labels": ids} for row in rows]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=data)
    if kind == "fsdp2":  # or accelerate would wrap the shards in DDP
        trainer.accelerator.prepare_model = lambda model, **_: model
    trainer.train()
