"""Which series is the metric, where a log has more than one that could be."""

import random

import pytest

from autotune.core.curve import CurveRecorder
from autotune.core.events import LogPatterns
from autotune.logs import LogReader, read_result
from autotune.logs.files import read_curve


def log_of(*lines, end=""):
    """Six epochs, in which `{a}` ends at 66, `{b}` at 86 and `{c}` at 96."""
    epochs = ({"e": e, "loss": f"{2 / e:.3f}", "a": 60.0 + e, "b": 80.0 + e, "c": 90.0 + e} for e in range(1, 7))
    return "".join(line.format(**epoch) + "\n" for epoch in epochs for line in lines) + end + "\n"


def curve_of(text, metric, pattern=None):
    reader, recorder = LogReader(LogPatterns(metric=pattern), metric=metric), CurveRecorder(metric)
    for event in reader.feed(text) + reader.close():
        recorder.feed(event)
    return recorder.curve()


def open_questions(curve):
    return [rival.points[-1][1] for rival in curve.rivals[1:] if not rival.is_outranked]


TRAIN = "Epoch {e}/6 train_loss {loss}"
ANY_ACC = r"acc\w*[:= ]+(\S+)"


@pytest.mark.parametrize("pattern", [None, ANY_ACC])
@pytest.mark.parametrize(
    ("metric", "lines"),
    [
        ("acc", ["epoch {e} loss {loss} acc {c}", "holdout acc {a}"]),
        ("acc", ["val acc: {a}", "epoch {e} loss {loss} acc {c}"]),
        ("acc", ["epoch {e} loss {loss} acc {c}", "Test: acc {a}"]),
        ("acc", ["epoch {e} train_loss {loss} train_acc {c} val_acc {a}"]),
        ("eval accuracy", [TRAIN, "eval accuracy {b}", "eval (EMA) accuracy {a}"]),
        ("acc", ["step {e}0 loss {loss} acc {c}", "held-out accuracy {a}"]),
        ("val_acc", [TRAIN, "[EMA] val_acc {a}", "val_acc {b}"]),
        ("val_acc", [TRAIN, "val_acc {a} (averaged weights)", "val_acc {b}"]),
        ("val_acc", [TRAIN + " val_acc {b} ema_acc {a}"]),
        ("val_acc", [TRAIN + " val_acc_ema={a} val_acc={b}"]),
        ("acc", [TRAIN, "swa acc {a}", "acc {b}"]),
        ("acc", [TRAIN, "val acc {a}", "val class 0 acc {b}", "val class 1 acc {c}"]),
    ],
)
def test_the_logs_own_words_settle_which_model_ships(metric, lines, pattern):
    curve = curve_of(log_of(*lines), metric, pattern)
    assert [value for _, value in curve.metric] == [61, 62, 63, 64, 65, 66]
    assert not open_questions(curve)


@pytest.mark.parametrize("pattern", [None, ANY_ACC])
@pytest.mark.parametrize(
    ("metric", "lines"),
    [
        ("val_acc", [TRAIN, "[hard] val_acc {a}", "[easy] val_acc {b}"]),
        ("val_acc", ["[hard] val_acc {a}", "[easy] val_acc {b}"]),
        ("val_acc", [TRAIN, "val_acc {a} on night", "val_acc {b} on day"]),
        (
            "val_acc",
            [TRAIN, "12:00:0{e} epoch {e} loader 10 val_acc {a}", "12:00:1{e} epoch {e} loader 11 val_acc {b}"],
        ),
        ("val_acc", [TRAIN + " hard val_acc {a} easy val_acc {b}"]),
        ("acc", ["epoch {e} loss {loss} acc {b}", "unseen acc {a}"]),
        ("acc", [TRAIN, "val acc {a}", "test acc {b}"]),
    ],
)
def test_series_that_nothing_ranks_are_rivals_and_each_pattern_selects_its_own(metric, lines, pattern):
    text = log_of(*lines)
    curve = curve_of(text, metric, pattern)
    assert sorted([curve.metric[-1][1], *open_questions(curve)]) == [66, 86]
    assert curve.rivals[0].points == curve.metric
    for rival in curve.rivals:
        chosen = curve_of(text, metric, rival.pattern)
        assert ([value for _, value in chosen.metric], chosen.rivals) == ([value for _, value in rival.points], ())


def test_an_evaluation_under_another_spelling_is_the_rival_of_an_unmarked_score():
    curve = curve_of(log_of("epoch {e} loss {loss} acc {c}", "eval top1 {a}"), "acc")
    assert (curve.metric[-1][1], open_questions(curve)) == (66, [96])


def test_two_lines_that_print_alike_are_rivals_that_no_pattern_selects():
    rivals = curve_of(log_of(TRAIN, "val_acc {a}", "val_acc {b}"), "val_acc").rivals
    assert [(rival.label, rival.pattern) for rival in rivals] == [("val_acc (print 2)", None), ("val_acc", None)]


@pytest.mark.parametrize(
    ("metric", "lines", "end", "last"),
    [
        ("val_acc", [TRAIN, "val_acc {a}", "val_acc {a}", "saved with val_acc {a}"], "", 66),
        ("val_acc", ["step {e}0 loss {loss}", "step {e}0 loss {loss}1", "val_acc {b}", "val_acc {a}"], "", 66),
        ("val_acc", [TRAIN, TRAIN + "1", "val_acc {b}", "val_acc {a}"], "", 66),
        ("val_acc", [TRAIN + " val_acc {b}", TRAIN + "1 val_acc {a}"], "", 66),
        ("val_acc", [TRAIN, "GPU 0 val_acc {b}", "GPU 1 val_acc {a}"], "", 66),
        ("val_acc", [TRAIN, "[rank0]: val_acc {b}", "[rank1]: val_acc {a}"], "", 66),
        ("val_acc", [TRAIN + " train_acc {c} val_acc {a} test_acc {b} val_acc_top5 {c}"], "", 66),
        ("val_acc", [TRAIN, "val_acc {a}"], "val_acc 70.5", 70.5),
        ("val_acc", [TRAIN, "val_acc {a}"], "Final result: val_acc 70.5", 70.5),
        ("accuracy", [TRAIN, "accuracy {a}", "balanced accuracy {b}"], "", 66),
        ("val_acc", [TRAIN, "step {e}0 val_acc {b}", "step {e}5 val_acc {a}"], "", 66),
        ("val_acc", [TRAIN + " ema_decay 0.99", "val_acc {a}"], "", 66),
    ],
)
def test_an_ordinary_job_leaves_nothing_to_ask(metric, lines, end, last):
    curve = curve_of(log_of(*lines, end=end), metric)
    assert (curve.metric[-1][1], open_questions(curve)) == (last, [])


@pytest.mark.parametrize(
    "saving", ["\nsaved with val acc {acc:.2f}", "\nsaved with val acc {acc:.1%}", " saved to runs/ema/model"]
)
def test_a_line_that_comes_only_with_a_checkpoint_does_not_take_over(saving):
    scores = [0.5121, 0.7132, 0.9143, 0.6154]
    line = "epoch {e} loss 0.{e}1 acc {acc}"
    text = "".join((line + saving * (e in (2, 3)) + "\n").format(e=e, acc=acc) for e, acc in enumerate(scores, 1))
    curve = curve_of(text, "acc")
    assert (curve.metric[-1], curve.rivals) == ((4, 0.6154), ())


def test_a_line_whose_words_vary_is_one_series():
    pick = random.Random(0).choice
    lines = [
        f"epoch {e} loss {1 / e:.3f}\n{pick(['', 'ok: '])}val_acc {e}.5{pick(['', ' saved'])}\n" for e in range(1, 40)
    ]
    curve = curve_of("".join(lines), "val_acc")
    assert (curve.metric, curve.rivals) == (tuple((e, e + 0.5) for e in range(1, 40)), ())


@pytest.mark.parametrize("pattern", [None, r"Acc@1: +\S+ \( *([\d.]+)\)"])
def test_timm_is_scored_on_its_average(pattern):
    train = "Train: {e} [  9/10 (100%)]  Loss: {loss} ({loss})  Time: 0.1s,  900.00/s  LR: 1.000e-01"
    test = "Test%s: [ %d/4]  Time: 0.1 (0.1)  Loss: 0.9 ( 0.9)  Acc@1:  50.0 ( %s)  Acc@5:  99.0 ( 99.0)"
    lines = [test % row for row in [("", 0, 1.5), ("", 4, "{b}"), (" (EMA)", 0, 2.5), (" (EMA)", 4, "{a}")]]
    curve = curve_of(log_of(train, *lines), "Acc@1", pattern)
    assert curve.metric[-1][1] == 66
    assert [(rival.is_average, rival.is_outranked) for rival in curve.rivals] == [(True, False), (False, True)]


def test_a_table_is_scored_on_its_average(tmp_path):
    (path := tmp_path / "run.csv").write_text("epoch,loss,val_acc,val_acc_ema\n1,2.0,50,10\n2,1.0,70,72\n")
    assert read_curve(path, metric="val_acc").metric == ((1, 10), (2, 72))


@pytest.mark.parametrize(
    ("output", "score", "rivals"),
    [
        ("batch 1 acc 50\nbatch 2 acc 60\nacc 61.5", 61.5, []),
        ("EMA acc 12.5\nacc 80.5", 12.5, []),
        ("[hard] acc 70.5\n[easy] acc 90.5", 90.5, [70.5]),
        ("nothing", None, []),
    ],
)
def test_an_evaluations_output_is_read_as_a_log_is(output, score, rivals):
    found, series = read_result(output, ANY_ACC)
    assert (found, [rival.points[-1][1] for rival in series[1:] if not rival.is_outranked]) == (score, rivals)


def test_an_average_that_is_scored_once_under_another_spelling_is_a_rival():
    curve = curve_of(log_of(TRAIN, "val_acc {b}", end="Averaged weights (saved as model.pt): accuracy 70.5"), "val_acc")
    assert {rival.points[-1][1] for rival in curve.rivals} == {70.5, 86}
    assert curve.metric[-1][1] == 70.5 or open_questions(curve)
