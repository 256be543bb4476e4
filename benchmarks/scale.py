"""How the driver and the report grow with the number of trials.

    python -m benchmarks.scale

Fills a study with made-up trials of 2,000 points that all miss, through the real store. Then, in a fresh process, it
resumes the study and chooses further trials.
"""

import json
import math
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tests.support.project import AUTOTUNE, Project

SIZES = (50, 500)
STEPS = 200_000
OPS = [f"Op{n}" for n in range(16)]
UNTIL_EXIT = ExitStack()


def open_session(folder):
    from autotune.driver.options import Options
    from autotune.driver.session import open_session as opened
    from autotune.report.live import Silent
    from autotune.target import load_target

    target, options = load_target(folder / "target.yaml"), Options(out=folder / "run")
    return UNTIL_EXIT.enter_context(opened(target, options, Silent(), comparable=True))


def missed(rng):
    from autotune.core.curve import Curve
    from autotune.core.trial import Cost, Ending, Outcome

    steps, metric = range(100, STEPS + 1, 100), rng.uniform(0.5, 0.8)
    loss = tuple((step, (0.3 + 2 * math.exp(-6 * step / STEPS)) * rng.gauss(1, 0.02)) for step in steps)
    curve = Curve(loss, tuple((step, metric * step / STEPS) for step in steps[19::20]))
    return Outcome(Ending.FINISHED, metric, cost=Cost(STEPS, 3600, 8, 0.018), curve=curve)


def fill(folder, trials):
    from autotune.core.trial import Plan, Purpose

    session, rng = open_session(folder), random.Random(trials)
    while (number := len(session.store.trials)) < trials:
        changes = {"lr": 10 ** rng.uniform(-4, 0), "fp32_ops": [op for op in OPS if rng.random() < 0.3]}
        plan = Plan(session.problem.start | changes, 0, Purpose.EXPLORE, "A sampler's choice.")
        session.store.begin(plan if number else Plan(session.problem.start, 0, Purpose.BASELINE, "Your config."))
        session.store.end(number, missed(rng))
        session.store.annotate_trial(number, session.target.config.text)


def measure(folder):
    began = time.perf_counter()
    session = open_session(folder)
    session.publish()
    resumed = time.perf_counter() - began

    from autotune import search
    from autotune.core.decisions import Explore
    from autotune.study.sampling import sample

    choosing, rng = [], random.Random(0)
    for _ in range(5):
        began = time.perf_counter()
        move = search.next_move(session.problem, session.history)
        plan = move.plan
        if isinstance(move, Explore):
            plan = replace(plan, recipe=sample(move, session.problem, session.history))
        number = session.store.begin(plan).number
        choosing.append(time.perf_counter() - began)
        session.store.end(number, missed(rng))
    session.write_report()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([resumed, statistics.median(choosing), max(choosing), megabytes]))


def seconds_to_open(report):
    from tests.support.browser import chromium, open_report

    with chromium() as browser:
        browser.new_page().wait_for_timeout(5000)  # the browser's own start is not ours
        page, _, _ = open_report(browser, report)
        return page.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd") / 1000  # plots included


def seconds_for_help():
    began = time.perf_counter()
    subprocess.run([*AUTOTUNE, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    print(f"--help: {statistics.median(seconds_for_help() for _ in range(9)):.2f} s")
    print("trials  resume s  next trial s (median, worst)  driver MB  report MB  opens in s")
    with tempfile.TemporaryDirectory() as tmp:
        space = {"fp32_ops": {"subset_of": OPS}, "lr": {"low": 1e-4, "high": 1.0, "log": True}}
        project = Project(Path(tmp), steps=STEPS).edit({"search": space, "sampler": "tpe", "budget.trials": 1000})
        for trials in SIZES:
            worker = [sys.executable, "-m", "benchmarks.scale", tmp]
            subprocess.run([*worker, str(trials)], check=True)
            resumed, median, worst, memory = json.loads(subprocess.check_output(worker))
            report = project.out / "report.html"
            size, opens = report.stat().st_size / 1e6, seconds_to_open(report)
            print(
                f"{trials:6}  {resumed:8.1f}  {median:20.2f}, {worst:6.2f}  {memory:9.0f}  {size:9.1f}  {opens:10.1f}"
            )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        fill(Path(sys.argv[1]), int(sys.argv[2]))
    elif len(sys.argv) == 2:
        measure(Path(sys.argv[1]))
    else:
        main()
