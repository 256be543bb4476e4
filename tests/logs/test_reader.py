"""Logs as people really have them."""

import gc
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.events import LogPatterns, Loss, Restart
from autotune.logs import LogReader
from autotune.logs.lines import LONGEST_LINE
from tests.logs.corpus import NAMES, expected_of, losses, metrics, only, read, text_of

OWN = {"step": r"step (\d+)", "loss": r"step \d+ loss (\S+)"}
MISHAPS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "launcher": lambda text: "".join(f"[1,0]<stdout>:{line}\n" for line in text.split("\n")),
    "colour": lambda text: text.replace("\n", "\x1b[0m\n\x1b[32m").replace(":", ":\x1b[1m"),
    "stray bytes": lambda text: text.replace("\n", "\ufffd\0\n训练中\ufffd\n"),
    "pasted": lambda text: " ".join(text.split()) + " ",
    "pasted from a page": lambda text: " ".join(text.replace("  ", "\xa0 ").split("\n")) + " ",
}


def values(events):
    return [loss for _, loss in losses(events)], [metric[1:] for metric in metrics(events)]


@pytest.mark.parametrize("mishap", MISHAPS)
def test_every_sample_survives(mishap):
    for name in NAMES:
        assert values(read(MISHAPS[mishap](text_of(name)))) == values(read(text_of(name))), name


@given(st.lists(st.sampled_from(NAMES), min_size=1, max_size=2), st.integers(1, 700), st.sampled_from([{}, OWN]))
def test_chunking_changes_nothing(names, size, patterns):
    text = "".join(map(text_of, names))
    reader = LogReader(LogPatterns(**patterns), metric="score")
    events = [event for start in range(0, len(text), size) for event in reader.feed(text[start : start + size])]
    assert repr(events + reader.close()) == repr(read(text, **patterns))


@given(st.sampled_from(NAMES), st.floats(0, 1))
def test_events_come_as_lines_end_and_later_lines_change_nothing(name, share):
    text = text_of(name)
    head = text[: text.rfind("\n", 0, int(share * len(text))) + 1]
    early = LogReader().feed(head)
    assert repr(early) == repr(read(head)) == repr(read(text)[: len(early)])


@given(st.sampled_from(NAMES), st.lists(st.tuples(st.floats(0, 1), st.sampled_from(["", "0", "-", "nan", "9e999"]))))
def test_damage_raises_nothing_and_steps_stay_whole_numbers(name, edits):
    text = text_of(name)
    for share, insert in edits:
        at = int(share * len(text))
        text = text[:at] + insert + text[at + 1 :]
    assert all(isinstance(step, int) and step >= 0 for step, _ in losses(read(text)))


@pytest.mark.parametrize("name", ["mindcv_healthy_sink", "lossmonitor_late_rise", "mindformers_dynamic_settles"])
def test_a_log_cut_anywhere_gives_no_wrong_number(name):
    text, expected = text_of(name), expected_of(name)["loss"]
    last = text.rindex("loss is" if "lossmonitor" in name else "loss: ")
    for end in range(last, last + 30):
        found = [loss for _, loss in losses(read(text[:end]))]
        assert found in (expected, expected[:-1])


def test_a_line_that_has_come_often_is_read_as_it_was_at_first(monkeypatch):
    texts = [text_of(name) for name in NAMES] + ["top1 0.5\ntop5 0.75\n" * 3]
    at_first = [repr(read(text)) for text in texts]
    monkeypatch.setattr("autotune.logs.records._WORTH_COMPILING", 1)
    assert [repr(read(text)) for text in texts] == at_first


def test_a_whole_last_line_needs_no_line_break():
    assert losses(read("step 1 loss 0.50\nstep 2 loss 0.25", **OWN)) == [(1, 0.5), (2, 0.25)]
    assert losses(read("step 1 loss 1.25e-05\nstep 2 loss 1.25", **OWN)) == [(1, 1.25e-5)]


@pytest.mark.parametrize(
    ("record", "patterns"), [("epoch: 1 step: {}, loss is 0.25 ", {}), ("step {} loss 0.25 ", OWN)]
)
def test_no_record_is_lost_where_a_long_line_is_divided(record, patterns):
    text = "".join(record.format(step) for step in range(1, 8001))
    assert len(text) > 2 * LONGEST_LINE
    assert losses(read(text, **patterns)) == [(step, 0.25) for step in range(1, 8001)]


@pytest.mark.parametrize(
    "filler", ["9", " ", "Epoch: [1/", "Error: nan ", "iteration 1/2 | a: b |", "{'eval_", "\x1b["]
)
def test_a_long_line_is_passed_in_bounded_memory(filler):
    reader = LogReader()
    reader.feed(filler * (LONGEST_LINE // len(filler)))
    tracemalloc.start()
    for _ in range(32):
        reader.feed(filler * (8000 // len(filler)))
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 200_000
    reader.feed("\n")
    assert losses(reader.feed(" iteration 3/ 9 | lm loss: 2.0 |\n")) == [(3, 2.0)]


def monitor(*positions, rank=""):
    return "".join(f"{rank}epoch: {epoch} step: {step}, loss is 1.0\n" for epoch, step in positions)


def test_steps_run_on_across_epochs_whose_last_steps_are_not_printed():
    assert [step for step, _ in losses(read(monitor((1, 600), (1, 1200), (1, 1800), (2, 525))))][-1] == 2400


def test_ranks_that_trail_are_no_restart():
    events = read(monitor((1, 1), (1, 2), (1, 1), (2, 1), (1, 2), (2, 1)))
    assert [step for step, _ in losses(events)] == [1, 2, 1, 3, 2, 3]
    run = [(1, step) for step in range(1, 9)]
    assert not only(Restart, events + read(monitor(*run, rank="[rank0]:") + monitor(*run, rank="[rank1]:")))


def test_a_resumed_job_is_a_restart_at_its_checkpoint():
    events = read(monitor(*((epoch, 100) for epoch in (1, 2, 3, 4, 5, 6, 3, 4))))
    assert only(Restart, events) == [Restart(300)]
    assert losses(events)[-1][0] == 400


def test_a_restart_is_seen_before_caffes_first_test():
    events = read(text_of("caffe_with_tests") * 2)
    assert only(Restart, events) == [Restart(0)]
    assert [step for step, _, _ in metrics(events)] == [0, 150, 300] * 2


def test_a_hugging_face_restart_is_seen_from_its_epoch():
    assert only(Restart, read(text_of("hf_quoted_numbers") * 2)) == [Restart(10)]


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("mindcv_healthy_sink", 444), ("caffe_pasted", 30.23), ("mmengine_det_colour", 13), ("hf_quoted_numbers", 20)],
)
def test_times(name, seconds):
    first, second = only(Loss, read(text_of(name)))[:2]
    assert second.time - first.time == pytest.approx(seconds, abs=0.01)
