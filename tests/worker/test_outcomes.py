"""What real commands do, and the outcome that each gets."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest

from autotune.core.events import LogPatterns
from autotune.core.findings import NON_FINITE
from autotune.core.serialize import from_json
from autotune.core.spec import Request
from autotune.core.trial import Ending, Fault, Outcome
from autotune.worker import watchdog
from autotune.worker.outcomes import combine
from tests.worker.support import PATTERNS, PLAN, changed, run, spec_for, working_in

BACKGROUND = "if os.fork(): sys.exit(0)"


def test_a_finished_trial_is_scored_costed_and_recorded(tmp_path):
    spec, news = spec_for(tmp_path, "train(pause=0.01)", request=Request({"NPU": 2})), []
    outcome = run(spec, news=news, node=str(tmp_path))
    assert (outcome.ending, outcome.metric, outcome.unmatched, outcome.log_tail) == (Ending.FINISHED, 0.9, (), "")
    assert (outcome.cost.steps, outcome.cost.devices, outcome.nodes) == (20, 2, (str(tmp_path),))
    assert outcome.cost.seconds >= 0.2
    assert [point for progress in news for point in progress.loss] == list(outcome.curve.loss)
    assert len(outcome.curve.loss) == 20
    assert from_json(Outcome, (spec.launch.folder / "outcome.json").read_text()) == outcome


@pytest.mark.parametrize(
    ("code", "ending", "fault", "words"),
    [
        ("train(5, None); print('step 6 loss nan'); sys.exit(1)", Ending.DIVERGED, None, "6"),
        ("train(5, None); raise ValueError('Loss is NaN, stopping')", Ending.DIVERGED, None, "Loss is NaN"),
        ("train(5, None); print('Loss is nan, stopping training')", Ending.DIVERGED, None, "Loss is nan"),
        ("train(5, None); raise KeyError('lr')", Ending.INVALID, Fault.CRASH, "KeyError: 'lr'"),
        ("train(); sys.exit(3)", Ending.INVALID, Fault.CRASH, "status 3"),
        ("train(8)", Ending.INVALID, Fault.CRASH, "step 8 of 20"),
        ("train(8); print('RuntimeError: NPU out of memory')", Ending.INVALID, Fault.OUT_OF_MEMORY, "NPU"),
        ("print('Traceback (most recent call last):\\nKeyError: 1')", Ending.INVALID, Fault.CRASH, "before any step"),
        ("raise ValueError('needs drop_overflow_update')", Ending.INVALID, Fault.REFUSED, "drop_overflow_update"),
        ("train(5); os.kill(os.getpid(), 9)", Ending.INFRASTRUCTURE, Fault.LOST, "signal 9"),
        ("train(5); os.kill(os.getpid(), 11)", Ending.INVALID, Fault.CRASH, "signal 11"),
        ("import mindsproe", Ending.INFRASTRUCTURE, Fault.SETUP, "mindsproe"),
        (f"{BACKGROUND}\ntime.sleep(300)", Ending.INFRASTRUCTURE, Fault.SETUP, "wait: all"),
    ],
)
def test_a_run_that_did_not_finish_is_never_scored(tmp_path, code, ending, fault, words):
    outcome = run(spec_for(tmp_path, code, refusals=("ValueError: needs",)))
    assert (outcome.ending, outcome.fault, outcome.metric) == (ending, fault, None)
    assert words in outcome.reason
    assert not working_in(tmp_path)


def test_a_launcher_that_returns_is_caught_when_the_length_is_unknown(tmp_path):
    outcome = run(spec_for(tmp_path, "train(5)", BACKGROUND, "train(10**6, first=6, pause=0.01)", steps=None))
    assert (outcome.fault, outcome.metric) == (Fault.SETUP, None)


@pytest.mark.parametrize(
    ("field", "words"), [("argv", "'no-such-trainer': No such file"), ("workdir", "nowhere': No such file")]
)
def test_a_command_that_cannot_start_is_a_broken_setup(tmp_path, field, words):
    broken = {"argv": ("no-such-trainer",), "workdir": tmp_path / "nowhere"}[field]
    outcome = run(spec_for(tmp_path, "train()", **{field: broken}))
    assert (outcome.ending, outcome.fault) == (Ending.INFRASTRUCTURE, Fault.SETUP)
    assert words in outcome.detail


def test_a_sparse_log_and_a_log_without_steps_are_not_short(tmp_path):
    sparse = "print('step 8 loss 1.0\\nstep 16 loss 0.5\\naccuracy 0.9')"
    assert run(spec_for(tmp_path, sparse)).metric == 0.9
    stepless = "print('loss 1.0\\nloss 0.5\\naccuracy 0.9')"
    assert run(spec_for(tmp_path, stepless, steps=2000, patterns=replace(PATTERNS, step=None))).metric == 0.9


def test_steps_that_count_from_zero_are_not_short(tmp_path):
    code = "[print(f'step {step} loss {9 - step}') for step in range(5)]; print('accuracy 0.9')"
    assert run(spec_for(tmp_path, code, steps=5)).metric == 0.9


def test_a_crash_that_a_pipe_hides_is_caught_but_noise_at_shutdown_is_none(tmp_path):
    crashing = spec_for(tmp_path, "train(5); raise KeyError('x')", steps=None)
    outcome = run(changed(crashing, argv=("sh", "-c", '"$@" 2>&1 | cat', "sh", *crashing.launch.argv)))
    assert (outcome.fault, outcome.metric) == (Fault.CRASH, None)
    noisy = "train()\nclass Loader:\n    def __del__(self): raise KeyError\nloader = Loader()"
    assert run(spec_for(tmp_path, noisy, steps=None)).metric == 0.9


def test_the_kit_needs_no_steps(tmp_path):
    code = "import autotune_kit as kit; [kit.report(loss=1 / line) for line in (1, 2, 3)]; kit.report(metric=0.9)"
    outcome = run(spec_for(tmp_path, code))
    assert (outcome.metric, [step for step, _ in outcome.curve.loss], outcome.unmatched) == (0.9, [1, 2, 3], ())


def test_a_pattern_that_never_matches_is_named(tmp_path):
    outcome = run(spec_for(tmp_path, "train()", patterns=replace(PATTERNS, metric=r"top1 (\S+)")))
    assert (outcome.ending, outcome.metric, outcome.unmatched) == (Ending.FINISHED, None, ("metric",))
    assert outcome.log_tail.endswith("accuracy 0.9")


def test_a_stop_is_judged_alike_whether_or_not_the_trainer_has_exited(tmp_path):
    code = "train(5, None); [print(f'step {step} loss nan') for step in range(6, 21)]; print('accuracy 0.9')"
    exited, running = run(spec_for(tmp_path, code)), run(spec_for(tmp_path, code, "time.sleep(300)"))
    assert exited.ending is running.ending is Ending.DIVERGED
    assert (exited.findings, exited.curve.last_step) == (running.findings, running.curve.last_step)
    assert (exited.findings[0].kind, exited.metric) == (NON_FINITE, None)
    assert math.isnan(exited.curve.loss[-1][1])


def test_until_cuts_a_run_short_unless_that_is_its_last_step(tmp_path):
    short = run(spec_for(tmp_path, "train(); time.sleep(300)", plan=replace(PLAN, until=8)))
    assert (short.ending, short.metric, short.curve.last_step) == (Ending.CUT_SHORT, None, 8)
    assert run(spec_for(tmp_path, "train()", plan=replace(PLAN, until=20))).metric == 0.9


def test_a_run_from_a_checkpoint_never_passes_and_pays_for_its_own_steps_only(tmp_path):
    outcome = run(spec_for(tmp_path, "train(first=13)", plan=replace(PLAN, from_checkpoint=True)))
    assert (outcome.ending, outcome.metric, outcome.cost.steps) == (Ending.CUT_SHORT, None, 8)


def test_the_kit_outranks_the_console(tmp_path):
    code = """
        import json, autotune_kit
        print("step 1 loss 99")
        for step in range(1, 21):
            autotune_kit.report(step=step, loss=1 / step)
            print(f"step {step} loss nan")
        autotune_kit.report(metric=0.75)
        with open(os.environ["AUTOTUNE_EVENTS"], "a") as events:
            for score in (1, 2):
                print(json.dumps({"probe": {"ranking": [{"name": "loss", "score": score}]}}), file=events)
    """
    outcome = run(spec_for(tmp_path, code, patterns=replace(PATTERNS, metric=None)))
    assert (outcome.ending, outcome.curve.loss[0], outcome.curve.metric) == (Ending.FINISHED, (1, 1), ((20, 0.75),))
    assert outcome.probe.ranking[0].score == 2


def test_a_known_format_needs_no_pattern_and_bytes_need_not_be_text(tmp_path):
    code = """
        sys.stdout.buffer.write(b"\\xff\\xfe \\x00 \\xe6\\x8d\\x9f\\r\\n")
        for step in range(1, 21):
            print(f"epoch: 1 step: {step}, loss is {1 / step}", end="\\r\\n")
        print("Eval result: epoch 1, metrics: {'accuracy': 0.91}", end="")
    """
    outcome = run(spec_for(tmp_path, code, patterns=LogPatterns()))
    assert (outcome.metric, outcome.cost.steps) == (0.91, 20)


def test_silence_past_the_limit_is_a_hang(tmp_path):
    outcome = run(spec_for(tmp_path, "time.sleep(300)", hang_minutes=0.005))
    assert (outcome.ending, outcome.fault) == (Ending.INFRASTRUCTURE, Fault.HANG)


def test_the_cause_is_found_in_a_ranks_own_log(tmp_path):
    code = """
        os.mkdir(sys.argv[1])
        open(sys.argv[1] + "/worker_5.log", "w").write("RuntimeError: HBM MULTI BIT ECC ERROR, error code is 507054")
        raise RuntimeError("EI0002: the wait execution of the Notify register times out")
    """
    outcome = run(spec_for(tmp_path, code, args=["{out}/msrun"]))
    assert (outcome.ending, outcome.fault) == (Ending.INFRASTRUCTURE, Fault.HARDWARE)


def test_ranks_in_the_background_are_awaited_and_read_from_their_files(tmp_path):
    code = f"""
        {BACKGROUND}
        rank = 0 if os.fork() else 1
        log = open(f"rank{{rank}}.log", "w")
        if rank:
            train(pause=0.01, file=log)
        else:  # a pipeline's first stage
            log.writelines(f"step {{step}} loss 0.0\\n" for step in range(1, 21))
    """
    (tmp_path / "rank1.log").write_text("step 1 loss nan\n" * 50)
    (tmp_path / "rank7.log").write_text("step 500 loss 0.1\naccuracy 0.1\n")
    spec = spec_for(tmp_path, code, wait_for_all=True, log_files=("rank*.log",))
    outcome = run(spec)
    assert (outcome.ending, outcome.metric) == (Ending.FINISHED, 0.9)
    assert outcome.curve.loss == tuple((step, round(2 / step**0.5, 4)) for step in range(1, 21))
    assert "step 20 loss 0.4472" in (spec.launch.folder / "train.log").read_text()


def test_the_peers_of_a_dead_background_rank_are_not_left_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_RANK_DIED_SECONDS", 0)
    monkeypatch.setattr(watchdog, "_PAUSES", 0)
    code = """
        launcher = os.getpid()
        for rank in (0, 1):
            if not os.fork():
                while os.getppid() == launcher or not rank:
                    time.sleep(0.01)
                raise RuntimeError("NPU out of memory")
    """
    assert run(spec_for(tmp_path, code, wait_for_all=True)).fault is Fault.OUT_OF_MEMORY
    assert not working_in(tmp_path)


def test_a_rank_that_dies_in_the_background_fails_the_trial(tmp_path):
    orphaned = "while os.getppid() == launcher: time.sleep(0.01)"
    code = ("launcher = os.getpid()", BACKGROUND, orphaned, "train(5); os.kill(os.getpid(), 9)")
    outcome = run(spec_for(tmp_path, *code, wait_for_all=True, steps=None))
    assert (outcome.fault, outcome.metric) == (Fault.LOST, None)


@pytest.mark.parametrize(
    ("first", "last", "ending", "fault", "metric"),
    [
        ("", "train()", Ending.FINISHED, None, 0.9),
        (f"{BACKGROUND}\ntime.sleep(300)", "", Ending.INFRASTRUCTURE, Fault.SETUP, None),
        (f"{BACKGROUND}\ntime.sleep(300)", "train()", Ending.FINISHED, None, 0.9),
        ("", "train(5)", Ending.INVALID, Fault.CRASH, None),
        ("sys.exit(1)", "train(5, None); print('step 6 loss nan'); sys.exit(1)", Ending.DIVERGED, None, None),
        ("sys.exit('EI0002')", "sys.exit('NPU out of memory')", Ending.INVALID, Fault.OUT_OF_MEMORY, None),
        ("os.kill(os.getpid(), 9)", "train(); sys.exit(1)", Ending.INFRASTRUCTURE, Fault.LOST, None),
    ],
)
def test_two_nodes_make_one_outcome_when_only_the_last_prints_the_loss(tmp_path, first, last, ending, fault, metric):
    code = f"exec({[first, last]!r}[int(sys.argv[1])])"
    spec = spec_for(tmp_path, code, args=["{node_rank}"], request=Request({"NPU": 8}, nodes=2))
    outcome = combine(spec, [run(spec, node=f"{tmp_path}{rank}", node_rank=rank, port=20032) for rank in (0, 1)])
    assert (outcome.ending, outcome.fault, outcome.metric, outcome.cost.devices) == (ending, fault, metric, 16)
    assert sorted(path.name for path in spec.launch.folder.glob("*.*")) == [
        "command.node1.sh",
        "command.sh",
        "train.log",
        "train.node1.log",
    ]


def test_a_full_disk_is_no_fault_of_the_recipe(tmp_path):
    code = """
import pathlib, sys
from tests.worker.support import changed, run, spec_for
spec = spec_for(pathlib.Path(sys.argv[1]).parent, "while True: print('x' * 999)")
for name in ("fills the disk", "finds it full"):
    print(run(changed(spec, folder=pathlib.Path(sys.argv[1], name))).fault.value)
"""
    small = tmp_path / "small"
    small.mkdir()
    mount = 'mount -t tmpfs -o size=128k tmpfs "$0" && exec "$@" "$0"'
    printed = subprocess.check_output(
        ["unshare", "-rm", "sh", "-c", mount, small, sys.executable, "-c", code], text=True
    )
    assert printed.split() == ["disk-full", "disk-full"]


@pytest.mark.parametrize(
    ("last_words", "may_stop_early", "steps", "reason"),
    [
        ("Epoch 8: early stopping", False, None, ""),
        ("Monitored metric acc did not improve in the last 3 records. Signaling Trainer to stop.", False, None, ""),
        ("done", True, None, ""),
        ("EarlyStopping counter: 1 out of 7, early stopping: True", False, None, "accept: [early-stop]"),
        ("Epoch 8: early stopping", False, 50, "leave `trial.steps` out"),
        ("step 9/50 loss 0.1", True, None, "step 9 of 50"),
        ("OSError: the data is gone", True, None, "the data is gone"),
    ],
)
def test_early_stopping_is_told_from_a_swallowed_error(tmp_path, last_words, may_stop_early, steps, reason):
    code = f"for s in range(1, 9): print(f'step {{s}}/50 loss {{1 / s}}')\nprint('accuracy 0.9')\nprint({last_words!r})"
    spec = spec_for(tmp_path, code, steps=steps, patterns=LogPatterns())
    outcome = run(replace(spec, reference=replace(spec.reference, may_stop_early=may_stop_early)))
    assert outcome.metric == (None if reason else 0.9)
    assert reason in outcome.reason
