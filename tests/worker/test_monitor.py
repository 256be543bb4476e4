"""Which of a trial's two accounts counts: the log's or the process's."""

import json

from autotune.core.events import LogPatterns
from autotune.core.recipe import Recipe
from autotune.core.trial import Ending
from autotune.worker.monitor import TrialMonitor
from tests.worker.support import changed, spec_for

EXPLODING = [2.0] * 10 + [10.0**power for power in range(2, 12)]


def monitor_of(tmp_path):
    return TrialMonitor(changed(spec_for(tmp_path, "", attach=Recipe({})), patterns=LogPatterns(), steps=None))


def look(monitor, losses, log=""):
    monitor.feed_kit("".join(json.dumps({"step": n, "loss": loss}) + "\n" for n, loss in enumerate(losses, 1)))
    monitor.feed("console", log)


def test_a_range_test_that_the_log_shows_is_no_explosion_in_the_process(tmp_path):
    monitor = monitor_of(tmp_path)
    look(monitor, EXPLODING, "".join(f"step {n} lr {2**n / 1e6} loss {loss}\n" for n, loss in enumerate(EXPLODING, 1)))
    assert monitor.stop is None
    look(monitor, [], "step 1 lr 0.01 loss 2.1\nstep 2 lr 0.01 loss 1.5\n")
    monitor.close(exited_cleanly=True)
    assert (monitor.stop, monitor.curve.loss) == (None, ((1, 2.1), (2, 1.5)))


def test_a_stop_stands_whatever_the_other_source_says_while_the_trial_is_being_ended(tmp_path):
    monitor = monitor_of(tmp_path)
    look(monitor, [], "".join(f"step {n}00 loss nan\n" for n in range(1, 4)))
    look(monitor, [2.0, 1.0])
    monitor.close(exited_cleanly=False)
    assert (monitor.stop, monitor.findings[0].kind) == (Ending.DIVERGED, "non-finite")
