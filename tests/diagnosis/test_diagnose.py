import json
import math
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.logs.files.text import follow_file
from tests.diagnosis.commands import answers, command, saved, words
from tests.logs.corpus import CAPTURED, NAMES, SAMPLES, expected_of, text_of

TARGET = r"""
reference: {metric: acc, mode: max, value: 0.9, tolerance: 0.01}
trial:
  command: train
  steps: 100
  log: {step: 'it=(\d+)', loss: 'L=(\S+)', metric: 'A=(\S+)'}
"""


def sample(name):
    return SAMPLES / f"{name}.log"


def mindcv(path, *, every=10, result=70.0, factor=lambda step: 1):
    lines = [
        f"Epoch: [1/1], batch: [{step}/1000], loss: {(1 + 5 * math.exp(-step / 400)) * factor(step):.6f}, lr: 0.1\n"
        for step in range(every, 1001, every)
    ]
    return saved(path, "".join(lines) + f"Validation Top_1_Accuracy: {result}%, time: 1s\n")


@pytest.mark.parametrize("name", NAMES)
def test_every_sample_matches_what_is_expected_of_it(name):
    expected = expected_of(name)
    status, [answer] = answers(sample(name))
    for key in ("format", "loss", "metrics", "overflows"):
        assert answer[key] == expected[key]
    assert status == (answer["stop_at"] is not None)
    assert expected["should_stop"] in (None, bool(status))
    assert ("Try first" in words(sample(name))[1]) == bool(status)


def test_a_frozen_metric_is_called_by_the_fifth_validation():
    diagnosis = autotune.diagnose(sample("mindcv_frozen_accuracy_pasted"))
    assert diagnosis.findings[0].kind == "frozen-metric"
    assert diagnosis.stop_at <= 5
    assert diagnosis.saving.of_seconds == 9 * 3600 + 41 * 60 + 11  # 12:36:04 to 22:17:15
    assert diagnosis.saving.seconds >= 7 * 3600 + 59 * 60 + 6  # from 14:18:09
    assert "of the 9.7 hours logged" in words(diagnosis.log)[1]


def test_nvcaffe_is_far_behind_caffe_and_the_configs_come_first():
    status, text = words(sample("nvcaffe_same_job"), "--reference", sample("caffe_pasted"))
    assert status == 1
    assert "far behind the reference at the same steps" in text
    assert "1. Compare the configs first" in text


def test_one_seed_twice_is_noise_of_a_stated_size(tmp_path):
    both = sample("mxnet_gluon_same_seed_twice")
    lines = both.read_bytes().decode().splitlines(keepends=True)
    first, second = saved(tmp_path / "1.log", "".join(lines[:9])), saved(tmp_path / "2.log", "".join(lines[9:]))
    for arguments in ([both], [first, second], [first, "--reference", second], [second, "--reference", first]):
        status, text = words(*arguments)
        assert status == 0
        assert all(part in text for part in ("no reason to stop it", "run-to-run noise", "0.0193", "0.0464")), text


@pytest.mark.parametrize("options", [[], ["--reference", CAPTURED / "reference.log"]])
def test_the_run_that_never_says_nan_is_stopped_and_its_reference_kept(options):
    status, (failed, good) = answers(CAPTURED / "overflow.log", CAPTURED / "reference.log", *options)
    assert (status, good["stop_at"], good["findings"]) == (1, None, [])
    assert failed["stop_at"] < 60


def test_loss_errors_across_logging_intervals(tmp_path):
    reference = mindcv(tmp_path / "gpu.log", every=25)
    close = autotune.diagnose(mindcv(tmp_path / "a.log", factor=lambda step: 1.004), reference=reference).comparison
    assert (close.first_error, close.mean_error) == pytest.approx((0.004, 0.004), abs=1e-4)
    assert (close.within_limits, close.parts_at) == (True, None)
    apart = mindcv(tmp_path / "b.log", factor=lambda step: 1.1 if step >= 600 else 1)
    text = words(apart, "--reference", reference)[1]
    assert "first step 0.00% (within the 0.5% limit)" in text
    assert "(over the 1% limit). The curves part at step 600." in text
    assert "o reference" in text


def test_a_long_run_is_compared_batch_for_batch_with_a_sparser_reference(tmp_path):
    def log(name, every, factor):
        losses = ((step, factor * (9 / step**0.2 + step * 7919 % 13 / 50)) for step in range(every, 5001, every))
        return saved(tmp_path / name, "".join(f"epoch: 1 step: {step}, loss is {loss}\n" for step, loss in losses))

    comparison = autotune.diagnose(log("a.log", 1, 1.002), reference=log("gpu.log", 10, 1)).comparison
    assert (comparison.first_error, comparison.mean_error) == pytest.approx((0.002, 0.002))


@pytest.mark.parametrize(("results", "exceeds"), [((69, 71.5, 68), False), ((66, 66.5, 65.8), True)])
def test_the_gap_is_set_against_the_runs_own_spread(tmp_path, results, exceeds):
    logs = [mindcv(tmp_path / f"{result}.log", result=result) for result in results]
    arguments = [*logs, "--reference", mindcv(tmp_path / "gpu.log")]
    spread = answers(*arguments)[1][-1]["spread"]
    assert (spread["runs"], spread["exceeds_spread"]) == (3, exceeds)
    assert spread["gap"] == pytest.approx(sum(results) / 3 - 70)
    assert ("exceeds their own spread" in words(*arguments)[1]) == exceeds


def test_a_reference_with_another_metric_does_not_hide_a_frozen_one():
    diagnosis = autotune.diagnose(sample("mindcv_frozen_accuracy_pasted"), reference=[sample("modelzoo_resnet")])
    assert diagnosis.findings[0].kind == "frozen-metric"
    assert "The reference's acc is not in this log" in diagnosis.notes[-1]


def test_a_target_gives_patterns_and_tolerance(tmp_path):
    target = saved(tmp_path / "target.yaml", TARGET)
    short = saved(tmp_path / "a.log", "it=50 L=2.0\nit=100 L=1.0\nA=0.88\n")
    dead = saved(tmp_path / "b.log", "it=10 L=2.0\n" + "".join(f"it={step} L=nan\n" for step in range(20, 90, 10)))
    status, (first, second) = answers("--target", target, short, dead)
    assert (first["format"], first["metrics"], first["stop_at"]) == ("custom", {"acc": [0.88]}, None)
    assert first["comparison"]["within_tolerance"] is False
    assert (status, second["findings"][0]["kind"]) == (1, "non-finite")
    assert second["notes"] == ["trial.log.metric matched no line."]


def test_the_suggested_patterns_are_a_whole_target_file(tmp_path):
    log = saved(tmp_path / "a.log", "it=1 L=9.0\nit=2 L=4.0\n")
    hint = command(log)[2]
    target = saved(tmp_path / "patterns.yaml", hint[hint.index("    trial:") :])
    status, (alone,) = answers(log, "--target", target)
    assert (status, alone["loss"], alone["comparison"]) == (0, [9, 4], None)
    for text in ("it=1 L=10.0\n", "epoch: 1 step: 1, loss is 10.0\n"):
        reference = saved(tmp_path / "gpu.log", text)
        assert autotune.diagnose(log, reference=reference, target=target).comparison.first_error == pytest.approx(0.1)


@pytest.mark.parametrize(("first", "later", "stop_at"), [(11.2, 87.3365, 500), (65504, 65504, 400), (90, 87.3, None)])
def test_a_loss_pinned_at_its_ceiling_has_exploded(tmp_path, first, later, stop_at):
    text = "".join(f"Iteration {step}, loss = {later if step else first}\n" for step in range(0, 900, 100))
    assert autotune.diagnose(saved(tmp_path / "a.log", text)).stop_at == stop_at


def test_a_known_format_with_nothing_to_judge_says_so(tmp_path):
    status, _, errors = command(saved(tmp_path / "a.log", "Epoch[0] Train-accuracy=0.2\nEpoch[0] Time cost=9.5\n"))
    assert status == 2
    assert "is in the mxnet format, but has no loss and no evaluation" in errors


def test_a_time_cost_is_not_taken_for_an_unread_loss():
    assert autotune.diagnose(sample("mxnet_module_no_loss")).notes == ("No loss was read.",)


def test_a_trainer_that_gave_up_has_no_rest_of_the_run_to_save():
    assert autotune.diagnose(sample("deepspeed_scale_at_minimum")).saving.unlogged_seconds is None


def test_the_summary_names_epochs_and_the_plot_leaves_out_skipped_steps():
    assert "Up to epoch 6 of 90" in words(sample("modelzoo_resnet"))[1]
    assert " 0 │" not in words(sample("megatron_skip_prints_zero"))[1]
    assert " 0 │" in words(sample("hf_zero_loss_hides_nan"))[1]


def test_bad_files_do_not_stop_the_others(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    unknown = saved(tmp_path / "unknown", "\x1b]0;title\x07[bold] it=1 L=0.5\n")
    logs = [saved(tmp_path / "empty", ""), tmp_path / "binary", tmp_path / "gone", unknown, sample("timm_healthy")]
    status, found = answers(*logs)
    assert status == 2
    assert [(answer["log"], bool(answer["error"])) for answer in found] == [(str(p), p != logs[-1]) for p in logs]
    status, output, errors = command(*logs)
    assert (status, errors.count("autotune: ")) == (2, 4)
    assert "[bold] it=1 L=0.5" in errors
    assert "\x1b" not in errors
    assert "(timm): no divergence" in output


def test_standard_input_and_the_python_function_agree():
    name = "hf_zero_loss_hides_nan"
    _, [answer] = answers("-", input=text_of(name).encode())
    assert answer == json.loads(autotune.diagnose(sample(name)).to_json()) | {"log": "-"}


def test_a_loss_that_was_not_recognised_is_pointed_out(tmp_path):
    text = "batch 5 L=0.5\n" * 3
    assert r"loss: 'L=(\S+)'" in autotune.diagnose(saved(tmp_path / "a.log", text + "val_acc 0.5\n")).notes[-1]


def start_following(path):
    arguments = [sys.executable, "-m", "autotune", "diagnose", "--json", "--follow", str(path)]
    return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize("piped", [False, True])
def test_follow_exits_1_while_the_job_is_still_writing(tmp_path, piped):
    text, path = text_of("mmengine_iter_nan").encode(), saved(tmp_path / "train.log", "")
    with start_following("-" if piped else path) as process, path.open("ab") as file:
        try:
            job = process.stdin if piped else file
            job.write(text)
            job.flush()
            assert process.wait(120) == 1
            assert (
                json.loads(process.stdout.read())["stop_at"] == autotune.diagnose(sample("mmengine_iter_nan")).stop_at
            )
        finally:
            process.kill()


def test_follow_warns_that_it_cannot_read_the_job_and_ends_on_ctrl_c(tmp_path):
    with start_following(saved(tmp_path / "train.log", "batch 5 L=0.5\n" * 3)) as process:
        try:
            assert b"No training loss was recognised" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()


def test_follow_exits_0_after_a_healthy_runs_last_step_whatever_an_earlier_attempt_did(tmp_path):
    attempts = "".join((CAPTURED / name).read_text() for name in ("overflow.log", "reference.log"))
    status, [answer] = answers("--follow", saved(tmp_path / "train.log", attempts))
    assert (status, answer["metrics"]["Top_1_Accuracy"][-1]) == (0, 62.1094)


def test_following_goes_on_through_growth_and_rotation(tmp_path):
    path = saved(tmp_path / "train.log", "one")
    chunks = follow_file(path, lambda quiet: False)
    assert next(chunks) == b"one"
    with path.open("a") as file:
        file.write("two")
    assert next(chunks) == b"two"
    saved(tmp_path / "new", "three, and longer").replace(path)
    assert [next(chunks), next(chunks)] == [b"\n", b"three, and longer"]
    chunks.close()


@given(
    st.sampled_from(NAMES),
    st.lists(
        st.tuples(st.integers(0, 500), st.sampled_from(["nan", "-inf", "0", "-1", "1e308", "1e-320"])), max_size=40
    ),
    st.booleans(),
)
def test_no_number_in_a_log_or_its_reference_breaks_the_answer(tmp_path, name, edits, is_reference):
    parts = re.split(r"(\d+\.\d+)", text_of(name))
    for place, number in edits:
        parts[place % (len(parts) // 2) * 2 + 1] = number
    logs = [saved(tmp_path / "a.log", "".join(parts)), sample(name)]
    arguments = [logs[0], logs[0], "--reference", logs[0 if is_reference else 1]]
    assert command(*arguments)[0] == answers(*arguments)[0] < 2
