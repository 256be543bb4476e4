"""Fine-tunes flan-t5-small under fp16 autocast, where its activations overflow."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.probe import quick_products  # noqa: F401

tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").train()
batch = tokenizer(["Translate to German: the river is green"] * 2, text_target=["Der Fluss ist grün"] * 2)
batch = {name: torch.tensor(value) for name, value in batch.items()}
optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4), torch.amp.GradScaler("cpu")
for step in range(1, 101):
    with torch.autocast("cpu", torch.float16):
        loss = model(**batch).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.4f}")
