import math
import pickle

import optuna
import pytest

from autotune.study.pruner import DivergencePruner
from tests.divergence.runs import falling

FALLING = [falling(i / 40) for i in range(40)]
RISING = FALLING[:15] + [0.4 * 1.3**i for i in range(1, 26)]


def pruned_at(values, direction="minimize", study=None, **options):
    study = study or optuna.create_study(direction=direction, pruner=DivergencePruner(**options))
    trial = study.ask()
    for step, value in enumerate(values):
        trial.report(value, step)
        if trial.should_prune():
            return step
    return None


def test_a_good_start_that_rises_is_pruned_in_the_very_first_trial():
    assert 15 < pruned_at(RISING) < 25
    assert pruned_at(FALLING) is None
    assert pruned_at([*FALLING[:20], 500, *FALLING[21:]]) is None


def test_nan_prunes_at_once_unless_steps_may_be_skipped():
    isolated = [*FALLING[:5], math.nan, *FALLING[6:]]
    assert pruned_at(isolated) == 5
    assert pruned_at(isolated, skipped_steps=True) is None
    assert pruned_at(FALLING[:5] + [math.nan] * 5, skipped_steps=True) == 7


def test_an_error_rate_may_reach_zero():
    assert pruned_at([0.5, 0.3, 0.1] + [0.0] * 20) is None
    assert pruned_at([0.0] * 3 + [0.001] * 20) is None


def test_a_maximising_study_is_read_the_other_way():
    accuracy = [1 - loss / 2.5 for loss in FALLING]
    assert pruned_at(accuracy, "maximize") is None
    assert pruned_at([0.0, 0.0, *accuracy], "maximize") is None
    assert 20 < pruned_at(accuracy[:20] + [0.1] * 20, "maximize") < 24
    assert 15 < pruned_at([-loss for loss in RISING], "maximize") < 25


def test_a_maximising_study_may_report_a_loss():
    study = optuna.create_study(direction="maximize", pruner=DivergencePruner(direction="minimize"))
    assert pruned_at(FALLING, study=study) is None
    assert pruned_at(RISING, study=study) == pruned_at(RISING)


def test_a_flat_curve_is_pruned_once_the_length_is_known():
    assert pruned_at([2.3] * 40) is None
    assert pruned_at([2.3] * 40, steps=40) == 10


def test_trials_side_by_side_do_not_mix_and_the_reason_can_be_read_later():
    study = optuna.create_study(pruner=DivergencePruner())
    good, bad = study.ask(), study.ask()
    assert not good.should_prune()
    for step, (low, high) in enumerate(zip(FALLING, RISING, strict=True)):
        good.report(low, step)
        bad.report(high, step)
        assert not good.should_prune()
        bad.should_prune()
    reason = study.pruner.reason(study, study.trials[1])
    assert reason.startswith("The loss rose from")
    assert DivergencePruner().reason(study, study.trials[1]) == reason
    assert pickle.loads(pickle.dumps(study.pruner)).reason(study, study.trials[1]) == reason


def test_steps_reported_out_of_order_are_read_in_order():
    trial = optuna.create_study(pruner=DivergencePruner()).ask()
    for step in reversed(range(40)):
        trial.report(RISING[step], step)
        verdict = trial.should_prune()
    assert verdict


@pytest.mark.parametrize("options", [{"steps": 0}, {"direction": "up"}])
def test_mistaken_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DivergencePruner(**options)
