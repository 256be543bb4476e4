"""Real trainings in both frameworks. `benchmarks/compare` has many more cases."""

import linecache
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module

import pytest
from autotune_kit._compare.session import UPDATES

from tests.compare import loops, scripts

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
    assert (found.findings, found.unchecked) == ((), ())


def test_ten_mistakes_at_once_are_ten_findings_with_the_most_harmful_first(case):
    mistakes = ["pixels", "conv bias", "slope", "residual", "smoothing", "no decay", "epochs for steps", "keep_prob"]
    mistakes += ["dense init", "bn momentum"]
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
        ("torch", "mindspore", "transformer", ["attention scale", "untied", "AdamWeightDecay", "ln eps", "gelu"]),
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
        "variational_autoencoder",
    ],
)
def test_another_way_to_write_the_same_model_is_no_finding(case, name):
    found = case("style", name)
    assert (found.findings, found.gaps) == ((), "gradients" if name == "channels_last" else "")


def test_what_cannot_be_compared_is_in_the_headline_and_is_no_finding(case):
    found = case("style", "recurrent_on_whole_sentences")
    assert (found.findings, found.is_clear, "layers" in found.checked) == ((), False, False)
    assert found.lines()[0].startswith("Cannot tell") and found.lines()[0].endswith("layers, gradients.")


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


def test_a_teacher_that_only_one_step_runs_leaves_the_loss_unchecked(case):
    found = case("whole_script", "student")
    assert (found.findings, found.gaps) == ((), "data, loss, gradients")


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
    assert ("5 of its 13 calls" in found.notes[0], "layers" in found.gaps) == (True, True)


def test_another_batch_size_is_one_finding(case):
    assert places(case("within", 8, rows=16)[2]) == [("data", None)]


def test_an_update_without_an_optimizer_is_said_not_to_be_compared(case):
    found = case("within", 8, is_updated_by_hand=True)[2]
    assert (found.findings, found.gaps) == ((), "gradients, optimizer, schedule")


def test_a_scripts_keywords_may_be_named_as_our_own_parameters_are(case):
    assert case("keywords").findings == ()


@pytest.mark.parametrize("step", loops.ALIKE)
def test_another_way_to_write_the_same_step_is_compared_whole_and_is_no_finding(case, step):
    found = case("against_the_plain_loop", partial(loops.train, step))
    assert (found.findings, found.unchecked) == ((), ())


@pytest.mark.parametrize(("script", "kind"), loops.MISTAKES.values(), ids=loops.MISTAKES)
def test_a_mistake_in_the_loop_is_one_finding(case, script, kind):
    assert [finding.kind for finding in case("against_the_plain_loop", script).findings] == [kind]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_cleared_before_the_update_are_blamed_on_no_layer(case, set_to_none):
    step = partial(loops.cleared_too_soon, set_to_none=set_to_none)
    (finding,) = case("against_the_plain_loop", partial(loops.train, step)).findings
    assert (finding.module, "`zero_grad()` between `backward()` and `step()`" in finding.evidence) == (None, True)


@pytest.mark.parametrize("script", [partial(loops.train, loops.two_passes), loops.with_a_second_model])
def test_a_backward_pass_that_one_side_alone_makes_is_said_not_to_be_compared(case, script):
    found = case("against_the_plain_loop", script)
    assert (found.findings, found.gaps) == ((), "loss, gradients")


def test_a_scheduler_that_was_not_seen_to_be_stepped_is_a_note(case):
    assert any("stepped once an epoch" in note for note in case("with_no_time_for_an_epoch", loops.train).notes)


@pytest.mark.parametrize(
    ("script", "change"),
    [
        (scripts.fine_tuning, "other seeds"),
        (scripts.fine_tuning, "accumulated"),
        (scripts.classification, "other seeds"),
        (scripts.classification, "fused"),
        (scripts.gan, "other seeds"),
        (scripts.attention, "npu"),
        (scripts.diffusion, "other seeds"),
        (scripts.distillation, "other seeds"),
        (scripts.random_buffers, "other seeds"),
        (scripts.regression, "other seeds"),
        (None, "unordered sum"),
    ],
)
def test_a_script_that_computes_the_same_is_compared_in_full_and_has_no_finding(case, script, change):
    found = case("changed", script, (), [change])
    assert (found.findings, found.unchecked) == ((), ())


@pytest.mark.parametrize(
    ("script", "change", "kind", "module", "evidence"),
    [
        (scripts.fine_tuning, "alpha", "wiring", "b", "is 8 times the reference's"),
        (scripts.fine_tuning, "no shift", "loss", None, "is given other labels"),
        (scripts.fine_tuning, "count", "loss", None, "It is divided by"),
        (scripts.fine_tuning, "interleaved", "init", "base", "same values in another order"),
        (scripts.fine_tuning, "not loaded", "init", "head", "so that it is loaded"),
        (scripts.classification, "half forward", "wiring", "drop", "In bfloat16 the input"),
        (scripts.classification, "half backward", "update", "first", "In bfloat16 the gradient"),
        (scripts.classification, "nan", "update", "first", "is not finite"),
        (scripts.classification, "tripled", "loss", None, "On the same outputs and labels"),
        (scripts.classification, "no eval", "dropout", "drop", "call `eval()` before evaluating"),
        (scripts.classification, "pixels", "data", None, "In evaluation"),
        (scripts.classification, "average", "update", None, "The port scores an average"),
        (scripts.epochs, "scores training data", "data", None, "scores samples that it has trained on"),
        (scripts.epochs, "train once", "update", "3", "Call `train()` after each evaluation"),
        (scripts.gan, "other loss", "loss", None, "On the same outputs and labels"),
        (scripts.gan, "no zero_grad", "update", None, "zero_grad"),
        (scripts.diffusion, "predicts the sample", "data", None, "tensors 1 and 3 changes with tensor 2 by -0."),
        (scripts.distillation, "other teacher", "layer", "1", "In a model that runs beside the step"),
        (scripts.distillation, "no eval", "dropout", "2", "call `eval()` before evaluating"),
        (scripts.distillation, "temperature", "data", None, "Tensor 2 of the first batch runs from"),
        (scripts.paired, "shifted", "data", None, "Tensor 2 of the first batch is not the reference's"),
        (scripts.paired, "negated", "data", None, "100% of its values differ"),
        (scripts.scored, "top 5", "metric", None, "On the same outputs for the same 400 samples"),
        (scripts.random_buffers, "scale", "layer", "0", "On the same input, its output differs"),
        (None, "no clipping", "update", None, "does not clip, and the reference clips large gradients to a norm of 5."),
        (None, "token tail", "data", None, "all within [:, 10:12], and the first is 30 against 31"),
        (None, "dropout in evaluation", "dropout", "qkv", "In evaluation: The port drops 10%"),
    ],
)
def test_one_change_is_one_finding_with_a_line_of_the_script(case, script, change, kind, module, evidence):
    (finding,) = case("changed", script, (), [change]).findings
    assert (finding.kind, finding.module, evidence in finding.evidence) == (kind, module, True), finding
    assert re.fullmatch(r".*/(scripts|silent)\.py:\d+", finding.line)


@pytest.mark.parametrize(
    ("change", "is_checked", "gaps", "left_out"),
    [
        (["in percent"], True, "", False),
        (["other samples"], False, "", True),
        (["other samples", "top 5"], False, "metric", False),
        (["silent"], False, "metric", False),
    ],
)
def test_a_metric_is_compared_or_the_headline_says_that_it_was_not(case, change, is_checked, gaps, left_out):
    found = case("changed", scripts.scored, (), change)
    assert (found.findings, "metric" in found.checked, found.gaps) == ((), is_checked, gaps)
    assert found.lines()[0].endswith("metric).") == left_out


def test_scores_that_differ_within_the_allowance_are_a_note(case):
    for change in "miscounted", "in percent":
        found = case("changed", scripts.scored, (), [change])
        assert (found.is_clear, "less than the 2%" in found.notes[-1]) == (True, change == "miscounted")


@pytest.mark.parametrize(
    ("setting", "change", "reason"),
    [
        ((), "seed", ""),
        ((), "other samples", "range and shape"),
        (["noise"], "seed", "draw"),
        (["mask"], "seed", "draw"),
    ],
)
def test_targets_that_may_rightly_differ_are_no_finding_and_are_named_in_the_headline(case, setting, change, reason):
    found = case("changed", scripts.paired, setting, [change])
    assert (found.is_clear, "pairing of inputs and targets" in found.lines()[0]) == (True, bool(reason)), found
    assert reason in "".join(found.left_out)


@pytest.mark.parametrize(
    ("script", "setting", "change", "evidence", "line"),
    [
        (scripts.paired, ["in order"], "shifted", "its rows are off by one", "backward"),
        (scripts.paired, (), "rounded", "is given other labels", "target.round()"),
        (scripts.classification, (), "no eval", "`eval()`", "scored.train("),
    ],
)
def test_a_finding_cites_the_line_that_shows_it(case, script, setting, change, evidence, line):
    (finding,) = case("changed", script, setting, [change]).findings
    assert evidence in finding.evidence
    assert line in linecache.getline(scripts.__file__, int(finding.line.rpartition(":")[2]))


def test_a_metric_is_compared_across_frameworks(case):
    found = case("metric_in_mindspore", 1)
    assert (found.is_clear, "metric" in found.checked) == (True, True), found
    assert places(case("metric_in_mindspore", 2)) == [("metric", None)]


def test_an_input_that_only_one_side_mixes_within_the_step_is_unchecked_and_no_finding(case):
    found = case("changed", scripts.diffusion, (), ["mixed in the model"])
    assert (found.findings, "data" in found.gaps) == ((), True)


def test_a_gradient_that_is_wrong_only_in_half_precision_is_found_in_mindspore(case):
    assert case("half_backward", 1.0).is_clear
    (finding,) = case("half_backward", 0.5).findings
    assert (finding.kind, "In float16 the gradient" in finding.evidence) == ("update", True)


def test_a_slight_difference_comes_last_at_its_constructor_and_stops_no_other_check(case):
    found = case("changed", scripts.fine_tuning, (), ["late eps", "alpha"])
    assert (places(found), found.unchecked) == ([("wiring", "b"), ("layer", "last_norm")], ())
    assert "late eps" in linecache.getline(scripts.__file__, int(found.findings[1].line.rpartition(":")[2]))


def test_weights_and_buffers_in_half_precision_are_named(case):
    evidence = [each.evidence for each in case("changed", scripts.fine_tuning, (), ["bf16 weights"]).findings]
    assert [re.search(r"(`\w+`) in bfloat16, and the", each)[1] for each in evidence] == ["`frequencies`", "`weight`"]


def test_the_dropout_of_a_fused_attention_is_measured(case):
    (finding,) = case("changed", scripts.attention, (), ["npu", "keeps less"]).findings
    assert finding.evidence.startswith("The port drops 30% here, and the reference 10%")


def test_the_tolerance_follows_the_measured_noise_of_the_device(case):
    found = case("changed", scripts.attention, (), ["fp16 products"])
    assert found.is_clear
    assert re.search(r"no true fp32, so differences under 0\.\d+% were", found.notes[0])


def test_the_rest_of_a_long_epoch_is_skipped_to_reach_the_evaluation(case):
    assert "evaluation's forward pass" in case("with_no_time_for_an_epoch", scripts.long_epochs).checked


@pytest.mark.parametrize("setting", [(), ["scores training data"]])
def test_a_shuffled_evaluation_is_clear_and_is_not_said_to_be_compared_whole(case, setting):
    found = case("changed", scripts.epochs, setting, ["shuffled"])
    assert (found.is_clear, "evaluation" in found.checked) == (True, False)
    assert any("choice of samples was not" in line for line in found.lines())


def test_the_mode_after_an_evaluation_is_judged_by_the_reference_or_is_said_not_to_be(case):
    assert case("changed", scripts.epochs, ["train once"], []).is_clear
    assert "The training steps after an evaluation were not compared." in (
        case("changed", scripts.epochs, (), ["one epoch"]).notes
    )
    assert (
        case("against", partial(scripts.epochs, "one epoch"), partial(scripts.epochs, "train once")).gaps
        == "evaluation"
    )


@pytest.mark.parametrize(("setting", "norm", "order"), [((), "2", "before"), (["swapped"], "1", "after")])
def test_two_swapped_layers_are_one_finding(case, setting, norm, order):
    (finding,) = case("changed", scripts.epochs, setting, ["swapped"]).findings
    assert (finding.module, f"(ReLU) {order} this layer" in finding.evidence) == (norm, True), finding


def test_mixup_on_only_one_first_batch_is_unchecked_and_no_finding(case):
    found = case("changed", scripts.classification, ["every other"], ["starts with the other"])
    assert (found.findings, found.gaps) == ((), "loss, gradients")


def test_a_rate_that_is_set_by_hand_is_watched_to_the_end(case):
    assert case("changed", scripts.classification, ["by hand"], []).is_clear
    assert places(case("changed", scripts.classification, ["by hand"], ["lower"])) == [("schedule", None)]


def test_a_recording_of_format_1_still_compares(case):
    assert case("against_format_1", 0.01).is_clear
    assert places(case("against_format_1", 0.2)) == [("layer", "1")]
