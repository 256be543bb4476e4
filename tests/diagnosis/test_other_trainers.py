"""Small logs modelled on what users of other trainers report. None may get a false all-clear or a false stop."""

from pathlib import Path

import pytest

import autotune
from tests.diagnosis.commands import answers, command, saved, words

INPUTS = Path(__file__).with_name("inputs")


@pytest.mark.parametrize(
    ("name", "losses", "summary"),
    [
        ("finetune_plateau.log", 600, "Up to step 600 of 600"),
        ("detector_warmup_rise.log", 300, "coco/bbox_mAP 0.225 to 0.675"),
        ("grpo_healthy.log", 120, "loss 0 to 0.0007"),
        ("loss_printed_twice.log", 6, "Up to step 30 of 50"),
        ("epoch_json_lines.txt", 10, "Up to epoch 10: loss 6 to 2.8696; test_acc1 4 to 55.65"),
        ("mmcv.log.json", 10, "Up to step 500"),
        ("modelzoo_two_losses.log", 10, "Up to step 4000: loss 1.41 to 0.87"),
        ("seg_headline.log", 3, "mIoU 48 to 64"),
        ("train_and_eval_acc_state.json", 6, "eval_token_acc 0.68 to 0.88"),
    ],
)
def test_a_healthy_run_is_cleared_alone_and_against_itself(name, losses, summary):
    log = INPUTS / name
    assert len(autotune.diagnose(log).loss) == losses
    for status, text in (words(log), words(log, "--reference", log)):
        assert status == 0
        assert "no divergence" in text
        assert summary in text


@pytest.mark.parametrize(
    ("name", "kind", "said"),
    [
        ("trainer_log.jsonl", "explosion", "Up to step 550 of 900"),
        ("logging.jsonl", "explosion", "Up to step 275 of 450"),
        ("yolo_results_nan.csv", "non-finite", "nan from epoch 8 to epoch 10, after 3.91. Up to epoch 12"),
        ("yolo_results_nan.csv", "non-finite", "metrics/mAP50-95(B) 0.0556"),
        ("grad_norm_nan.log", "non-finite-gradient", "the gradients are NaN"),
        ("apex_scale_dead.log", "scale-collapse", "6.22e-61"),
        ("paddle_scale_dead.log", "scale-collapse", "`global_step` as the step"),
        ("fairseq_scale_dead.log", "scale-collapse", "`num_updates` as the step"),
        ("megatron_loss_missing.log", "non-finite", "The loss is missing"),
        ("megatron_late_nan_wording.log", "non-finite", "the onset is unknown"),
        ("late_excerpt_nan.log", "non-finite", "The log begins in epoch 88"),
        ("late_excerpt_nan.log", "non-finite", "Clip the gradients"),
        ("paddle_nanxxx.log", "non-finite", "Took `loss` as the loss"),
        ("ultralytics_console_nan.log", "non-finite", "nan from step 30"),
        ("keras_nan.log", "non-finite", "nan at step 600"),
    ],
)
def test_a_failed_run_is_stopped(name, kind, said):
    status, text = words(INPUTS / name)
    assert status == 1
    assert f"{kind}: " in text
    assert said in text
    assert "No training loss was recognised" not in text


@pytest.mark.parametrize("name", ["megatron_late_nan_wording.log", "late_excerpt_nan.log", "paddle_nanxxx.log"])
def test_an_excerpt_is_not_a_run_that_began_there(name):
    text = words(INPUTS / name)[1]
    assert not any(claim in text for claim in ("from the start", "never finite", "gave up"))


def test_advice_does_not_contradict_the_log(tmp_path):
    advice = autotune.diagnose(INPUTS / "megatron_late_nan_wording.log").advice
    assert not any("overflow" in line or "scale" in line for line in advice.causes + advice.remedies)
    text = "".join(f"step {step} loss {2 if step < 30 else 'nan'} loss_scale 1024\n" for step in range(10, 90, 10))
    assert autotune.diagnose(saved(tmp_path / "a.log", text)).advice.remedies[0] == "Lower the loss scale to 128."


@pytest.mark.parametrize(("name", "kind"), [("single_nan.log", "non-finite"), ("zero_loss_nan_grad.log", "zero-loss")])
def test_a_log_that_ends_in_one_nan_is_stopped(name, kind):
    status, [answer] = answers(INPUTS / name)
    assert (status, answer["findings"][0]["kind"]) == (1, kind)


def test_a_last_nan_is_excused_while_a_dynamic_scale_backs_off(tmp_path):
    text = "step 1 loss 2.0 loss_scale 1024\nstep 2 loss nan loss_scale 512\n"
    status, said = words(saved(tmp_path / "a.log", text))
    assert (status, "too little to judge, but it looks bad" in said) == (0, True)


def test_a_reference_that_ends_in_nan_excuses_nothing():
    status, text = words(INPUTS / "keras_nan.log", "--reference", INPUTS / "keras_nan.log")
    assert (status, "The reference's own loss ends in NaN" in text) == (1, True)


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ((INPUTS / "no_loss_in_log.log").read_text(), 2, "No line looks like a training loss"),
        ("Gradient overflow. Skipping step\n", 2, "nothing to judge"),
        ("step 1 loss 2.0\n", 0, "(generic): too little to judge"),
        ("epoch 1 val_acc 0.5\nepoch 2 val_acc 0.6\n", 0, "no loss was read, and val_acc alone"),
    ],
)
def test_no_all_clear_without_a_loss_to_judge(tmp_path, text, status, said):
    found, output, errors = command(saved(tmp_path / "a.log", text))
    assert found == status
    assert said in output + errors
    assert "no divergence" not in output


def test_the_headline_agrees_with_the_comparison(tmp_path):
    log, reference = INPUTS / "offset_run.log", INPUTS / "offset_reference.log"
    assert autotune.diagnose(log, reference=reference).comparison.parts_at <= 20
    assert "it does not match the reference: its loss is" in words(log, "--reference", reference)[1]
    target = saved(
        tmp_path / "t.yaml", "reference: {metric: mIoU, mode: max, value: 70, tolerance: 1}\ntrial: {command: x}"
    )
    assert (
        "does not match the reference: its mIoU falls short"
        in words(INPUTS / "seg_headline.log", "--target", target)[1]
    )


def test_overflows_that_are_printed_on_logged_steps_alone_are_samples(tmp_path):
    steps = [f"Epoch 1/9, Step {step}/3000, loss: {9 / step**0.2:.4f}\n" for step in range(100, 2800, 100)]
    warning = "overflow, still update, loss scale adjust to 1024.0\n"
    always = autotune.diagnose(saved(tmp_path / "a.log", warning + warning.join(steps)))
    assert ([finding.kind for finding in always.findings], always.stop_at) == (["overflows"], None)
    assert autotune.diagnose(saved(tmp_path / "b.log", "".join(steps))).overflows is None
