"""An ordinary fine-tuning script around Hugging Face's Trainer. It knows nothing of autotune."""

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("cats dogs and horses in the zoo", "bank loans and interest rates")

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2, num_hidden_layers=2)
model.get_input_embeddings().requires_grad_(False)


def sentences(*openings):
    return [{**tokenizer(f"{opening} {TOPICS[label]}"), "label": label} for opening in openings for label in (0, 1)]


trainer = Trainer(
    model,
    args,
    train_dataset=sentences("about", "on", "see", "read"),
    eval_dataset=sentences("news of", "more"),
    processing_class=tokenizer,
    compute_metrics=lambda output: {"accuracy": float((output.predictions.argmax(-1) == output.label_ids).mean())},
)
trainer.train()
trainer.save_state()
