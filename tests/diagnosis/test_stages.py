import math

import pytest

import autotune


def stage(done):
    left = {epoch: math.exp(-(epoch + done) / 4) for epoch in range(1, 11)}
    return "".join(f"Epoch {e}/10 - loss: {0.3 + 2 * x:.4f} - val_acc: {90 - 70 * x:.2f}\n" for e, x in left.items())


def diagnosed(folder, log, reference):
    (folder / "npu.log").write_text(log)
    (folder / "gpu.log").write_text(reference)
    return autotune.diagnose(folder / "npu.log", reference=folder / "gpu.log")


def test_a_first_stage_is_not_stopped_for_trailing_the_references_second(tmp_path):
    assert diagnosed(tmp_path, stage(0) + stage(10), stage(0) + stage(10)).stop_at is None


@pytest.mark.parametrize("reference", [stage(10), stage(10) + stage(10)])
def test_a_reference_that_was_only_run_again_still_stops_a_run(tmp_path, reference):
    assert diagnosed(tmp_path, stage(0), reference).stop_at is not None


@pytest.mark.parametrize("name", ["rank_loss {}", "mask_loss {} rank_loss 0.0", "loss {}"])
@pytest.mark.parametrize(("counter", "first"), [("epoch", 21), ("epoch", 1), ("step", 21)])
def test_a_stage_with_another_loss_is_read_and_judged_afresh(tmp_path, name, counter, first):
    log = tmp_path / "a.log"
    text = "".join(f"{counter} {n} mask_loss {1 / n:.4f}\n" for n in range(1, 21))
    text += "".join(f"{counter} {first + n} {name.format(90.5 - n)}\n" for n in range(30))
    log.write_text(text)
    healthy = autotune.diagnose(log)
    assert (len(healthy.loss), healthy.findings) == (50, ())
    log.write_text(text + "".join(f"{counter} {first + n} {name.format('nan')}\n" for n in range(30, 40)))
    assert autotune.diagnose(log).stop_at >= first + 30
