"""An ordinary script around Hugging Face's Trainer, with a tiny model. It knows nothing of autotune."""

import os

from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
texts = [{"input_ids": [first, 1 + label], "label": label} for first in range(3, 19) for label in (0, 1)]
model = GPT2ForSequenceClassification(GPT2Config(vocab_size=19, n_embd=16, n_layer=1, n_head=1, pad_token_id=0))
if "HALVE" in os.environ:
    model = model.bfloat16()
trainer = Trainer(
    model,
    args,
    train_dataset=texts[8:],
    eval_dataset=texts[:8],
    compute_metrics=lambda output: {"accuracy": float((output.predictions.argmax(-1) == output.label_ids).mean())},
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
