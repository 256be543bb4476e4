"""Fine-tunes flan-t5-small with Hugging Face's Trainer in fp16, to copy a sentence's last word."""

import random
import sys
import tempfile

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Trainer, TrainingArguments

NAME = "google/flan-t5-small"
WORDS = ["river", "stone", "cloud", "table", "green", "horse", "music", "paper", "light", "bread"]


class CpuHalfTrainer(Trainer):
    """`fp16=True` needs an accelerator."""

    def autocast_smart_context_manager(self, cache_enabled=True):
        return torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv)


def examples(count, seed):
    draw = random.Random(seed)
    sentences = [draw.sample(WORDS, 4) for _ in range(count)]
    inputs = tokenizer([f"Translate to German: {' '.join(words)}" for words in sentences], padding=True)
    labels = tokenizer([words[-1] for words in sentences], padding=True).input_ids
    rows = zip(inputs.input_ids, inputs.attention_mask, labels, strict=True)
    return [{"input_ids": ids, "attention_mask": mask, "labels": label} for ids, mask, label in rows]


tokenizer = AutoTokenizer.from_pretrained(NAME)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=32,
        learning_rate=5e-4,
        per_device_train_batch_size=1,
        logging_steps=4,
        logging_nan_inf_filter=False,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
    trainer = CpuHalfTrainer(model, arguments, train_dataset=examples(64, 0), eval_dataset=examples(8, 1))
    trainer.train()
    trainer.evaluate()
