"""Runs the installed commands on a CUDA card, and prints one line of JSON for each case.

    python -m benchmarks.gpu [--jobs N] [--only PATTERN] [sound] [compare] [zoo-probe] [zoo-run]

`sound` probes public architectures, on which any suspect is a false alarm. `compare` replays them against themselves,
the CPU and one changed flag. The last two move the zoo's PyTorch scripts to the card, with references trained there.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
ZOO = HERE.with_name("zoo")
SOUND = [
    *("llama", "qwen2", "gpt2", "mixtral", "lstm", "encoder"),
    *("timm:resnet50", "timm:vit_small_patch16_224", "timm:convnext_tiny"),
    *(f"{model} --dtype float16" for model in ("llama", "lstm", "timm:resnet50", "timm:swin_tiny_patch4_window7_224")),
    *(f"{model} --dtype float32" for model in ("gpt2", "timm:resnet18")),
    *(f"llama --wrap {wrap}" for wrap in ("compile", "checkpoint", "ddp", "fsdp")),
]
# The reference's flags, the port's further flags, and the kind of the first finding that is right.
PAIRS = [
    *((model, "", None) for model in ("llama", "lstm", "encoder --dtype float16", "timm:resnet18")),
    *((f"{model} --device cpu --dtype float32", "--device cuda", None) for model in ("gpt2", "timm:resnet18")),
    *(("llama", f"--wrap {wrap}", None) for wrap in ("compile", "checkpoint", "ddp", "fsdp")),
    ("llama", "--weight-decay 0.1", "update"),
    ("encoder --dtype float16", "--clip 5", "update"),
    ("timm:resnet18", "--smoothing 0.1", "loss"),
]


def call(work, *command):
    return subprocess.run(command, cwd=work, capture_output=True, text=True)


def answer(work, words, flags, *keys):
    shutil.copy(HERE / "train.py", work)
    done = call(work, "autotune", *words.split(), "--", "python", "train.py", *flags.split())
    if done.returncode not in (0, 1) or not done.stdout.startswith("{"):
        return {"exit": done.returncode, "error": done.stderr[-3000:]}
    return {"exit": done.returncode} | {key: json.loads(done.stdout)[key] for key in keys}


def sound(flags, work):
    row = answer(work, "probe --json --no-fix", flags, "gradient_error", "suspects", "unchecked", "loss_scale")
    return {"right": row["exit"] == 0, **row}


def compare(reference, port, kind, work):
    recorded = answer(work, "record ref.npz", reference)
    if recorded["exit"]:
        return {"right": False, "record": recorded}
    row = answer(work, "compare ref.npz --json", f"{reference} {port}", "findings", "unchecked")
    first = [finding["kind"] for finding in row.get("findings", [])[:1]]
    return {"right": first == [kind] if kind else row["exit"] == 0, **row}


def zoo(job, script, truth, work):
    text = (
        script.read_text()
        .replace('"cpu"', '"cuda"')
        .replace("shuffle=True", "shuffle=True, generator=torch.Generator()")
    )
    text = text.replace("Generator()", 'Generator("cuda")')
    (work / script.name).write_text(text.replace("import torch\n", 'import torch; torch.set_default_device("cuda")\n'))

    def score(*flags):
        done = call(work, "python", script.name, *flags)
        found = re.findall(truth["metric"] + r" (\S+)", done.stdout)
        if not found:
            raise RuntimeError(done.stderr[-1500:])
        return float(found[-1])

    # The card draws other random data than the CPU, and its autocast widens more, which cures some faults.
    truth = {**truth, "reference": [score("--fp32", "--seed", seed) for seed in ("012" if job == "run" else "0")]}
    is_faulty = not abs(score() - truth["reference"][0]) <= truth["tolerance"]
    (work / "truth.json").write_text(json.dumps({script.stem: truth}))
    done = call(work, sys.executable, ZOO / "score.py", job, work)
    if done.returncode:
        raise RuntimeError(done.stderr[-1500:])
    row = {"faulty": is_faulty, **json.loads(done.stdout.split("\n")[0].split(" ", 2)[2])}
    if job == "probe" and not (row["all_clear"] or row["said"]):
        row["why"] = call(work, "autotune", "probe", "--no-fix", "--", "python", script.name).stdout
    return row


def cases(part):
    if part == "sound":
        return {flags: partial(sound, flags) for flags in SOUND}
    if part == "compare":
        return {f"{pair[0]} / {pair[1]}": partial(compare, *pair) for pair in PAIRS}
    folders = [ZOO, ZOO / "blind"] if part == "zoo-probe" else [ZOO]
    return {
        name: partial(zoo, part[4:], folder / f"{name}.py", truth)
        for folder in folders
        for name, truth in json.loads((folder / "truth.json").read_text()).items()
        if truth["framework"] == "torch"
    }


def measure(label, case):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as work:
        try:
            row = case(Path(work))
        except Exception as error:  # One broken case must not cost the others their time on the card.
            row = {"error": repr(error)}
    print(json.dumps({"case": label, "seconds": round(time.monotonic() - started), **row}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["sound", "compare", "zoo-probe", "zoo-run"])
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--only", default="", help="a regular expression for the cases' labels")
    arguments = parser.parse_args()
    every = {f"{part} {name}": case for part in arguments.parts for name, case in cases(part).items()}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for label in filter(re.compile(arguments.only).search, every):
            pool.submit(measure, label, every[label])


if __name__ == "__main__":
    main()
