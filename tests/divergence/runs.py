"""Made-up runs, and the ways to put them before a Detector."""

import math
import random

from autotune.core.curve import CurveRecorder
from autotune.core.events import Loss, Metric
from autotune.core.reference import Reference
from autotune.divergence import Detector


def falling(at):
    return 0.3 + 2.0 * math.exp(-8 * at)


def losses(shape, count=200, *, every=1, noise=0.03, seed=0):
    """`shape` maps the fraction of training to the loss."""
    draw = random.Random(seed)
    return [Loss(i * every, shape(i / count) * draw.lognormvariate(0, noise)) for i in range(1, count + 1)]


def listed(values, every=1):
    return [Loss(i * every, value) for i, value in enumerate(values, 1)]


def evaluations(values, every=100, name="top1"):
    return [Metric(i * every, name, value) for i, value in enumerate(values, 1)]


def merged(*series):
    return sorted((event for events in series for event in events), key=lambda event: event.step)


def curve_of(events):
    recorder = CurveRecorder()
    for event in events:
        recorder.feed(event)
    return recorder.curve()


def goal(value, tolerance, *runs, mode="max", take="last"):
    return Reference("top1", mode, (value,), tolerance, take, tuple(map(curve_of, runs)))


def judged(events, reference=None, **options):
    detector = Detector(reference, **options)
    for event in events:
        detector.feed(event)
    return detector


def stop(events, reference=None, **options):
    return judged(events, reference, **options).stop
