"""The sample logs, and short ways to read a text."""

import json
import math
from pathlib import Path

from autotune.core.events import LogPatterns, Loss, Metric
from autotune.logs import LogReader, read_result

SAMPLES = Path(__file__).with_name("samples")
CAPTURED = Path(__file__).with_name("captured")
NAMES = sorted(path.stem for path in SAMPLES.glob("*.log"))


def text_of(name):
    return (SAMPLES / f"{name}.log").read_bytes().decode()


def expected_of(name):
    return json.loads((SAMPLES / f"{name}.expected.json").read_text())


def read(text, format=None, **patterns):
    reader = LogReader(LogPatterns(**patterns), format=format, metric="score")
    return reader.feed(text) + reader.close()


def printed(value):
    return value if math.isfinite(value) else str(value)


def losses(events):
    return [(event.step, printed(event.value)) for event in events if isinstance(event, Loss)]


def metrics(events):
    return [(event.step, event.name, printed(event.value)) for event in events if isinstance(event, Metric)]


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def score_in(pattern, line):
    return read_result(line, pattern)[0]
