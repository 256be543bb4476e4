"""A ModelZoo config keeps keys that its script does not use."""

from dataclasses import replace

import pytest

from tests.stacks.jobs import edits_for, job_of

BY_SCHEDULE = """
if config.lr_scheduler == "step":
    lr = steps(config.lr_init, config.lr_max)
elif config.lr_scheduler in ("cosine_annealing", "exponential"):
    lr = cosine(config.lr)
"""
KEYS = {"model_name": "net", "lr_max": 0.1, "lr_init": 0.01, "base_lr": 0.02, "random_seed": 1, "warmup_epochs": 1}


@pytest.fixture
def make(tmp_path):
    def make(script, library="", **keys):
        (tmp_path / "src").mkdir()
        (tmp_path / "train.py").write_text(f"load(config.batch_size)\n{script}")
        (tmp_path / "src" / "schedule.py").write_text(library)
        return job_of(tmp_path, "modelzoo", "modelzoo.yaml", **KEYS | keys)

    return make


@pytest.mark.parametrize(
    ("script", "library", "keys", "key"),
    [
        ("steps(config.lr_init, config.lr_max)  # config.lr", "", {}, "lr_max"),
        (BY_SCHEDULE, "", {"net_name": "resnet101"}, "lr"),
        ("print(optimizer.learning_rate)", "def schedule(cfg):\n    return cfg['base_lr']", {}, "base_lr"),
    ],
)
def test_the_lr_goes_to_the_key_that_this_job_reads(make, script, library, keys, key):
    assert edits_for(*make(script, library, **keys), lr=0.007).keys == {key: 0.007}


@pytest.mark.parametrize(
    ("script", "knob", "reason"),
    [
        (BY_SCHEDULE, "lr", "trial.knobs.lr"),
        ("config.lr = 0.1\nf(config.lr)", "lr", "does not read"),
        ("set_seed(1)", "seed", "does not read the config's random_seed"),
        ("", "warmup", "does not read"),
        ("", "loss_scale", "does not read"),
    ],
)
def test_a_key_that_may_do_nothing_is_no_knob(make, script, knob, reason):
    stack, job = make(script)
    assert reason in stack.why_not(job, knob)


def test_a_seed_that_is_read_is_a_knob(make):
    assert edits_for(*make("set_seed(config.random_seed)"), seed=9).keys == {"random_seed": 9}


def test_a_scale_that_would_be_halved_to_0_is_forbidden(make):
    stack, job = make("TrainOneStepCell(net, opt, config.loss_scale // 2)")
    assert "learns nothing" in stack.forbids(job, {"loss_scale": 1})
    assert stack.forbids(job, {"loss_scale": 128}) is None


def test_a_wrapper_beside_the_script_is_not_taken_for_it(make, tmp_path):
    stack, job = make("f(config.base_lr)", "def load(cfg):\n    return cfg.batch_size")
    (tmp_path / "wrapper.py").write_text("import runpy")
    wrapped = replace(job, argv=("python", "wrapper.py", *job.argv[1:]))
    assert edits_for(stack, wrapped, lr=0.007).keys == {"base_lr": 0.007}
