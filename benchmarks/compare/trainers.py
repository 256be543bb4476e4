"""LoRA on a tiny Qwen2 under a public trainer, compared with itself with one flag changed at a time.

python -m benchmarks.compare.trainers {trl,llamafactory,swift} [--verbose] [WORD]

The trainer must be installed. It is imported once, and each run is a fork.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from autotune_kit._apply.patcher import Patcher
from autotune_kit._step.torch import without_checkpoint

from benchmarks.compare.in_process import Comparing

COMMON = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 4,
    "weight_decay": 0.01,
    "adam_beta2": 0.999,
    "max_grad_norm": 1.0,
    "max_steps": 60,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "output_dir": "out",
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
    "dataloader_num_workers": 0,
}
# Each changed flag, with the kind of its finding.
CHANGES = {
    "lora_alpha": (128, "wiring"),
    "lora_dropout": (0.2, "dropout"),
    "rank": (4, "structure"),
    "learning_rate": (2e-3, "schedule"),
    "lr_scheduler_type": ("linear", "schedule"),
    "warmup_steps": (12, "schedule"),
    "weight_decay": (0.5, "update"),
    "adam_beta2": (0.95, "update"),
    "max_grad_norm": (0.3, "update"),
    "gradient_accumulation_steps": (4, "data"),
}


def trl(rank, lora_alpha, lora_dropout, **flags):
    from datasets import load_dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    adapter = LoraConfig(r=rank, lora_alpha=lora_alpha, lora_dropout=lora_dropout, target_modules="all-linear")
    rows = load_dataset("json", data_files="chats.json", split="train")
    SFTTrainer("model", SFTConfig(**flags), train_dataset=rows, peft_config=adapter).train()


def llamafactory(rank, **flags):
    flags |= {"model_name_or_path": "model", "dataset": "chats", "dataset_dir": ".", "template": "qwen"}
    flags |= {"stage": "sft", "do_train": True, "lora_rank": rank, "overwrite_output_dir": True}
    import_module("llamafactory.train.tuner").run_exp(flags)


def swift(rank, **flags):
    flags |= {"model": "model", "model_type": "qwen2", "template": "qwen", "dataset": "chats.json", "lora_rank": rank}
    flags |= {"torch_dtype": "float32", "fp16": False, "check_model": False}
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    import_module("swift.pipelines").sft_main(words)


TRAINERS = {
    "trl": "trl.trainer.sft_trainer",
    "llamafactory": "llamafactory.train.tuner",
    "swift": "swift.pipelines.train",
}


def prepare():
    """Writes the model, its tokenizer and the data into the working folder."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer

    letters = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=letters, merges=[], eos_token="<|im_end|>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    tokenizer.save_pretrained("model")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    Qwen2ForCausalLM(Qwen2Config(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)).save_pretrained("model")
    turns = ([("user", f"What is {n} squared?"), ("assistant", f"It is {n * n}.")] for n in range(400))
    chats = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    Path("chats.json").write_text(json.dumps(chats))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    described = {"file_name": "chats.json", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    Path("dataset_info.json").write_text(json.dumps({"chats": described}))


def _run(trainer, recording, changes):
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    script = partial(globals()[trainer], **{"rank": 8, **COMMON, **changes})
    return comparing.compare(recording, script) if recording else comparing.record(script)


def forked(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("word", nargs="?", default="", help="only the flags whose name holds it")
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    options, comparing, named = parser.parse_args(), Comparing(), []
    os.chdir(comparing.folder)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": "cache", "MODELSCOPE_CACHE": "cache"}
    prepare()
    Patcher().patch(torch.utils.checkpoint, "checkpoint", without_checkpoint)  # Transformers binds it on import.
    import_module(TRAINERS[options.trainer])
    recording = forked(options.trainer, None, {})
    print("unchanged", *forked(options.trainer, recording, {}).lines(), sep="\n    ", flush=True)
    for flag, (value, kind) in CHANGES.items():
        if options.word in flag:
            found = forked(options.trainer, recording, {flag: value})
            named.append([each.kind for each in found.findings[:1]] == [kind])
            if options.verbose or not named[-1]:
                print(flag, *found.lines(), sep="\n    ", flush=True)
    print(f"{options.trainer}: {sum(named)} of {len(named)} flags named first")
