"""Print statements that the samples do not cover: older and newer releases, and other paths through each trainer."""

import io

import pytest
from tqdm import tqdm

from autotune.core.errors import BadInputError
from autotune.core.events import Epoch, GaveUp, Length, LossScale, Overflows
from autotune.logs import FORMAT_NAMES, LogReader
from tests.logs.corpus import losses, metrics, only, read, text_of

MEGATRON = " iteration        7/     100 | consumed samples: 448 | throughput per GPU (TFLOP/s/GPU): 99.1 |"
COUNTERS = " number of skipped iterations:   0 | number of nan iterations:   0 |"

TRAINING = [
    ("mindcv", "Epoch:[ 2/90], batch:[  5/625], loss:6.900000, lr: 0.0100000,  time:1.2s", 630, 6.9),
    ("mindcv", "Epoch: 2, batch:[100/625], loss:nan, lr: 0.01", 725, "nan"),
    ("mindyolo", "[INFO] Epoch 2/300, Step 64/64, loss: 0.2620, lbox: 0.1000, cur_lr: 0.01", 128, 0.262),
    ("mindocr", "epoch: [2/20] step: [1/300], loss: inf, overflow: True, lr: 0.001", 301, "inf"),
    ("mindformers", "Epoch:[  2/  3], step:[    4/  200], loss:[2.5/2.6], time:1.5 ms, overflow cond: False", 204, 2.5),
    ("mindformers", "{ Epoch:[  1/  1], step:[ 4/ 9], loss:   nan, lm_loss: 1.0, overflow cond: False", 4, "nan"),
    ("lossmonitor", "Train epoch: 1 step: 5, loss is [0.25]", 5, 0.25),
    ("lossmonitor", "epoch: 1 step: 5, loss is 1e-05", 5, 1e-5),
    ("modelzoo", "epoch: [2/90] step: [100/625], lr: 0.100000, loss: 4.5, per step time: 118 ms", 725, 4.5),
    ("modelzoo", "epoch: 1, step: 9, outputs are (Tensor(shape=[1], dtype=Float32, [ 1.08e+01]), Tensor(", 9, 10.8),
    ("modelzoo", "time: 5021, epoch: 1, step: 3, outputs are 7.25", 3, 7.25),
    ("modelzoo", "INFO:epoch[0], iter[100], loss:123.4, fps:50.1 imgs/sec, lr:0.001", 100, 123.4),
    ("megatron", f"{MEGATRON} mtp_1 loss: 9.0E+00 | lm loss: 1.5E+00 | loss scale: 1.0 |{COUNTERS}", 7, 1.5),
    (
        "megatron",
        " iteration 9/ 90 | elapsed time per iteration (ms): 5.0 | learning rate 1E-04 | lm loss 2E+00 |",
        9,
        2,
    ),
    ("huggingface", '{"loss": NaN, "learning_rate": 5e-05, "epoch": 0.5}', 1, "nan"),
    ("huggingface", "{'loss': 1.5, 'epoch': 0.5, 'global_step/max_steps': '10/120'}", 10, 1.5),
    ("timm", "Train: 1 [  50/1251 (  4%)]  Loss:  6.910000 (6.9100)  Time: 0.3s", 1302, 6.91),
    ("timm", "Train: 0 [   0/1251 (  0%)]  Loss: 100. (100.)  Time: 0.3s", 1, 100),
    ("mmengine", "mmdet - INFO - Epoch [2][50/7330]\tlr: 1.9e-03, loss_cls: 0.5, loss: 1.2, grad_norm: 3", 7380, 1.2),
    ("caffe", "solver.cpp:228] Iteration 100, loss = -nan", 100, "nan"),
    ("caffe", "solver.cpp:239] Iteration 0 (-nan iter/s, 0.1s/100 iters), loss = 87.3365", 0, 87.3365),
    ("nvcaffe", "solver.cpp:342]     [0.0] Iteration 1 (0.51 s), loss = 6.9", 1, 6.9),
    ("nvcaffe", "solver.cpp:333] Iteration 200 (10.2 iter/s, 9.8s/100 iter), 0.1/90ep, loss = 6.5", 200, 6.5),
    ("mxnet", "Epoch[0] Batch [20]\tSpeed: 99.1 samples/sec\taccuracy=0.2\tcross-entropy=2.1", 20, 2.1),
    ("apex", "Epoch: [1][  1/5005]\tTime  0.2 ( 0.2)\tData  0.1 ( 0.1)\tLoss 6.7e+00 (6.8e+00)", 5007, 6.7),
    ("apex", "Epoch: [2][9/100]\tLoss 2.5e+00 (3.0e+00)\tAcc@1  40.00 ( 33.00)", 210, 2.5),
    (
        "modelzoo",
        "epoch: 0.0, current epoch percent: 0.002, step: 4, outputs are (Tensor(shape=[], dtype=Float32, 9))",
        4,
        9,
    ),
    ("modelzoo", "epoch: [  1/ 50], step:[   99/  100], loss:[3.250/3.500], time:[812.004], lr:[0.050]", 200, 3.25),
    ("modelzoo", "41 s | epoch: 1 step: 70, rpn_loss: 0.25, rcnn_loss: 0.5, total_loss: 0.75", 70, 0.75),
    ("modelzoo", "41 epoch: 1 step: 70 total_loss: 0.75", 70, 0.75),
    ("mmengine", "Epoch(train)   [3][ 10/100]  base_lr: 1.0e-02 lr: 2.0e-03  grad_norm: inf  loss: 8.5", 210, 8.5),
    ("mmengine", "Iter [50/8000]\tlr: 9.9e-03, eta: 1 day, 2:00:00, decode.loss_ce: 1.1, loss: 1.5", 50, 1.5),
    ("mxnet", "Epoch[0] Batch [40]\tSpeed: 88.00 samples/sec\tTrain-cross-entropy=1.75", 40, 1.75),
    ("mxnet", "Epoch[0] Batch [40]\tSpeed: 88.00 samples/sec\tTrain-accuracy=0.5,\tloss=1.75,\t", 40, 1.75),
    ("mxnet", "INFO:root:Epoch[2] Train-cross-entropy=0.625000", 3, 0.625),
    ("mxnet", "[Epoch 2] train=0.700000 val=0.650000 loss=0.875000 time: 21.5", 3, 0.875),
    ("deepspeed", "steps: 20 loss: 2.3010 iter time (s): 0.5 samples/sec: 64.0", 20, 2.301),
]


@pytest.mark.parametrize(("name", "line", "step", "loss"), TRAINING)
def test_a_training_line_gives_its_format_step_and_loss(name, line, step, loss):
    reader = LogReader()
    assert losses(reader.feed(line + "\n")) == [(step, loss)]
    assert reader.format == name


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("Train: 5 [   0/100 (  0%)]  Loss: 2.01 (2.1)", 6),
        ("Train: 0 [   0/100 (  0%)]  Loss: 2.01 (2.1)", 1),
        ("INFO:epoch[0], iter[100], loss:123.4, fps:50.1 imgs/sec, lr:0.001", 1),
        ("Epoch:[ 5/90], batch:[  5/625], loss:6.900000, lr: 0.0100000,  time:1.2s", 5),
    ],
)
def test_an_excerpts_epoch_is_counted_from_one_however_its_format_counts(line, number):
    assert [event.number for event in only(Epoch, read(line + "\n"))] == [number]


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("Validation Top_1_Accuracy: 71.5, time:3.2s", {"Top_1_Accuracy": 71.5}),
        ("Eval result: epoch 1, metrics: {'acc': np.float64(0.5), 'Loss': 2.0, 'f1': None}", {"acc": 0.5}),
        ("Eval result: {'PPL': Tensor(shape=[], dtype=Float32, value= 11.5)}, eval time is 3.0 s.", {"PPL": 11.5}),
        ("epoch: 1 step: 5, loss is 1.0\nresult: {'top_1_accuracy': 0.76} ckpt=a", {"top_1_accuracy": 0.76}),
        ("Test (EMA): [  48/48]  Loss: 5.3 (5.9)  Acc@1:   3.7 (  3.1)", {"Acc@1 (EMA)": 3.1}),
        ("Test: [   4/48]  Loss: 5.3 (5.9)  Acc@1:   3.7 (  3.1)", {}),
        ("Epoch(val) [1][5000]\tbbox_mAP: 0.2, bbox_mAP_copypaste: 0.2 0.3", {"bbox_mAP": 0.2}),
        ("Epoch(val) [1][50/50]    eta: 0:00:00  time: 0.08  memory: 711", {}),
        ("[Epoch 3] training: accuracy=0.9\n[Epoch 3] validation: err-top1=0.3", {"err-top1": 0.3}),
        ("{'loss': 1.0, 'epoch': 1.0}\n  eval_f1      =  0.8\n  eval_samples =  408", {"eval_f1": 0.8}),
        ("Epoch(val) [1][9/9]  AP: 0.5  AP .5: 0.8  AP (M): 0.4", {"AP": 0.5, "AP .5": 0.8, "AP (M)": 0.4}),
        ("Test net output mAP #0: detection_eval = 0.61", {"detection_eval": 0.61}),
        ("Epoch(val) [1][9]\tbbox_mAP_copypaste: 0.2 -1.000 0.3, segm_mAP: 0.1", {"segm_mAP": 0.1}),
        ("Iter(val) [9/9]    val/mIoU: 41.5000  val/data_time: 0.01  val/time: 0.2", {"val/mIoU": 41.5}),
        ("[Epoch 2] train=0.700000 val=0.650000 loss=0.875000 time: 21.5", {"val": 0.65}),
        ("    Test net output #2: loss3/top-1 = 0.68", {"loss3/top-1": 0.68}),
    ],
)
def test_evaluation_results(text, results):
    assert {name: value for _, name, value in metrics(read(text + "\n"))} == results


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("ValueError: In epoch: 1 step: 3, loss is NAN or INF, training process cannot continue", "non-finite"),
        ("ValueError: loss is nan, local_norm is None, global_norm is [1.0], terminate training.", "non-finite"),
        ("[rank3]: AssertionError: Rank 3: found NaN in local forward loss calculation. Device: 3", "non-finite"),
        ("Loss is nan, stopping training", "non-finite"),
        ("FloatingPointError: Minimum loss scale reached (0.0001). Your loss is probably exploding.", "scale-collapse"),
        ("Exception: Current loss scale already at minimum - cannot decrease scale anymore.", "scale-collapse"),
    ],
)
def test_a_trainer_that_gives_up_is_quoted(line, kind):
    assert [(event.kind, event.line) for event in only(GaveUp, read(line + "\n"))] == [(kind, line.strip())]


def test_an_ending_has_its_own_step():
    assert only(GaveUp, read(text_of("lossmonitor_invalid_loss")))[0].step == 3 * 1875 + 17


@pytest.mark.parametrize(
    "line",
    [
        "Loss scale: 1024.0(fixed)",
        "[INFO] [loss_scaler.py:183:update_scale] ready",
        "saved to runs/epoch=3-step=400-loss=0.25.ckpt",
        "Namespace(epoch=90, batch=16, loss=0.5, amp=True, ema=False, resume=False)",
        '  "hidden_dropout": 0.1, "eval_ratio": 0.2, "precision": 16, "iou": 0.7',
        "RuntimeError: CUDA error: 2",
        "RuntimeError: no more information, terminate training.",
        "Loading checkpoint shards: 100%|██████████| 2/2 [00:01<00:00,  1.50it/s]",
        "  eval_interval = 10",
        "max_iter: 100",
    ],
)
def test_lookalikes_are_not_records(line):
    reader = LogReader()
    assert (reader.feed(line + "\n") + reader.close(), reader.format) == ([], None)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("max_iter: 450000\nIteration 0, loss = 6.9", 450000),
        ("Scheduled epochs: 300 (epochs + cooldown)\nTrain: 0 [   0/10 (  0%)]  Loss: 6.9 (6.9)", 3000),
        ("train_cfg = dict(max_epochs=12, val_interval=1)\nEpoch(train)  [1][50/200]  loss: 1.9", 2400),
        ("workflow: [('train', 1)], max: 12 epochs\nEpoch [1][50/200]\tlr: 0.01, loss: 1.9", 2400),
        ("Steps per epoch: 300\nepoch: [1/20], loss: 4.2, epoch time: 67.0 s", 6000),
    ],
)
def test_a_header_gives_the_length(text, steps):
    assert only(Length, read(text + "\n")) == [Length(steps)]


def test_epoch_and_record_numbers_are_not_called_steps():
    for name, has_steps in (("modelzoo_resnet", False), ("mxnet_module_no_loss", False), ("timm_healthy", True)):
        reader = LogReader()
        reader.feed(text_of(name))
        assert reader.has_steps == has_steps


def test_the_loss_scale_follows_each_overflow():
    scales = [event.value for event in only(LossScale, read(text_of("deepspeed_scale_at_minimum")))]
    assert scales == [2.0**power for power in range(16, -1, -1)]


@pytest.mark.parametrize(
    "line",
    [
        "[Rank 0] Overflow detected. Skipping step. Attempted loss scale: 64.0, reducing to 32.0",
        "[deepspeed] fp16 dynamic loss scale overflow! Skipping step. Attempted loss scale: 64.0, reducing to 32.0",
        "[deepscale] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 64, reducing to 32",
        "Gradient overflow.  Skipping step, reducing loss scale to 32.0",
    ],
)
def test_each_optimizer_has_its_own_words_for_an_overflow(line):
    assert read(line + "\n") == [Overflows(1, 1), LossScale(1, 32)]


def test_megatron_and_deepspeed_do_not_count_one_overflow_twice():
    line = f"{MEGATRON} number of skipped iterations:   1 |\n"
    events = read(line + "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 4, reducing to 2\n" + line)
    assert [event.count for event in only(Overflows, events)] == [1, 1]


def test_a_second_callback_does_not_double_the_loss_and_the_expected_format_wins():
    text = "epoch: 1 step: 5, loss is 9.0\nEpoch: [1/2], batch: [5/10], loss: 1.0\n" * 2
    assert [loss for _, loss in losses(read(text))] == [9, 9]
    assert [loss for _, loss in losses(read(text, format="mindcv"))] == [9, 1, 1]


def test_steps_come_from_a_real_progress_bar_that_skips():
    console = io.StringIO()
    with tqdm(total=40, file=console, mininterval=1e9) as bar:
        for step in range(1, 41):
            bar.update()
            if step % 10 == 0:
                bar.write(str({"loss": 1 / step, "epoch": step / 40}), file=console)
    events = read(console.getvalue())
    assert [step for step, _ in losses(events)] == [10, 20, 30, 40]
    assert only(Length, events) == [Length(40)]


def test_a_fast_resumed_run_is_not_taken_to_leap_ahead():
    bar = "{0}%|#| {0}/100 [00:00<00:00, 77.0it/s]\n"
    record = "{{'loss': 0.5, 'epoch': {1}}}\n" + bar
    events = read(bar.format(0) + "".join(record.format(step, step / 10) for step in (41, 42, 43)))
    assert [step for step, _ in losses(events)] == [41, 42, 43]


def test_an_unknown_format_name_lists_the_known():
    with pytest.raises(BadInputError, match=", ".join(FORMAT_NAMES)):
        LogReader(format="keras")
