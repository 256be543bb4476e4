"""Logs in no known format, read by the names beside their numbers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.events import (
    Epoch,
    GaveUp,
    Length,
    LogPatterns,
    Loss,
    LossScale,
    MissingLoss,
    Overflows,
    Restart,
    Reward,
)
from autotune.logs import LogReader, main_metric
from tests.logs.corpus import losses, metrics, only, read, score_in


def lines(*texts):
    return "".join(f"{text}\n" for text in texts)


def scores(text, metric=None):
    reader = LogReader(metric=metric)
    return metrics(reader.feed(text) + reader.close())


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("step 30 loss 0.5 lr 1e-3", 30),
        ("iter=30, train/loss=0.5, loss_scale=128", 30),
        ('{"loss_cls": 0.1, "total_loss": 0.5, "iteration": 30, "val_loss": null}', 30),
        ("{'train_loss': tensor(0.5, device='cuda:0'), 'global_step': 30}", 30),
        ("2024-01-05T09:00:00 [test_a.py:12] Step: 1,030 | Time: 3.5s | Loss: 0.5 (0.7) | 12 ms/step", 1030),
        ("Epoch [2/5], Step [90/100], Loss: 0.5", 190),
        ("Epoch: [0]  [ 30/100]  eta: 0:01:10  lr: 0.1  img/s: 90.0  loss: 0.5 (0.9)  acc1: 9.0 (8.0)", 30),
        ("[2/5][30/100] Loss_D: 0.25 Loss_G: 0.25 D(x): 0.9", 130),
        ("[1,    30] loss: 0.5", 30),
        ("Train Epoch: 1 [30/600 (5%)]\tLoss: 0.5", 30),
        ("Epoch 0:  30%|███       | 30/100 [00:03<00:07, 9.9it/s, v_num=0, train_loss_step=0.5]", 30),
        ("30 | loss 0.5 | lr 0.1 | mfu 30.0%", 30),
        ("Average loss at step 30: 0.5", 30),
        ("迭代：30，损失：0.5，学习率：0.1", 30),
        ("epoch[1/200], iter[30] cost: 812.5, per step time: 1.3, avg loss: 0.5", 30),
        ("Epoch 0, Step 30, total used time 7.5 (s), avg loss so far is 0.5", 30),
        ("1epoch:train:30-39batch: iter_time=0.1, loss_ctc=9.0, acc=0.1, loss=0.5", 30),
        (" 30: 0.5, 0.7 avg loss, 0.001 rate, 5.1 seconds, 64 images", 30),
        ("[epoch:  0, iter: 30, lr:(2.0e-04,)] [time (data): 0.2 (0.1)] l_pix: 5.0e-01", 30),
        ("Epoch: 1 [30/900] Batch (t): 0.25, Step: 50ms, Loss: 0.5", 30),
        ("1|30|Loss: 0.5:   3%|#   | 30/900 [00:10<05:00,  3.0it/s]", 30),
        ("[step=30/900,epoch=0]\n    train/CrossEntropyLoss=0.5", 30),
        ("Epoch gpu_mem box obj cls size\n0/9 3.5G 0.25 0.125 0.125 640: 100%|###| 30/30 [00:05<00:00, 6.0it/s]", 30),
        ("step: 30, loss is 0.5, fps is 80.1", 30),
        ("iter30 loss -> 0.5", 30),
        ("TRAIN Batch 0/30 loss 0.5 loss_att 0.7 loss_ctc 0.1 lr 0.001 rank 0", 30),
        ("训练次数：30，Loss：0.5", 30),
        ("step:30 - actor/kl_loss:0.1 - actor/loss:0.5", 30),
        ("step 30 box_loss 0.1 cls_loss 0.1 total 0.5", 30),
        ("epoch: [1/90] step: [30/5004], loss is 0.5", 30),
    ],
)
def test_a_line_gives_its_step_and_loss_and_no_score(line, step):
    events = read(lines(line))
    assert (losses(events), metrics(events)) == ([(step, 0.5)], [])


@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=5),
    st.sampled_from(["{}: {}", "{}={}", "{} {}", "'{}': {}", "{} = {}"]),
    st.sampled_from([", ", " | ", "\t", " - ", " "]),
    st.permutations(["step", "loss", "lr", "grad_norm", "time"]),
)
def test_any_order_and_punctuation_reads_alike(values, pair, separator, names):
    rows = [
        {"step": step, "loss": loss, "lr": 1e-5, "grad_norm": 2.5, "time": 9} for step, loss in enumerate(values, 1)
    ]
    text = lines(*(separator.join(pair.format(name, row[name]) for name in names) for row in rows))
    assert read(text) == [Loss(row["step"], row["loss"], None, 2.5, 1e-5) for row in rows]


WORDS = ["epoch", "step", "loss", "val", "acc", "best", "overflow", "Test:", "all", "nan", "True", "a.py", "s/it]"]
NUMBERS = ["0", "3", "3/9", "0.5", "-1e999", "1,000", "9" * 20, "2024-01-05 09:00:00", "5%|#| 1/2 [00:01<00:01, 1.5"]
MARKS = [" ", " ", "  ", ": ", "=", ", ", "|", "[", "]", "(", ")", "{'", "\n", "\n", "\t"]


@given(
    st.lists(st.tuples(st.sampled_from(WORDS + NUMBERS), st.sampled_from(MARKS)), min_size=8, max_size=40),
    st.sampled_from([{}, {"loss": r"loss\W+(\S+)"}, {"step": r"step\W+(\S+)", "metric": r"acc\W+(\S+)"}]),
)
def test_no_mix_of_names_and_numbers_raises(words, patterns):
    events = read(lines("".join(word + mark for word, mark in words)) * 32, **patterns)
    assert all(isinstance(step, int) and step >= 0 for step, _ in losses(events))


def test_the_numbers_beside_the_loss():
    line = "epoch: 1, step: 2, loss is 9.5, overflow is True, loss scale is 65536.0"
    assert read(lines(line))[1:] == [Loss(2, 9.5), Overflows(2, 1), LossScale(2, 65536)]
    assert read(lines(json.dumps({"step": 3, "loss": 0.0, "reward": 0.5}))) == [Reward(3, 0.5), Loss(3, 0)]


def test_a_loss_that_vanishes_on_a_step_that_was_not_skipped():
    line = "iteration {}/ 9 | loss scale: 1.0 | number of skipped iterations: {} |"
    assert only(MissingLoss, read(lines(line.format(1, 1), line.format(2, 0)))) == [MissingLoss(2)]


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("Test set: Average loss: 0.25, Accuracy: 9800/10000 (98%)", {"Average loss": 0.25, "Accuracy": 98}),
        ("Accuracy of the network on the 10000 test images: 54 %", {"Accuracy": 54}),
        ("epoch 1 | train acc 0.9 | val loss 0.25 acc 0.75", {"val loss": 0.25, "acc": 0.75}),
        ("Test:  [ 9/50]  eta: 0:00:09  acc1: 9.0 (8.0)\nTest:  Acc@1 70.5 Acc@5 90.5", {"Acc@1": 70.5, "Acc@5": 90.5}),
        ("test accuracy: 20.5%, (205/1000)", {"test accuracy": 20.5}),
        ("Validation: BLEU 30.5\nDev: BLEU 20.5", {"BLEU": 30.5, "dev BLEU": 20.5}),
        ("Epoch 1, validation: loss=0.25", {"val loss": 0.25}),
        ("  NMS_THRESH_TEST: 0.5\n  test_frac: 0.2", {}),
        ("Valid | acc 0.75\nTest | acc 0.5", {"acc": 0.75, "test acc": 0.5}),
        ("Eval result: {'PerplexityMetric': {'loss': 2.5, 'PPL': 12.25}}", {"loss": 2.5, "PPL": 12.25}),
        ("│   test_acc   │   0.75   │", {"test_acc": 0.75}),
        (" Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = 0.375", {"COCO AP": 0.375}),
        (" Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ] = 0.575", {}),
        ("Epoch 1: val_loss improved from inf to 0.25, saving model to a.h5", {}),
        ("Validation loss decreased (0.5 --> 0.25). Max accuracy: 80.5%", {}),
        ("Evaluating on 5000 images, eval_batch_size: 8, eval time: 3.5", {}),
    ],
)
def test_what_an_evaluation_prints(text, results):
    assert {name: value for _, name, value in scores(lines("step 5 loss 1.0", text))} == results


def test_one_print_statement_is_followed():
    settings = [
        "loss_weight: 2.0",
        "aux_loss: 0.4",
        "aux_loss: 0.4",
        "aux_loss: 0.5",
        "loss: 0.01",
        "sum(loss.data[0])",
    ]
    steps = [f"epoch 1 step {step} loss {1 / step}" for step in (1, 2, 4, 5)]
    text = lines(*settings, *steps[:3], "epoch 1 loss 9.0", "val step 1 loss 9.0", steps[3], "final loss: 9.0")
    assert losses(read(text)) == [(1, 1), (2, 0.5), (4, 0.25), (5, 0.2)]


def test_steps_take_over_from_a_setting_that_every_rank_printed():
    events = read(lines(*["loss: 0.01"] * 8, *(f"iter {step} loss 0.5" for step in (20, 40, 60))))
    assert losses(events)[-3:] == [(20, 0.5), (40, 0.5), (60, 0.5)]


def test_the_mean_of_the_batches_accuracy_is_no_result():
    text = lines("epoch 0, batch 9, AUC 0.5, loss 1.0", "epoch 0 done, AUC 0.625, loss 1.5", "epoch 0 done, AUC 0.75")
    assert scores(text) == [(9, "AUC", 0.75)]


def test_a_step_that_comes_again_much_later_is_a_restart():
    line = "2024-01-05 {}:00:00 step 0 loss 2.0"
    assert only(Restart, read(lines(*map(line.format, (10, 10, 11))))) == [Restart(0)]


def test_a_first_summary_gives_way_to_the_frequent_lines():
    steps = [f"iter {step}: loss {step}.5, time 9.1ms" for step in (0, 10, 20, 30)]
    events = read(lines("step 0: train loss 4.0, val loss 4.25", *steps, "step 30: train loss 9.0, val loss 2.0"))
    assert losses(events) == [(0, 4), (0, 0.5), (10, 10.5), (20, 20.5), (30, 30.5)]
    assert metrics(events) == [(0, "val loss", 4.25), (30, "val loss", 2)]


def test_a_loss_with_no_position_is_numbered():
    assert losses(read(lines("loss: 2.0", "loss: 1.0", "loss: nan"))) == [(1, 2), (2, 1), (3, "nan")]
    assert losses(read(lines(*(f"Epoch 1/9 loss {loss}" for loss in (3, 2, 1))))) == [(1, 3), (2, 2), (3, 1)]


def test_an_epoch_on_its_own_line_and_an_evaluation_that_prints_as_training_does():
    epoch = "Epoch {}/3\n20/20 [====] - 1s 5ms/step - loss: {} - accuracy: 0.9 - val_accuracy: 0.5"
    events = read(lines(epoch.format(1, 2), epoch.format(2, 1), "7/7 [====] - 0s 1ms/step - loss: 9 - accuracy: 0.1"))
    assert (losses(events), only(Length, events), only(Restart, events)) == ([(20, 2), (40, 1)], [Length(60)], [])
    assert metrics(events) == [(20, "val_accuracy", 0.5), (40, "val_accuracy", 0.5), (40, "accuracy", 0.1)]


def test_a_progress_bar_that_is_drawn_again_says_nothing_new():
    bar = "\rEpoch {}: 50%|██  | {}/2 [00:01<00:01, 1.0it/s, loss={}{}]"
    draws = [
        (0, 1, 4, ""),
        (0, 2, 3, ""),
        (0, 2, 3, ", val_acc=0.5"),
        (1, 0, 3, ", val_acc=0.5"),
        (1, 1, 2, ", val_acc=0.5"),
    ]
    events = read("".join(bar.format(*draw) for draw in draws))
    assert (losses(events), metrics(events)) == ([(1, 4), (2, 3), (3, 2)], [(2, "val_acc", 0.5)])


@pytest.mark.parametrize(
    "text",
    [
        "epoch     train_loss  valid_loss  accuracy  time\n1         0.5         0.25        0.75      00:09\n",
        "| Training Loss | Epoch | Valid Loss | Accuracy |\n|:--:|:--:|:--:|:--:|\n| 0.5 | 1 | 0.25 | 0.75 |\n",
        "Step\tTraining Loss\tValidation Loss\tAccuracy\n1\t0.5\t0.25\t0.75\n",
        "step,loss,val_loss,acc_val\n1,0.5,0.25,0.75\n",
    ],
)
def test_columns_under_a_header(text):
    events = read(text)
    assert (losses(events), [value for _, _, value in metrics(events)]) == ([(1, 0.5)], [0.25, 0.75])


@pytest.mark.parametrize("patterns", [{}, {"step": r"(?:step|batch) (\d+)", "loss": r"loss (\S+)"}])
@pytest.mark.parametrize(
    ("positions", "steps", "lengths"),
    [
        (["step 20/60", "step 40/60"], [20, 40], [60]),
        (["epoch 1/3 step 10/20", "epoch 1/3 step 20/20", "epoch 2/3 step 10/20"], [10, 20, 30], [60]),
        (["epoch 1/3 step 20/60", "epoch 2/3 step 40/60"], [20, 40], [180, 60]),
        (["epoch 5/10 step 440/1000", "epoch 6/10 step 540/1000"], [440, 540], [1000]),
        (["epoch 5 step 10/20", "epoch 5 step 20/20", "epoch 6 step 10/20"], [10, 20, 30], [20, 0]),
        (["step 10/20", "step 20/20", "step 10/20"], [10, 20, 30], [20, 0]),
        (["batch 10/20", "batch 20/20", "batch 10/20"], [10, 20, 30], []),
    ],
)
def test_the_length_that_a_log_announces(patterns, positions, steps, lengths):
    events = read(lines(*(f"{position} loss {1 / n**4}" for n, position in enumerate(positions, 1))), **patterns)
    assert ([step for step, _ in losses(events)], [event.steps for event in only(Length, events)]) == (steps, lengths)


def test_epochs_are_announced_where_steps_are_not():
    events = read(lines("epoch 1/10 step 50 loss 2", "epoch 2/10 step 100 loss 1"))
    assert [(event.number, event.epochs) for event in only(Epoch, events)] == [(1, 10), (2, 10)]


def test_the_wanted_metric_is_found_under_its_printed_name():
    assert scores(lines("step 5 loss 1.0", "Val Sharpness: 0.5"), "sharpness") == [(5, "sharpness", 0.5)]
    assert metrics(LogReader(metric="acc").feed("target_acc: 0.9\nfinal acc 0.5\n")) == [(1, "acc", 0.5)]
    assert scores(lines("step 5 loss 1.0", "step 9 loss 1.0 acc 0.5"), "acc") == [(9, "acc", 0.5)]


def test_a_batchs_accuracy_is_the_score_only_if_it_is_wanted_and_there_is_no_other():
    text = lines("step 1 loss 2.0 acc 0.25", "step 2 loss 1.0 acc 0.5")
    assert (scores(text), scores(text, "acc")) == ([], [(1, "acc", 0.25), (2, "acc", 0.5)])
    assert scores(text + "eval acc 0.375\n", "acc") == [(2, "acc", 0.375)]


@pytest.mark.parametrize(
    ("line", "score"),
    [
        ("best acc 90", None),
        ("Best val acc: 90 at epoch 3", None),
        ("best so far: acc 90", None),
        ("best epoch 3, acc 90", None),
        ("[best] acc 90", None),
        ("bestValAcc 90, acc_best 90, max acc 90", None),
        ("saved the best model, acc 90", None),
        ("best acc 90 | acc 71", 71),
        ("best_acc=90, acc=71", 71),
        ("acc 71 (best acc 90)", 71),
        ("best_epoch 3 val_acc 71", 71),
        ("best: 90, acc: 71", 71),
        ("took 3 min, acc 71", 71),
        ("new best! acc 71", 71),
        ("runs/best/model.pt best.ckpt acc 71", 71),
        ("Testing the best checkpoint: acc 71", 71),
    ],
)
def test_a_best_score_so_far_is_never_the_score(line, score):
    pattern, text = r"(?i)acc\w*[:= ]+(\d+)", lines("step 5 loss 1.0", line)
    assert score_in(pattern, line) == score
    for found in (scores(text, "acc"), metrics(read(text, metric=pattern))):
        assert [value for _, _, value in found] == ([score] if score else [])


def test_a_pattern_that_finds_only_the_best_says_so_and_may_ask_for_it():
    reader = LogReader(LogPatterns(metric=r"acc (\S+)"))
    assert (reader.feed("best acc 90\n"), reader.unmatched) == ([], ("metric",))
    assert "put `best` in the pattern" in reader.patterns.notes[0]
    assert score_in(r"best acc (\S+)", "best acc 90") == 90


@pytest.mark.parametrize(
    "names",
    [
        ["aAcc", "mAcc", "mIoU"],
        ["eval_loss", "Acc@5", "Acc@1"],
        ["metrics/precision(B)", "metrics/mAP50(B)", "metrics/mAP50-95(B)"],
        ["recall", "precision", "f-score"],
        ["val/iou_loss", "acc", "val_acc"],
    ],
)
def test_the_main_metric_is_the_last_of_these(names):
    assert main_metric(names) == names[-1]


@pytest.mark.parametrize("metric", [None, "val_error"])
def test_an_error_rate_alone_on_its_line_is_a_metric(metric):
    text = lines("step 1 loss 0.5", "Validation error: 422", "val_error 12.5%")
    assert scores(text, metric) == [(1, "val_error", 12.5)]


def test_a_loss_that_the_target_names_is_its_metric():
    reader = LogReader(metric="final_loss")
    events = reader.feed("step 1 loss 1.2\nstep 2 loss 1.1\nfinal_loss 0.0004\n") + reader.close()
    assert [event.value for event in events] == [1.2, 1.1, 0.0004]
    assert events[-1].name == "final_loss"


def test_a_bar_that_shows_a_loss_one_drawing_late_gives_each_loss_once():
    drawn = [(1, 3), (2, 3), (2, 2), (3, 2), (3, 1), (4, 1), (4, 0.5)]
    text = "".join(f"\rtrain: {step}%|#| {step}/100 [00:01<00:09, 9.9it/s, loss={loss}]" for step, loss in drawn)
    assert [loss for _, loss in losses(read(f"{text}\n"))][-3:] == [2, 1, 0.5]


@pytest.mark.parametrize(
    "line", ["Batch 5: Invalid loss, terminating training", "RuntimeError: Function 'MulBackward0' returned nan values"]
)
def test_a_trainer_that_ends_itself_for_a_nan_is_noticed(line):
    assert only(GaveUp, read(lines("step 1 loss 2.0", "step 2 loss 1.9", line)))


@pytest.mark.parametrize(
    ("whole", "parts"),
    [("avg_loss_img", "kl_loss_img 0.5 rec_loss_img 1.5"), ("loss_G", "loss_G_l1 1.5 loss_G_adv 0.5")],
)
def test_a_whole_loss_is_not_added_to_its_parts(whole, parts):
    text = lines(*(f"epoch {epoch} {whole} 2.0" for epoch in (1, 2, 3)), f"epoch 4 {whole} 2.0 {parts}")
    assert losses(read(text)) == [(1, 2), (2, 2), (3, 2), (4, 2)]


@pytest.mark.parametrize(
    "text",
    [
        "Class  Images  Box(P  mAP50)  Pose(P  mAP50)\nall  40  0.9  0.5  0.8  0.25",
        "val mAP50: 0.5, mAP50: 0.25",
    ],
)
def test_a_name_that_comes_twice_in_one_result_is_two_metrics(text):
    found = scores(lines("step 5 loss 1.0", text))
    assert [value for _, _, value in found] == [0.5, 0.25]
    assert found[0][1] == main_metric([name for _, name, _ in found]) != found[1][1]


@pytest.mark.parametrize(
    ("ending", "found"),
    [("total: 0.5", [(30, 0.5)]), ("total: 500", []), ("total: 0.5s", []), ("data: 0.1 net: 0.4 total: 0.5", [])],
)
def test_a_total_alone_beside_the_position_is_the_loss(ending, found):
    assert losses(read(lines(f"epoch 1 step 30 {ending}"))) == found


def test_a_loss_that_is_printed_between_the_followed_lines_is_no_next_stage():
    text = lines(*(f"step {step} {'aux_loss 9.5' if step % 5 else 'main_loss 1.5'}" for step in (0, 5, 10, 11, 15)))
    text += lines(*(f"step {step} aux_loss 9.5" for step in (16, 17, 18, 19)))
    assert losses(read(text)) == [(0, 1.5), (5, 1.5), (10, 1.5), (15, 1.5)]
