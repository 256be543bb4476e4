import sys
from dataclasses import replace

import pytest

from autotune.core.attach import AttachReport, InForce, Observed
from autotune.core.curve import Curve
from autotune.core.events import LogPatterns
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.spec import ReplaySpec, Request
from autotune.core.trial import Ending, Outcome
from autotune.worker.outcomes import combine
from tests.support.attached import scripted
from tests.worker.support import PATTERNS, changed, run, spec_for

PINNED = Recipe({"fp32_ops": ["attention"]})
REFERENCE = Reference("acc", "max", (0.9,), 0.01)
# As the script prints it: a tenth of the loss that attach sees, at every tenth step.
LOGGED = replace(REFERENCE, curves=(Curve(tuple((n, (0.3 + 2 * 0.9**n) / 10) for n in range(10, 61, 10))),))


def trial(folder, reference=REFERENCE, attach=PINNED, **options):
    patterns = replace(PATTERNS, metric=r"acc (\S+)")
    return spec_for(
        folder, argv=tuple(scripted(**options)), attach=attach, reference=reference, patterns=patterns, steps=60
    )


def test_the_curve_comes_from_the_process_and_the_metric_from_the_log(tmp_path):
    outcome = run(trial(tmp_path, prints=0.1))
    assert [step for step, _ in outcome.curve.loss] == list(range(1, 61))
    assert outcome.metric == pytest.approx(0.9, abs=0.01)


def test_beside_a_references_log_the_printed_loss_is_the_curve(tmp_path):
    outcome = run(trial(tmp_path, LOGGED, prints=0.1, pace=0.002))
    assert dict(outcome.curve.loss) == pytest.approx(dict(LOGGED.curves[0].loss), rel=0.1)
    assert dict(outcome.curve.overflows) == dict.fromkeys(range(10, 61, 10), 5)


def test_a_log_with_no_loss_leaves_the_curve_to_the_process(tmp_path):
    outcome = run(trial(tmp_path, LOGGED, Recipe({}), steps=10**6, pace=0.001))
    assert (outcome.ending, outcome.findings[0].kind) == (Ending.DIVERGED, "non-finite")


@pytest.mark.parametrize(
    ("options", "ending", "length"),
    [
        ({"announces": 60}, Ending.FINISHED, 60),
        ({"announces": 240, "accumulates": 4}, Ending.FINISHED, 60),
        ({"announces": 100, "steps": 65}, Ending.INVALID, 100),
        ({"announces": 400, "accumulates": 4}, Ending.INVALID, 100),
        ({"announces": 100, "attach": Recipe({})}, Ending.DIVERGED, 100),
    ],
)
def test_the_length_that_the_log_announces_holds_in_updates(tmp_path, options, ending, length):
    spec = trial(tmp_path, prints=1, **options)
    outcome = run(changed(spec, steps=None, patterns=LogPatterns()))
    assert (outcome.ending, outcome.curve.steps) == (ending, length)


def test_a_detached_run_counts_only_if_it_changes_nothing(tmp_path):
    changed = run(trial(tmp_path, detaches=5, steps=10**6, pace=0.001))
    assert changed.ending is Ending.INVALID
    assert changed.detail == "fp32_ops did not take effect: attach failed with KeyError() at hooks.py:1"
    plain = run(trial(tmp_path, attach=Recipe({"seed": 1}), detaches=5, prints=1))
    assert (plain.ending, plain.curve.last_step >= 10) == (Ending.DIVERGED, True)


@pytest.mark.parametrize(
    ("other", "ending"),
    [
        (AttachReport(started=True), Ending.FINISHED),
        (AttachReport(started=True, detached="KeyError()"), Ending.INVALID),
        (AttachReport(), Ending.INFRASTRUCTURE),
    ],
)
def test_every_node_must_be_attached_though_one_reports(tmp_path, other, ending):
    reporting = AttachReport(True, "torch", Observed("torch", Recipe({})), InForce(step=2))
    spec = changed(trial(tmp_path), request=Request(nodes=2))
    assert combine(spec, [Outcome(Ending.FINISHED, attach=report) for report in (other, reporting)]).ending is ending


def test_a_card_is_numbered_as_its_mask_leaves_it(tmp_path):
    code = "print(*(os.environ.get(name) for name in ('DEVICE_ID', 'RANK_SIZE', 'RANK_TABLE_FILE')))"
    outer = {"DEVICE_ID": "5", "RANK_SIZE": "8", "RANK_TABLE_FILE": "/ranks.json"}
    for cards, seen in (((5,), "0 None None\n"), ((4, 5), "None None None\n")):
        spec = spec_for(tmp_path, code, request=Request({"NPU": len(cards)}))
        run(spec, cards=cards, environ=outer)
        assert (spec.launch.folder / "train.log").read_text() == seen


@pytest.mark.parametrize(
    ("code", "ending", "detail"),
    [
        ("open(os.environ['AUTOTUNE_EVENTS'], 'a').write('{\"replay\": {}}\\n'); time.sleep(300)", Ending.FINISHED, ""),
        ("train(); time.sleep(300)", Ending.FINISHED, ""),
        ("print('a node that reports nothing')", Ending.FINISHED, ""),
        ("raise KeyError(os.environ['AUTOTUNE_ATTACH'])", Ending.INVALID, '{"mode": "replay"}'),
    ],
    ids=["replayed", "training where attach does not see it", "silent", "crashed"],
)
def test_a_comparison_ends_once_it_has_nothing_more_to_give(tmp_path, code, ending, detail):
    spec = spec_for(tmp_path, code)
    launch = replace(spec.launch, argv=(sys.executable, spec.launch.argv[-1]))  # Attach cannot get into `python -S`.
    outcome = run(ReplaySpec(launch, spec.stop, {"mode": "replay"}))
    assert (outcome.ending, detail in outcome.detail) == (ending, True)
