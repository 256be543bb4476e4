import pytest

from autotune.core.errors import BrokenSetupError
from autotune.core.layout import RunFolder
from autotune.core.recipe import Recipe
from autotune.core.trial import Ending, Fault, Outcome, Plan, Purpose, Trial
from autotune.driver import health
from tests.support.toy import CURED, Toy


def test_the_same_crash_twice_on_one_seed_is_the_recipes_failure(tmp_path):
    toy = Toy(tmp_path, step="step == 5 and config['seed'] == 3 and config['loss_scale'] == 1024 and 1 / 0")
    toy.replace(toy.script, "== 1024, 40", "> 1, 40")
    assert toy.answer()[0] in ("not-recovered", "inconclusive")
    assert [entry["seed"] for entry in toy.journal("start")].count(3) == 2
    assert toy.edit({"search.loss_scale": [1, 128, 1024]}).answer() == ("recovered", {"loss_scale": 128})


def test_a_recipe_that_hangs_twice_has_failed(tmp_path):
    toy = Toy(tmp_path, step="step == 3 and not good and time.sleep(900)").edit({"trial.hang_minutes": 0.03})
    assert toy.answer() == CURED
    assert [entry["loss_scale"] for entry in toy.journal("start")].count(1) == 2


def test_a_recipe_that_trained_and_now_cannot_start_is_a_broken_setup(tmp_path):
    toy = Toy(tmp_path, before="os.path.exists('gone') and sys.exit('no data')", after="good and os.mkdir('gone')")
    assert toy.answer()[0] == 3


def test_a_verdict_needs_a_trial_of_ours(tmp_path):
    tried = [{"recipe": {"loss_scale": scale}, "value": 70} for scale in (1, 1024)]
    toy = Toy(tmp_path, before="sys.exit('no data')").edit({"tried": tried})
    assert toy.answer()[0] == 3


def test_machine_faults_end_the_study_at_every_fifth_attempt(tmp_path):
    plan, lost = Plan(Recipe({}), 1, Purpose.BASELINE, ""), Outcome(Ending.INFRASTRUCTURE, fault=Fault.LOST)
    trials = tuple(Trial(number, plan, lost) for number in range(10))
    for count in (1, 4, 6, 9):
        assert health.require_working_machines(trials[0], trials[:count], None, RunFolder(tmp_path)) is None
    for count in (5, 10):
        with pytest.raises(BrokenSetupError, match="5 times"):
            health.require_working_machines(trials[0], trials[:count], None, RunFolder(tmp_path))
