import json
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.logs import LogReader
from autotune.scoring import reference_of
from tests.divergence.runs import curve_of, stop

LOGS = Path(__file__).parents[1] / "logs"
LABELS = {
    path.name.removesuffix(".expected.json"): json.loads(path.read_text())["should_stop"]
    for path in sorted(LOGS.glob("samples/*.expected.json"))
}


def events_of(name):
    reader = LogReader()
    return reader.feed((LOGS / f"{name}.log").read_bytes().decode(errors="replace")) + reader.close()


@pytest.mark.parametrize("name", [name for name, label in LABELS.items() if label is not None])
def test_a_sample_is_stopped_or_kept_as_labelled(name):
    assert (stop(events_of(f"samples/{name}")) is not None) == LABELS[name]


@pytest.mark.parametrize("given", ["nothing", "the log", "the log and a tolerance", "a value and a tolerance"])
def test_of_two_runs_that_start_at_chance_only_the_dead_one_is_stopped(given):
    healthy, dead = events_of("captured/reference"), events_of("captured/overflow")
    logged = reference_of([curve_of(healthy)], "Top_1_Accuracy")
    reference = {
        "nothing": None,
        "the log": logged,
        "the log and a tolerance": replace(logged, tolerance=15),
        "a value and a tolerance": replace(logged, tolerance=15, curves=()),
    }[given]
    assert stop(healthy, reference) is None
    found = stop(dead, reference)
    assert found.kind == "chance-loss"
    assert found.step <= 30


def test_nvcaffe_is_far_behind_caffe_and_not_the_reverse():
    caffe, nvcaffe = events_of("samples/caffe_pasted"), events_of("samples/nvcaffe_same_job")
    assert stop(nvcaffe, reference_of([curve_of(caffe)], None)).kind == "behind-reference"
    assert stop(caffe, reference_of([curve_of(nvcaffe)], None)) is None


def test_the_same_seed_twice_is_no_divergence():
    assert stop(events_of("samples/mxnet_gluon_same_seed_twice")) is None
