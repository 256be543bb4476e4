"""The parts that need no process: masking, following files, sorting failures and telling a hang."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.trial import Fault
from autotune.worker.failures import classify_exit, lines_of, nan_message
from autotune.worker.supervisor import Masker
from autotune.worker.tails import Tail
from autotune.worker.watchdog import Watchdog

MINUTE, HOUR = 60, 3600


@given(st.lists(st.sampled_from([b"secret", b"secret-longer", b"sec", b"s", b" ", b"\n", b"ret"])), st.integers(1, 20))
def test_masking_does_not_depend_on_where_the_stream_is_cut(words, size):
    text, masker = b"".join(words), Masker([b"secret", b"secret-longer"])
    masked = b"".join(masker.feed(text[start : start + size]) for start in range(0, len(text), size)) + masker.close()
    assert masked == text.replace(b"secret-longer", b"***").replace(b"secret", b"***")


def test_a_tail_skips_an_earlier_runs_text_and_notices_a_new_file(tmp_path):
    path = tmp_path / "rank.log"
    path.write_bytes(b"old\n")
    tail = Tail(path, skip_present=True)
    assert tail.read() == b""
    for content, new in [(b"old\nmore\n", b"more\n"), (b"a longer new file\n",) * 2, (b"short\n",) * 2]:
        path.write_bytes(content)
        assert (tail.read(), tail.read(final=True)) == (new, b"")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB", Fault.OUT_OF_MEMORY),
        ("EL0004: Failed to allocate memory.\nEI0002: wait timed out", Fault.OUT_OF_MEMORY),
        ("aclrtMalloc failed, ret[207001]", Fault.OUT_OF_MEMORY),
        ("EJ0001: Failed to initialize the HCCP process.", Fault.BUSY),
        ("OSError: [Errno 98] Address already in use", Fault.BUSY),
        ("RuntimeError: ACL stream synchronize failed, error code:507053", Fault.HARDWARE),
        ("RuntimeError: call failed, error code is 107001", Fault.SETUP),
        ("RuntimeError: EI0006: Getting socket times out.", Fault.HANG),
        ("[rank1]: KeyError: 'x'\n[rank0]: RuntimeError: EI0002 timed out", Fault.CRASH),
        ("EZ9999: Inner Error, error code is 507015", Fault.CRASH),
        ("step 507053 loss 0.207001 pid 107001\nKeyError: 'x'", Fault.CRASH),
        ("OSError: [Errno 28] No space left on device", Fault.DISK_FULL),
        ("Worker process 7 exit with exception. Error code: -9.\nRuntimeError: a peer has gone", Fault.LOST),
        ("Worker process 7 exit with exception. Error code: -11.", Fault.CRASH),
        ("failed (exitcode: 1) local_rank: 1\ntraceback : Signal 15 (SIGTERM) received by PID 7", Fault.CRASH),
        ("prterun noticed that process rank 1 exited on signal 9 (Killed).", Fault.LOST),
    ],
)
def test_failures_are_sorted_by_their_cause(text, fault):
    assert classify_exit(1, lines_of(text), trained=False).fault is fault


def test_the_rank_that_failed_is_quoted_and_not_the_schedulers_echo():
    lines = ["KeyError: 'x'", "RuntimeError: The total number of timed out node is 1. Timed out node list is: {1}"]
    assert classify_exit(1, lines, trained=True).line.endswith("KeyError: 'x'")


def test_a_compilers_exception_is_the_reason_and_not_the_advice_below_it():
    lines = ["torch._dynamo.exc.Unsupported: torch.* op returned non-Tensor", "Set TORCHDYNAMO_VERBOSE=1 for more"]
    assert classify_exit(1, lines, trained=False).line.endswith("non-Tensor")


def test_a_warning_that_the_run_got_over_is_no_cause():
    lines = ["[W] bind: Address already in use", "step 5 loss 1.0", "KeyError: 'x'"]
    assert classify_exit(1, lines, trained=True).line.endswith("KeyError: 'x'")


@pytest.mark.parametrize(
    ("line", "complains"),
    [
        ("ValueError: loss is nan", True),
        ("[rank3]: RuntimeError: NaN detected in loss", True),
        ("FloatingPointError: Loss became infinite or NaN at iteration=12!", True),
        ("AssertionError: non-finite loss at step 40", True),
        ("Training diverged, exiting", True),
        ("lm loss: 1.0E+01 | loss scale: 1024 | number of nan iterations:   0 |", False),
        ("check_for_nan_in_loss_and_grad .... True", False),
        ("grad_norm: nan loss: 0.52", False),
        ("grad_norm inf loss 0.52", False),
        ("loss is 0.25, best is inf", False),
        ("ImportError: the loss is information that this script lacks", False),
    ],
)
def test_a_complaint_about_the_loss_is_told_from_a_label(line, complains):
    assert (nan_message([line]) is not None) is complains


def hang_time(pace, since, cores):
    return next(
        (now - since for now in range(since, 48 * HOUR, 10) if pace.hangs(now, lambda now=now: now * cores)), None
    )


def test_compilation_is_no_hang_and_idle_silence_is():
    assert hang_time(Watchdog(0, hang_minutes=None, alone=True), 0, cores=1) == pytest.approx(12 * HOUR, abs=MINUTE)
    assert hang_time(Watchdog(0, hang_minutes=None, alone=True), 0, cores=0) == pytest.approx(30 * MINUTE, abs=MINUTE)


@pytest.mark.parametrize(("pause", "cores", "limit"), [(10, 0, 30 * MINUTE), (10, 8, 2 * HOUR), (HOUR, 0, 5 * HOUR)])
def test_a_hang_is_judged_by_the_runs_own_pace(pause, cores, limit):
    pace = Watchdog(0, hang_minutes=None, alone=True)
    for line in (1, 2, 3, 4):
        pace.hear(line * pause, line * 100)
    assert pace.step_seconds == pause / 100
    assert hang_time(pace, 4 * pause, cores) == pytest.approx(limit, abs=MINUTE)


def test_a_node_that_prints_no_loss_hangs_only_when_idle():
    assert hang_time(Watchdog(0, hang_minutes=5, alone=False), 0, cores=1) is None
    assert hang_time(Watchdog(0, hang_minutes=5, alone=False), 0, cores=0) == pytest.approx(5 * MINUTE, abs=MINUTE)


def test_a_typical_step_leaves_out_start_up_and_evaluation():
    pace = Watchdog(0, hang_minutes=None, alone=True)
    for now, step in [(600, 1), (602, 2), (604, 3), (700, 4), (702, 5)]:
        pace.hear(now, step)
    assert pace.step_seconds == 2


def test_lines_read_in_a_burst_give_no_step_time():
    pace = Watchdog(0, hang_minutes=None, alone=True)
    for step in range(1, 33):
        pace.hear(5 + step / 10_000, step)
    assert pace.step_seconds is None


def test_steps_are_timed_by_the_trainers_own_clock_where_there_is_one():
    pace = Watchdog(0, hang_minutes=None, alone=True)
    for step in range(1, 6):
        pace.hear(3.0 * step, step, trainers_time=1000 + 0.25 * step)
    assert pace.step_seconds == 0.25
