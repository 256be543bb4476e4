import math
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.errors import BadInputError
from autotune.core.events import Length, LogPatterns, Loss, LossScale, Metric, Overflows, Restart
from autotune.core.probe import Probe, Suspect
from autotune.logs import LogReader, read_kit_line
from autotune.logs.patterns import suggest_pattern
from tests.logs.corpus import losses, metrics, only, read, score_in, text_of

OWN = {"step": r"step (\d+)", "loss": r"loss (\S+)"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.5,", 0.5),
        ("-nan", "nan"),
        ("NaN;", "nan"),
        ("-inf", "-inf"),
        ("1.5E-03)", 0.0015),
        ("72.5%", 72.5),
        ("tensor(0.25,", 0.25),
        ("[0.25]", 0.25),
        ("'3.0'}", 3),
        ("1,024.5", 1024.5),
        ("0.125,300", 0.125),
        ("2.5。", 2.5),
    ],
)
def test_the_number_in_a_loose_capture(text, value):
    assert losses(read(f"step 3 loss {text}\n", **OWN)) == [(3, value)]


@given(st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:.6g}", "{:.3e}", "{:f}"]))
def test_any_printed_float_is_read_back(value, layout):
    text = layout.format(value)
    assert score_in(r"loss (\S+)", f"loss {text}, lr 1") == float(text)


def test_a_capture_that_is_no_number_does_not_count():
    reader = LogReader(LogPatterns(**OWN))
    assert reader.feed("step 1 loss information\n") == []
    assert reader.unmatched == ("loss",)


def test_every_field_and_a_metric_at_the_latest_loss():
    patterns = {"metric": r"^eval .* acc (\S+)", "overflows": r"overflow (\S+)", "loss_scale": r"scale (\S+)"}
    text = "step 10 loss 2.0 overflow True, scale 128\n[default0]:eval step 3 acc 0.5\n"
    expected = [Loss(10, 2), Overflows(10, 1), LossScale(10, 128), Metric(10, "score", 0.5)]
    assert read(text, **OWN, **patterns) == expected


def test_a_step_on_its_own_line_and_no_step_at_all():
    assert losses(read("step 7\nloss 1\nstep 9\nloss 2\n", **OWN)) == [(7, 1), (9, 2)]
    assert losses(read("loss 1, aux loss 5\nloss 2\n", loss=OWN["loss"])) == [(1, 1), (2, 2)]


def test_a_pattern_wins_for_its_own_field_only():
    text = text_of("mindyolo_eval_then_nan")
    events = read(text, loss=r"lbox: (\S+)")
    assert losses(events)[:2] == [(64, 0.1), (128, 0.0812)]
    assert metrics(events) == metrics(read(text))
    events = read(text, metric=r"best accuracy: (\S+)")
    assert losses(events) == losses(read(text))
    assert metrics(events)[-1] == (320, "score", 0.163)


@pytest.mark.parametrize("epoch", ["epoch {} ", "== Epoch {} ==\n", ""])
def test_steps_that_start_again_with_each_epoch_run_on(epoch):
    lines = [f"{epoch.format(i // 4 + 1)}step {i % 4 * 10 + 10} loss {1 / (i + 1)}\n" for i in range(12)]
    assert [step for step, _ in losses(read("".join(lines), **OWN))] == list(range(10, 130, 10))


@pytest.mark.parametrize("epoch", ["epoch {} ", ""])
def test_a_second_attempt_is_a_restart(epoch):
    lines = [f"{epoch.format(i // 4 + 1)}step {i + 1} loss {1 / (i + 1)}\n" for i in range(12)]
    events = read("".join(lines * 2), **OWN)
    assert only(Restart, events) == [Restart(1)]
    assert losses(events)[-1][0] == 12


@pytest.mark.parametrize(
    ("pattern", "line"), [(r"^((?:\d|\d\d)+)$", "1" * 80 + "!"), (r".*.*.*(\d)\s\d$", "1 a" * 9000)]
)
def test_a_pattern_that_backtracks_passes_over_the_line(pattern, line):
    reader = LogReader(LogPatterns(loss=pattern))
    assert reader.feed(f"{line}\n" * 1000 if len(line) < 100 else f"{line}\n") == []
    assert "trial.log.loss took too long" in reader.patterns.notes[-1]
    assert len(losses(reader.feed("7\n7 7\n"))) == 1


def test_look_behind_works():
    assert losses(read("val_loss=9 loss=1\n", loss=r"(?<!val_)loss=(\S+)")) == [(1, 1)]


@pytest.mark.parametrize(("pattern", "complaint"), [("loss (", "not a regular expression"), (r"loss \S+", "no group")])
def test_a_mistaken_pattern_is_named(pattern, complaint):
    with pytest.raises(BadInputError, match=rf"trial\.log\.loss: .*{complaint}"):
        LogReader(LogPatterns(loss=pattern))


@pytest.mark.parametrize(
    "line", ["it={} lr=0.1 L=0.75", "迭代 {}，目标：0.75", "loss_scale 128 | step   {} | acc 0.5 | 'J': 0.75,"]
)
def test_the_suggested_patterns_read_the_log(line):
    text = "version 1.2\n" + "".join(line.format(step) + "\n" for step in (5, 10))
    advice = suggest_pattern(text)
    assert line.format(5) in advice
    patterns = yaml.safe_load(re.search(r" +trial:.*", advice, re.DOTALL)[0])["trial"]["log"]
    assert losses(read(text, **patterns)) == [(5, 0.75), (10, 0.75)]


def test_kit_lines():
    line = '{"step": 4, "loss": Infinity, "metric": 0.5, "overflows": 1, "loss_scale": 8, "steps": 9, "time": 2}'
    expected = [Length(9), Loss(4, math.inf, 2), Overflows(4, 1), LossScale(4, 8), Metric(4, "acc", 0.5, 2)]
    assert read_kit_line(line, "acc") == expected
    assert read_kit_line('{"metric": 1}', "acc", step=4) == [Metric(4, "acc", 1)]
    probe = '{"probe": {"ranking": [{"name": "loss", "score": 3, "evidence": "inf"}], "faulty": [], "loss_scale": 8}}'
    assert read_kit_line(probe, "acc") == Probe((Suspect("loss", 3, "inf"),), 8)


@pytest.mark.parametrize("line", ['{"step": 4, "lo', "", "[1]", "7", '{"loss": [1]}', '{"step": NaN}', '{"probe": 1}'])
def test_a_torn_kit_line_gives_nothing(line):
    assert read_kit_line(line, "acc") == []
