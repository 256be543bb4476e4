import pytest

from autotune import diagnose

EXPLODING = [2.3 - 0.05 * min(step, 18) + (2.0 ** (step - 18) if step > 18 else 0) for step in range(1, 31)]
TRAINING = [round(0.3 + 2 * 0.8**step, 4) for step in range(1, 21)]


@pytest.mark.parametrize("training", ["Epoch {step}/20 train_loss {loss}", "step {step} lr 3e-3 loss {loss}"])
@pytest.mark.parametrize(
    "test",
    [
        "step {step} lr {lr:.2e} loss {loss:.4f}",
        "step {step} lr {lr:.2e} loss {loss:.4f}\nstep {step} lr {lr:.2e} loss {loss:.3f}",
        "学习率 {lr:.1e} 损失 {loss:.4f}",
        "LR range test: step {step}/30 loss {loss:.4f}",
    ],
)
def test_a_range_test_is_neither_a_divergence_nor_part_of_the_curve(tmp_path, test, training):
    lines = [test.format(step=step, lr=1e-5 * 1.6**step, loss=loss) for step, loss in enumerate(EXPLODING, 1)]
    lines += [training.format(step=step, loss=loss) for step, loss in enumerate(TRAINING, 1)]
    (log := tmp_path / "train.log").write_text("\n".join(lines) + "\n")
    diagnosis = diagnose(log)
    assert (diagnosis.findings, list(diagnosis.loss)) == ((), TRAINING)
    assert not any("started again" in note for note in diagnosis.notes)


@pytest.mark.parametrize("rate", [lambda step: 1e-3 * step, lambda step: 1e-5 * 1.6 ** min(step, 22)])
def test_a_warm_up_that_explodes_is_still_stopped(tmp_path, rate):
    lines = (f"step {step} lr {rate(step):.2e} loss {loss}\n" for step, loss in enumerate(EXPLODING, 1))
    (log := tmp_path / "train.log").write_text("".join(lines))
    diagnosis = diagnose(log)
    assert diagnosis.stop_at and list(diagnosis.loss) == EXPLODING
