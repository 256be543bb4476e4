"""Starts scripted trials on an engine and keeps what it hears."""

import itertools
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import psutil

from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.spec import Ended, LaunchSpec, ReadSpec, Request, TrialSpec
from autotune.core.trial import Plan, Purpose
from tests.support.project import wait_until
from tests.worker.support import PATTERNS

_numbers = itertools.count()


def processes_with(variable, value):
    """Live processes that inherited this variable, wherever they are in the process tree."""
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(variable) == value]


class Bench:
    def __init__(self, engine, folder, run_folder=None):
        self.engine = engine
        self.notes = folder / "notes"
        self.notes.mkdir(parents=True, exist_ok=True)
        self.run_folder = run_folder or folder / "my run"
        self.progress = defaultdict(list)
        self.outcomes = {}
        self.specs = {}

    def spec(self, *habits, nodes=1, lr=None, **resources):
        number = next(_numbers)
        trainer = (sys.executable, "-S", str(Path(__file__).with_name("trainer.py")), str(self.notes), str(number))
        launch = LaunchSpec(
            self.run_folder / "trials" / str(number),
            (*trainer, "{node_rank}", "{master_addr}", "{port}", "{config}", "{out}", *habits),
            self.notes,
            Request(resources or {"CPU": 1}, nodes),
            files={"config.yaml": f"trial: {number}  # 学习率\n"},
            config_name="config.yaml",
        )
        plan = Plan(Recipe({"lr": lr or number}), None, Purpose.BASELINE, "a test")
        return TrialSpec(number, plan, Reference("accuracy", "max", (0.9,), 0.01), launch, ReadSpec(PATTERNS))

    def start(self, *habits, **options):
        return self.submit(self.spec(*habits, **options))

    def submit(self, spec):
        self.specs[spec.number] = spec
        self.engine.start(spec)
        return spec.number

    def listen(self, timeout=0):
        for news in self.engine.poll(timeout):
            assert news.number not in self.outcomes, "news after a trial's ending"
            if isinstance(news, Ended):
                self.outcomes[news.number] = news.outcome
            else:
                self.progress[news.number].append(news)

    def outcome(self, number):
        return wait_until(lambda: self.listen() or self.outcomes.get(number))

    def has_begun(self, number, rank=0):
        return (self.notes / f"{number}.{rank}.json").exists()

    def seen(self, number, rank=0):
        """What the trainer was given, once it has started."""
        wait_until(lambda: self.listen() or self.has_begun(number, rank) or number in self.outcomes)
        assert self.has_begun(number, rank), self.outcomes[number]
        return json.loads((self.notes / f"{number}.{rank}.json").read_text())

    def npus(self, number, rank=0):
        return [int(card) for card in self.seen(number, rank)["env"]["ASCEND_RT_VISIBLE_DEVICES"].split(",")]

    def await_note(self, number):
        return wait_until(lambda: self.listen() or [p.note for p in self.progress[number] if p.note])[0]

    def release(self, *numbers):
        for number in numbers:
            (self.notes / f"{number}.go").touch()
        return [self.outcome(number) for number in numbers]

    def crash(self, number, rank=0):
        (self.notes / f"{number}.{rank}.crash").touch()
        return self.outcome(number)

    def end_all(self):
        for number in self.specs:
            self.engine.cancel(number)
        for number in self.specs:
            self.outcome(number)


def runners_below(pid=None):
    """The Ray workers that run trials."""
    children = psutil.Process(pid or os.getpid()).children(recursive=True)
    return [
        process for process in children if "ray::TrialActor" in " ".join(process.as_dict(["cmdline"])["cmdline"] or ())
    ]
