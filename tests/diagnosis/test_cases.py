"""Small model-written logs, each after a kind of public log that was once misread."""

import math
import random
from pathlib import Path

import pytest

from tests.diagnosis.commands import answers, saved, words

CASES = Path(__file__).with_name("cases")
ALL_CLEAR = "no divergence, and no reason to stop it"


@pytest.mark.parametrize(
    ("name", "status", "said", "unsaid"),
    [
        ("batch_noise", 0, [ALL_CLEAR, "Smoothed, the curves agree"], ["Next"]),
        ("gradient_norm_gap", 0, ["not match the reference: its gradient norm is 0.35 times", "autotune compare"], []),
        ("higher_loss_better_score", 0, ["): it scores better than", "regularisation"], ["stop", "fp16"]),
        ("validation_bar", 0, ["step 90 of 90: loss 0.896 to 0.18"], ["started again"]),
        ("metric_gains_prefix", 0, ["val/test_score/sums 0.37 to 0.55"], []),
        ("buffered_ranks", 0, [ALL_CLEAR], ["started again"]),
        ("last_gradient_nan", 0, ["gradient norm is nan in the last report"], ["no divergence"]),
        ("only_overflows", 0, ["loss scale fell from 16384 to 0.5"], ["too little"]),
        ("overflows_one_loss", 0, ["loss scale fell from 1024 to 2"], ["too little"]),
        ("one_key_per_line", 0, ["loss 0.012", "kl:nan"], []),
        ("gradient_not_finite_warning", 0, ["gradient norm is not finite"], []),
        ("backward_nan_in_bf16", 1, ["causes: - A fused or custom backward"], ["loss scale", "fp16"]),
        ("no_autograd_kernel", 0, ["npu::fast_attention"], ["no divergence"]),
        ("loss_in_braces", 0, ["step 10: loss 0.02 to 0.002"], []),
        ("total_cost", 0, ["loss 0.6 to 0.10556"], []),
        ("total_step", 0, ["Up to step 240"], []),
        ("ends_in_crash", 0, ["error after step 8: RuntimeError: device out of memory"], [ALL_CLEAR]),
        ("columns", 0, ["record 6: loss 11.8 to 9.2"], []),
    ],
)
def test_a_case_is_told_rightly(name, status, said, unsaid):
    log, *references = sorted(CASES.glob(f"{name}.*"))
    code, text = words(log, *(f"--reference={reference}" for reference in references))
    assert (code, [part for part in said if part not in text], [part for part in unsaid if part in text]) == (
        status,
        [],
        [],
    )


def log_of(tmp_path, line, values, head="", name="train.log"):
    lines = (line.format(step=step, value=value) + "\n" for step, value in enumerate(values, 1))
    return saved(tmp_path / name, head + "".join(lines))


def test_a_plateau_from_the_first_epoch_is_no_fault_unless_something_else_shows_one(tmp_path):
    noise, line = random.Random(0), "Epoch {step}/40 loss {value:.5f}"
    log = log_of(tmp_path, line, [noise.gauss(0.31, 0.001) for _ in range(40)])
    status, text = words(log)
    assert (status, "not learning" in text, "only a reference can tell" in text) == (0, False, True)
    reference = log_of(tmp_path, line, [0.31 / epoch for epoch in range(1, 41)], name="gpu.log")
    assert words(log, "--reference", reference)[0] == 1
    for values in ([0.31] * 40, [noise.gauss(math.log(10), 0.002) for _ in range(40)]):
        assert words(log_of(tmp_path, line, values))[0] == 1


@pytest.mark.parametrize(("head", "is_bf16"), [("torch_dtype=torch.bfloat16\n", True), ("bf16=False\n", False)])
def test_a_bf16_job_is_not_told_to_change_its_loss_scale(tmp_path, head, is_bf16):
    text = words(log_of(tmp_path, "step {step} loss {value}", [3.0, 2.5, 2.2, *[math.nan] * 3], head))[1]
    assert ("loss scale" in text, "overflow" in text) == (not is_bf16, not is_bf16)


@pytest.mark.parametrize(
    ("norms", "cause"), [([1.0, 1.1, 0.9, 1.0, 80.0], "about 1, and 80 at step 5"), ([1.0] * 4 + [math.nan], "A fused")]
)
def test_the_gradient_norm_before_a_nan_gives_the_first_cause(tmp_path, norms, cause):
    values = [f"{3 - step / 9:.3f} grad_norm {norm}" for step, norm in enumerate(norms)] + ["nan grad_norm nan"] * 3
    assert cause in answers(log_of(tmp_path, "step {step} loss {value}", values))[1][0]["advice"]["causes"][0]


def test_a_scale_that_settles_is_no_finding(tmp_path):
    head = "".join(
        f"Gradient overflow. Skipping step\nLoss scaler reducing loss scale to {2.0**n}\n" for n in range(15, 6, -1)
    )
    assert ALL_CLEAR in words(log_of(tmp_path, "step {step}0 loss {value}", [3.0, 2.5, 2.2, 2.0], head))[1]


def test_steps_that_are_rounded_to_thousands_go_on_counting(tmp_path):
    values = [f"{step} loss:{3 - index / 9:.3f}" for index, step in enumerate(["600", "800", "1K", "1K", "2K"])]
    text = words(log_of(tmp_path, "step:{value}", values))[1]
    assert "Up to step 2000" in text and "started again" not in text


def test_a_later_stage_that_is_not_followed_stands_against_an_all_clear(tmp_path):
    head = "".join(f"step {step} loss {3 / step:.3f}\n" for step in range(1, 9))
    text = words(log_of(tmp_path, "iter {step} kd_loss {value}", [1.0, 9.0, 99.0], head))[1]
    assert "goes on with another loss" in text and ALL_CLEAR not in text
