"""Whole scripts in ordinary styles, through the real commands. Each mistake is one edit to the port's text.

python -m benchmarks.compare.whole_scripts [--verbose] [--in-process] [WORD]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path

from autotune.core.comparison import PortComparison, PortFinding

SCRIPTS = Path(__file__).with_name("scripts")
# By model: the right text, the wrong text, and the kind and module of the finding.
MISTAKES = {
    "digits": [
        ("dataset.vision.Normalize([0.25], [0.28]), ", "", "data", None),
        ('3, pad_mode="valid", has_bias=True', '3, pad_mode="valid"', "structure", "features.3"),
        ("nn.Dropout(p=0.4)", "nn.Dropout(0.4)", "dropout", "classifier.2"),
        ("nn.Dropout2d(0.25)", "nn.Dropout(p=0.25)", "dropout", "features.6"),
        ("rho=0.9", "rho=0.95", "update", None),
        ("is_stair=True", "is_stair=True)[:1] * (50", "schedule", None),
    ],
    "unet": [
        ("stride=2, has_bias=True", "stride=2", "structure", "deconv"),
        ("3, dilation=2)", "3)", "layer", "enc1.conv2"),
        ("(x1, x2)", "(x2, x1)", "wiring", "dec.conv1"),
        ("pos_weight=ms.Tensor([2.0])", "", "loss", None),
        (", beta2=0.99", "", "update", None),
        ("(a, b, 3), nn.BatchNorm2d(b)", "(a, b, 3), nn.BatchNorm2d(b, momentum=0.997)", "statistics", "enc1.bn1"),
    ],
    "reviews": [
        ("embedding_table=Normal(1.0)", 'embedding_table="uniform"', "init", "lookup"),
        ('k, pad_mode="valid", ', "k, ", "layer", "filters.0"),
        ("batch_first=True, ", "", "layer", "gru"),
        (".max(axis=2)", ".mean(axis=2)", "wiring", "drop"),
        ("weight=ms.Tensor([1.0, 2.0, 0.5])", "", "loss", None),
        (", loss_scale=256.0", "", "update", None),
    ],
    "decoder": [
        ("ops.ones(32)), 1e-6", "ops.ones(32)), 1e-5", "layer", "blocks.0.attention_norm"),
        (" + MASK", "", "wiring", "blocks.0.attention.wo"),
        ("return h + self.w2", "return x + self.w2", "wiring", "blocks.1.attention_norm"),
        ("nn.SiLU()", "nn.GELU()", "layer", "blocks.0.act"),
        ("labels[:, 1:]", "labels[:, :-1]", "loss", None),
        ('"weight_decay": 0.0', '"weight_decay": 0.1', "update", "blocks.0.attention_norm"),
        ("min((step + 1) / 20, ", "min(1, ", "schedule", None),
    ],
    "gan": [
        ("ops.rand(16, 36) * 2 - 1", "ops.rand(16, 36)", "data", None),
        ("nn.LeakyReLU(0.1)", "nn.LeakyReLU()", "layer", "d.1"),
        ("nn.BatchNorm1d(40)", "nn.BatchNorm1d(40, eps=0.8)", "layer", "g.1"),
        ("gan.g.trainable_params(), 2e-4, beta1=0.5", "gan.g.trainable_params(), 2e-4", "update", "g.0"),
    ],
    "faces": [
        ("nn.PReLU(12)", "nn.PReLU()", "structure", "prelu"),
        ("nn.HSigmoid()", "nn.Sigmoid()", "layer", "gate"),
        ("nn.BatchNorm2d(12)", "nn.BatchNorm2d(12, use_batch_statistics=False)", "layer", "bn"),
        ("L2Normalize(axis=1, ", "L2Normalize(", "loss", None),
        ("momentum=0.9", "momentum=0.9, dampening=0.9", "update", None),
        ("[36, 60, 72]", "[3, 5, 72]", "schedule", None),
    ],
    "resnet": [
        ('stride, "pad", kernel // 2)', "stride)", "layer", "units.1.first.0"),
        ("out + identity", "out", "wiring", "units.0.relu"),
        ("nn.AvgPool2d(2, 2)", "nn.MaxPool2d(2, 2)", "layer", "units.1.down.0"),
        ("ops.ReduceMean", "ops.ReduceSum", "wiring", "end_point"),
        ("factor / 10", "factor / 9", "loss", None),
        (", loss_scale=128.0", "", "update", None),
    ],
    "vit": [
        ("axis=-1", "axis=1", "layer", "layers.0.attention.softmax"),
        (" + self.positions", "", "wiring", "layers.0.ln1"),
        ("DropPath(0.1)", "DropPath(0.3)", "dropout", "layers.0.path"),
        ("ops.ones(24) * 0.1", "ops.ones(24)", "init", "layers.0"),
        ("self.norm(x)[:, 0]", "self.norm(x).mean(1)", "wiring", "classifier"),
        ("ops.clip_by_global_norm(scaler.unscale(grads), 0.5)", "grads", "update", None),
    ],
    "translator": [
        (".masked_fill(mask, -1e9)", "", "wiring", "decoder.rnn"),
        ("hidden[0]", "ops.zeros_like(hidden[0])", "wiring", "decoder.attn"),
        ("ignore_index=0", "", "loss", None),
        ("16, has_bias=False", "16", "structure", "decoder.attn"),
    ],
    "ratings": [
        ("(user) * self", "(user) + self", "wiring", "logit"),
        ("self.relu(self.bn(self.fc1(deep)))", "self.bn(self.relu(self.fc1(deep)))", "wiring", "bn"),
        ("NeuMF().set_train()", "NeuMF()", "layer", "bn"),
        ("y) / 2", "y)", "update", None),
    ],
    "student": [
        ("ops.stop_gradient(features)", "features", "update", "fc2"),
        ("self.fc2(self.fc1(x))", "self.fc2(ops.stop_gradient(self.fc1(x)))", "update", "fc1"),
        ("4 * divergence", "divergence", "loss", None),
    ],
    "graph": [
        ("nn.ReLU()", "nn.ELU()", "layer", "act"),
        (" / self.mask.sum()", " / 50", "loss", None),
        (", weight_decay=5e-4", "", "update", None),
    ],
}


class Commands:
    def __init__(self, folder):
        self._folder = folder

    def record(self, script):
        self._autotune("record", self._folder / "ref.npz", script=script)
        return self._folder / "ref.npz"

    def compare(self, recording, script):
        fields = json.loads(self._autotune("compare", "--json", recording, script=script))
        return PortComparison(**fields | {"findings": [PortFinding(**each) for each in fields["findings"]]})

    def _autotune(self, *words, script):
        command = [Path(sys.executable).with_name("autotune"), *words, "--", sys.executable, script]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode > 1:
            raise RuntimeError(done.stderr[-1500:])
        return done.stdout


def edited(model, right="", wrong=""):
    source = (SCRIPTS / f"{model}_mindspore.py").read_text()
    assert not right or source.count(right) == 1, right
    return source.replace(right, wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the cases whose description matches it")
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    parser.add_argument("--in-process", action="store_true", help="import the frameworks once, and start no command")
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        runner = import_module("benchmarks.compare.in_process").Comparing() if options.in_process else None
        runner, port = runner or Commands(Path(folder)), Path(folder, "port.py")
        record = cache(runner.record)
        for model, mistakes in MISTAKES.items():
            for right, wrong, *place in [("", ""), *mistakes]:
                title = f"{model}: {f'{wrong!r} for {right!r}' if place else 'correct'}"
                if not re.search(options.word, title):
                    continue
                port.write_text(edited(model, right, wrong))
                try:
                    found = runner.compare(record(SCRIPTS / f"{model}_torch.py"), port)
                except Exception:
                    is_right, said = False, [traceback.format_exc(-4)]
                else:
                    seen, said = [(each.kind, each.module) for each in found.findings], found.lines()
                    is_right = seen[:1] == [tuple(place)] and len(seen) <= 2 if place else seen == []
                results.setdefault("mistakes named first" if place else "correct ports", []).append(is_right)
                if options.verbose or not is_right:
                    print("ok  " if is_right else "MISS", title, *said, sep="\n    ", flush=True)
    for group, outcomes in results.items():
        print(f"{group}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()
