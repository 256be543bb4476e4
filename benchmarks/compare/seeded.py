"""Ports with mistakes made on purpose: is each named first, at its layer?

python -m benchmarks.compare.seeded [--verbose] [WORD]
"""

import argparse
import random
from contextlib import closing
from functools import cache, partial
from itertools import combinations

from benchmarks.compare import mindspore_scripts, torch_scripts
from benchmarks.compare.data import Mistakes
from benchmarks.compare.in_process import Comparing

# By model and mistake, the kind of the finding and its module.
IN_MINDSPORE = {
    "convnet": {
        "pixels": ("data", None),
        "conv init": ("init", "stem.conv"),
        "dense init": ("init", "head"),
        "conv bias": ("structure", "stem.conv"),
        "no bn": ("structure", "units.0.b"),
        "softmax": ("structure", "last"),
        "conv same": ("layer", "stem.conv"),
        "bn eps": ("layer", "stem.bn"),
        "slope": ("layer", "stem.act"),
        "relu": ("layer", "stem.act"),
        "pool same": ("layer", "stem.pool"),
        "pool stride": ("layer", "pool"),
        "residual": ("wiring", "units.0.act"),
        "keep_prob": ("dropout", "drop"),
        "sum": ("loss", None),
        "smoothing": ("loss", None),
        "no decay": ("update", None),
        "plain list": ("update", "stem.bn"),
        "nesterov": ("update", None),
        "scale kept": ("update", None),
        "scale twice": ("update", None),
        "bn momentum": ("statistics", "stem.bn"),
        "epochs for steps": ("schedule", None),
        "no schedule": ("schedule", None),
    },
    "transformer": {
        "embedding init": ("init", "embed"),
        "dense bias": ("structure", "layers.0.fc2"),
        "untied": ("structure", "head"),
        "ln eps": ("layer", "layers.0.norm1"),
        "gelu": ("layer", "layers.0.act"),
        "attention scale": ("wiring", "layers.0.out"),
        "no dropout": ("dropout", "layers.0.attention_drop"),
        "eval mode": ("dropout", "layers.0.attention_drop"),
        "AdamWeightDecay": ("update", None),
        "Adam": ("update", None),
        "no clipping": ("update", None),
        "short cosine": ("schedule", None),
    },
    "fusion": {
        "groups": ("layer", "norm"),
        "average": ("layer", "pool"),
        "corners": ("layer", "grow"),
        "no tanh": ("wiring", "classify"),
        "no reduction": ("loss", None),
        "stop gradient": ("update", "measure"),
        "adam eps": ("update", None),
        "rate": ("schedule", None),
    },
}
IN_TORCH = {
    "convnet": {
        "reflect": ("layer", "0"),
        "residual": ("wiring", "4.relu"),
        "dropout": ("dropout", "8"),
        "smoothing": ("loss", None),
        "bn momentum": ("statistics", "1"),
        "step size": ("schedule", None),
    },
    "transformer": {"decay": ("update", None)},
    "fusion": {"weight": ("loss", None)},
}
FRAMEWORKS = {"torch": (torch_scripts, IN_TORCH), "mindspore": (mindspore_scripts, IN_MINDSPORE)}
PAIRS_OF_MISTAKES = 12  # for each model
SEEDS = range(10, 15)  # of the correct ports


class Ports:
    def __init__(self, comparing):
        self._comparing = comparing
        self._recording = cache(lambda framework, model: comparing.record(script(framework, model, (), seed=0)))

    def compare(self, reference, port, model, mistakes=(), seed=1):
        return self._comparing.compare(self._recording(reference, model), script(port, model, mistakes, seed))


def script(framework, model, mistakes, seed):
    return partial(getattr(FRAMEWORKS[framework][0], model), Mistakes(mistakes), seed)


def places(found):
    return [(finding.kind, finding.module) for finding in found.findings]


def cases(port):
    """Group, model, mistakes and seed. Two mistakes of one kind and place would be one finding, and are left out."""
    for model, mistakes in FRAMEWORKS[port][1].items():
        yield from (("correct ports with no finding", model, (), seed) for seed in SEEDS)
        yield from (("mistakes named first, at most one other finding", model, (name,), 1) for name in mistakes)
        pairs = [pair for pair in combinations(mistakes, 2) if mistakes[pair[0]] != mistakes[pair[1]]]
        for pair in random.Random(0).sample(pairs, min(len(pairs), PAIRS_OF_MISTAKES)):
            yield "two mistakes both named", model, pair, 1


def is_right(seen, expected):
    if len(expected) == 1:
        return seen[:1] == expected and len(seen) <= 2
    return set(expected) <= set(seen) and len(seen) <= len(expected) * 3 // 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the cases whose description holds it")
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    options = parser.parse_args()
    results = {}
    with closing(Comparing()) as comparing:
        ports = Ports(comparing)
        for reference, port in (("torch", "mindspore"), ("torch", "torch"), ("mindspore", "mindspore")):
            for group, model, mistakes, seed in cases(port):
                title = f"{reference} to {port}, {group}: {model} {' + '.join(mistakes) or f'seed {seed}'}"
                if options.word in title:
                    found = ports.compare(reference, port, model, mistakes, seed)
                    right = is_right(places(found), [FRAMEWORKS[port][1][model][name] for name in mistakes])
                    results.setdefault(title.partition(":")[0], []).append(right)
                    if options.verbose or not right:
                        print("ok  " if right else "MISS", title, *found.lines(), sep="\n    ", flush=True)
    for group, outcomes in results.items():
        print(f"{group}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()
