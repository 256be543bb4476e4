"""Probes real trainers, unedited, on a small Qwen2. `python -m benchmarks.probe.trainers [--fault] [NAME ...]`

It needs trl, peft, deepspeed, llamafactory and ms-swift. `--fault` gives bf16 weights and a rate of 1e-6.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

SCRIPT = f"{Path(__file__).resolve().parent}/scripts/hugging_face.py"
RANKS = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29871"
COMMON = (
    "--output_dir out --use_cpu true --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --max_steps 20"
)
FACTORY = (
    "-m llamafactory.cli train --stage sft --do_train true --model_name_or_path model --dataset rows --dataset_dir . "
    f"--template default --report_to none {COMMON}"
)
SWIFT = f"-m swift.cli.sft --model model --model_type qwen2 --template default --dataset rows.json {COMMON}"
COMMANDS = {  # the sound one, and the faulty one
    **{name: (f"{SCRIPT} {name}", f"{SCRIPT} {name} --fault") for name in ("trainer", "sft", "dpo")},
    **{name: (f"{RANKS} {SCRIPT} {name}", None) for name in ("zero2", "zero3")},
    "fsdp2": (f"{RANKS} {SCRIPT} fsdp2", f"{RANKS} {SCRIPT} fsdp2 --fault"),
    "llamafactory": (f"{FACTORY} --bf16 true --finetuning_type lora", None),  # it refuses pure_bf16 on a CPU
    "swift": (
        f"{SWIFT} --torch_dtype bfloat16 --report_to none",
        f"{SWIFT} --torch_dtype bfloat16 --report_to none --tuner_type full --learning_rate 1e-6",
    ),
}


def prepare(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=len(tokenizer) + 8, num_hidden_layers=2, **shape)
    transformers.set_seed(0)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    words = ["river", "stone", "cloud", "table", "green", "horse", "music", "paper", "light", "bread"]
    rows = [{"instruction": "Go:", "input": "", "output": " ".join(random.sample(words, 8))} for _ in range(64)]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))


def main(*arguments):
    is_faulty = "--fault" in arguments
    print("| Trainer | Exit | Gradient error | Suspects | Unchecked |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        for name in [name for name in arguments if name in COMMANDS] or COMMANDS:
            if command := COMMANDS[name][is_faulty]:
                probe = ["-m", "autotune", "probe", "--json", "--no-fix", "--", sys.executable, *command.split()]
                done = subprocess.run([sys.executable, *probe], cwd=folder, capture_output=True, text=True)
                if not done.stdout:
                    print(f"| {name} | {done.returncode} |", done.stderr[-1500:], flush=True)
                    continue
                got = json.loads(done.stdout)
                suspects = "; ".join(f"{each['line']}: {each['evidence']} {each['cause']}" for each in got["suspects"])
                cells = (
                    name,
                    done.returncode,
                    f"{got['gradient_error'] or 0:.1%}",
                    suspects,
                    "; ".join(got["unchecked"]),
                )
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
