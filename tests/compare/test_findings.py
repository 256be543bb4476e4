"""Real trainings in both frameworks. `benchmarks/compare` has many more cases."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module

import pytest
from autotune_kit._compare.session import UPDATES

from tests.compare import loops

pytestmark = pytest.mark.xdist_group("compare")


def _call(name, args, kwargs):
    return getattr(import_module("tests.compare.cases"), name)(*args, **kwargs)


@pytest.fixture(scope="module")
def case():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        yield lambda name, *args, **kwargs: trainer.submit(_call, name, args, kwargs).result()


def places(found):
    return [(finding.kind, finding.module) for finding in found.findings]


@pytest.mark.parametrize("model", ["convnet", "transformer", "fusion"])
def test_a_correct_port_has_no_finding_and_all_of_it_is_compared(case, model):
    found = case("port", "torch", "mindspore", model)
    assert found.findings == ()
    assert [note for note in found.notes if "learning rate" not in note] == []


def test_ten_mistakes_at_once_are_ten_findings_in_the_order_in_which_to_fix_them(case):
    mistakes = ["pixels", "dense init", "conv bias", "slope", "residual", "keep_prob", "smoothing", "no decay"]
    mistakes += ["bn momentum", "epochs for steps"]
    found = case("port", "torch", "mindspore", "convnet", mistakes)
    assert places(found) == case("expected", "mindspore", "convnet", mistakes)
    evidence = {finding.kind: finding.evidence for finding in found.findings}
    assert len(evidence) == 10
    assert "move 9 times as fast" in evidence["statistics"]
    fixes = {"structure": "has_bias=True", "layer": "alpha=0.01", "dropout": "p=0.2", "statistics": "momentum=0.9"}
    assert all(f"`{fix}`" in evidence[kind] for kind, fix in fixes.items())
    assert "Likewise at `units.1.act`" in evidence["wiring"]


@pytest.mark.parametrize(
    ("reference", "port", "model", "mistakes"),
    [
        ("torch", "mindspore", "convnet", ["pool stride", "scale twice"]),
        ("torch", "mindspore", "transformer", ["ln eps", "attention scale", "gelu", "untied", "AdamWeightDecay"]),
        ("torch", "torch", "convnet", ["reflect", "step size"]),
        ("mindspore", "mindspore", "fusion", ["corners", "rate"]),
        ("mindspore", "mindspore", "fusion", ["no reduction"]),
    ],
)
def test_each_mistake_is_named_once_at_its_layer(case, reference, port, model, mistakes):
    assert places(case("port", reference, port, model, mistakes)) == case("expected", port, model, mistakes)


@pytest.mark.parametrize(
    "name",
    [
        "channels_last",
        "library_transformers",
        "attention_by_hand",
        "accumulation_and_a_scale_by_hand",
        "branches_in_another_order",
        "pixels_scaled_in_the_model",
        "class_token",
    ],
)
def test_another_way_to_write_the_same_model_is_no_finding(case, name):
    assert case("style", name).findings == ()


@pytest.mark.parametrize("name", ["variational_autoencoder", "recurrent_on_whole_sentences"])
def test_what_cannot_be_checked_is_a_note_and_no_finding(case, name):
    found = case("style", name)
    assert found.findings == ()
    assert any(note.startswith("Not checked") for note in found.notes)


@pytest.mark.parametrize("batches", [UPDATES - 1, UPDATES, UPDATES + 1])
def test_a_schedule_by_epochs_is_read_ahead_wherever_the_first_epoch_ends(case, batches):
    assert ("schedule", None) in places(case("later_decay", batches))


@pytest.mark.parametrize(
    ("model", "right", "wrong", "module", "evidence"),
    [
        ("digits", "nn.Dropout2d(0.25)", "nn.Dropout(p=0.25)", "features.6", "and the reference whole channels"),
        ("reviews", 'k, pad_mode="valid", ', "k, ", "filters.0", 'write `pad_mode="pad", padding=0`'),
        ("decoder", "ops.ones(32)), 1e-6", "ops.ones(32)), 1e-5", "blocks.0.attention_norm", "write `eps=1e-06`"),
    ],
)
def test_a_cause_is_found_however_the_layer_keeps_its_settings(case, model, right, wrong, module, evidence):
    (finding,) = case("whole_script", model, right, wrong).findings
    assert (finding.module, evidence in finding.evidence) == (module, True), finding.evidence


def test_ids_and_equal_tables_in_another_order_are_no_finding(case):
    assert case("whole_script", "ratings").findings == ()


def test_a_teacher_that_only_one_step_runs_is_a_note(case):
    found = case("whole_script", "student")
    assert (found.findings, any("frozen model" in note for note in found.notes)) == ((), True)


def test_a_softmax_that_the_other_loss_holds_is_not_blamed_for_a_wrong_loss(case):
    assert places(case("whole_script", "graph", " / self.mask.sum()", " / 50")) == [("loss", None)]


def test_unrelated_models_are_one_finding(case):
    (finding,) = case("unrelated").findings
    assert finding.evidence.startswith("these do not look like the same model")


def test_a_batch_that_does_not_fit_is_sliced(case):
    size, samples, found = case("within", 0.6)
    assert (size < 0.6 * 2**20, samples, found.findings) == (True, 4, ())
    assert "4 of the batch's 64 samples" in found.notes[0]


def test_a_model_that_does_not_fit_keeps_its_first_and_last_blocks(case):
    size, _, found = case("within", 0.3, slopes=(0.1,) * 5 + (0.2,))
    assert (size < 0.3 * 2**20, places(found)) == (True, [("layer", "5.1")])
    assert "5 of its 13 calls" in found.notes[0]


def test_another_batch_size_is_one_finding(case):
    assert places(case("within", 8, rows=16)[2]) == [("data", None)]


def test_an_update_without_an_optimizer_is_said_not_to_be_compared(case):
    found = case("within", 8, is_updated_by_hand=True)[2]
    assert (found.findings, "no optimizer's step was seen in the port" in found.notes[-1]) == ((), True)


def test_a_scripts_keywords_may_be_named_as_our_own_parameters_are(case):
    assert case("keywords").findings == ()


@pytest.mark.parametrize("step", loops.ALIKE)
def test_another_way_to_write_the_same_step_is_compared_whole_and_is_no_finding(case, step):
    found = case("against_the_plain_loop", partial(loops.train, step))
    assert found.findings == ()
    assert [note for note in found.notes if "as far as both schedules" not in note] == []


@pytest.mark.parametrize(("script", "kind"), loops.MISTAKES.values(), ids=loops.MISTAKES)
def test_a_mistake_in_the_loop_is_one_finding(case, script, kind):
    assert [finding.kind for finding in case("against_the_plain_loop", script).findings] == [kind]


@pytest.mark.parametrize("script", [partial(loops.train, loops.two_passes), loops.with_a_second_model])
def test_a_later_backward_pass_is_said_not_to_be_compared(case, script):
    found = case("against_the_plain_loop", script)
    assert (found.findings, any("first backward pass" in note for note in found.notes)) == ((), True)


def test_a_scheduler_that_was_not_seen_to_be_stepped_is_a_note(case):
    assert any("not seen in the port" in note for note in case("with_no_time_for_an_epoch").notes)
