import math
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.core.comparison import PortComparison, PortFinding
from autotune.core.curve import Curve
from autotune.core.decisions import Change
from autotune.core.probe import Probe, Suspect
from autotune.core.trial import Ending, Fault, Outcome
from autotune.report import charts, commands, wording
from autotune.report.html import page as render
from autotune.report.markdown import summary
from autotune.report.running import running_trials
from tests.report import snapshots
from tests.support.browser import open_report
from tests.worker.support import path_with_our_python

pytestmark = pytest.mark.xdist_group("report")
HOSTILE = '</script><img src=x onerror="window.hacked=1">`<a href="x">|</a>`'


@pytest.fixture
def show(browser, tmp_path):
    def opened(snapshot, **options):
        path = tmp_path / "report.html"
        path.write_text(render(snapshot))
        page, requests, errors = open_report(browser, path, **options)
        assert (requests, errors) == ([path.as_uri()], [])
        return page

    return opened


def legend(page, plot):
    return page.locator(f"{plot} .legendtext").all_text_contents()


def bottom(element):
    box = element.bounding_box()
    return box["y"] + box["height"]


def test_a_real_study_shows_why_a_trial_stopped_and_gives_commands_that_work(browser, recovered):
    path = recovered.out / "report.html"
    page, requests, errors = open_report(browser, path, permissions=["clipboard-read", "clipboard-write"])
    assert (requests, errors, page.inner_text("h1")) == ([path.as_uri()], [], "Recovered")
    assert "Softmax" in page.inner_text("#diff .added")
    assert page.locator("#trials tr[id]").count() == len(recovered.journal("start"))
    assert "NaN at step 30, stopped" in legend(page, "#loss")

    page.click("#trial-0 button")
    assert "loss nan" in page.inner_text("#trial-0 + tr pre")
    log = page.get_attribute("#trial-0 + tr a[href]", "href")  # an older Plotly's buttons are anchors too
    assert (recovered.out / log).read_text().startswith("login ***")
    assert "hunter2" not in path.read_text()

    def run_copied(section):
        page.click(f"{section} button.copy")
        page.locator(f"{section} button", has_text="Copied").wait_for()
        env = os.environ | {"PATH": path_with_our_python(), "HUB_TOKEN": "mine"}
        line = page.evaluate("navigator.clipboard.readText()")
        return subprocess.run(line, shell=True, env=env, capture_output=True, text=True, check=True).stdout

    before = recovered.config.read_text()
    assert float(run_copied("#repeat").split()[-1]) == pytest.approx(0.9, abs=0.02)
    assert recovered.config.read_text() == before
    run_copied("#apply")
    assert "Softmax" in recovered.config.read_text()
    recovered.config.write_text(before)


def test_the_page_shows_the_cause_on_a_desktop_and_on_a_phone(show):
    page = show(snapshots.recovered())
    names = ["Reference", "Your config (trial 0)", "With the change (3 seeds)", "stopped at step 380: loss rise"]
    assert legend(page, "#loss") == names
    assert page.locator("#loss .js-fill").count() == 1
    assert max(bottom(page.locator(part)) for part in (".cautions", "#loss", "#metric")) <= 800
    assert page.inner_text(".cautions code") == "autotune check"
    assert "`" not in page.inner_text("main")

    assert page.inner_text("#apply pre") == "autotune export /data/port/runs/sr --hook /data/port/precision_fix.py"
    assert page.inner_text("#repeat pre").startswith("cd /data/port && autotune exec /data/port/runs/sr -- python")

    page.set_viewport_size({"width": 390, "height": 800})
    page.click("#evidence a[href='#trial-0']")
    page.locator("#trial-0 + tr").wait_for()
    assert page.inner_text("#trial-0 + tr pre") == "step 379 loss 1.19\nstep 380 loss 1.21"
    page.click("#trial-1 button")
    for seen in ("train.py:17 ran in float32", "0.05, where the script set 0.1"):
        assert seen in page.inner_text("#trial-1 + tr dl")
    page.locator("#loss .main-svg[width='362']").first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert min(cell.bounding_box()["width"] for cell in page.locator("#trial-0 td").all()) > 300


def test_each_seed_is_on_the_first_screen_and_in_the_plot(show):
    page = show(snapshots.six_seeds())
    assert page.locator(".seeds .missed").all_inner_texts() == [
        "seed 2: missed with 0.878",
        "seed 5: missed with 0.876",
    ]
    assert page.locator(".seeds .passed").count() == 4
    assert page.locator(".seeds a").last.inner_text() == "seed 7: short run, healthy up to step 400"
    assert page.evaluate("metric.data.filter((trace) => trace.legendgroup === 'fix').length") == 7
    assert page.evaluate("confirming.data.filter((trace) => trace.marker.symbol === 'x').map((t) => t.x[0])") == [
        "seed 2",
        "seed 5",
    ]
    assert page.inner_text("#model") == "/out/last.pt, trained by trial 1"
    assert "Keep one line in fp32: fp32_ops from" in page.inner_text(".first")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert bottom(page.locator(".seeds")) <= bottom(page.locator("#scope")) <= 800


def test_a_suspect_has_its_source_line_its_evidence_the_proven_fix_and_what_was_not_checked(show):
    page = show(snapshots.recovered())
    assert page.inner_text(".first .suspect pre") == "return angles.cos(), angles.sin()"
    line, module = page.locator("#probe .suspect").all_inner_texts()
    for words in ("train.py:18 in Rotary.forward, cos", "kept in fp32", "off by 35%", "the matmul at train.py:17"):
        assert words in line
    assert ("blocks.1.norm, LayerNorm" in module, "kept in fp32" in module) == (True, False)
    assert "fp32_ops: [train.py:17], the error was gone, and the gradients were within 0.4%" in page.inner_text("#fix")
    assert page.inner_text("#unchecked") == "The evaluation did not run in the probed steps."


def test_every_form_of_pin_gets_the_evidence_of_the_suspects_that_it_covers(show):
    expected = {
        **dict.fromkeys(("train.py:17", "train.py:18", "train.py:Rotary.forward", "op:cos", "blocks.0"), "off by 35%"),
        **dict.fromkeys(("blocks.*.norm", "blocks.1.norm", "LayerNorm"), "reaches 31,000"),
        **dict.fromkeys(("train.py:1", "train.py:Rot", "op:softmax", "head", "block"), "covers no suspect"),
    }
    study = snapshots.recovered()
    change = replace(study.verdict.changes[0], after=tuple(expected))
    page = show(replace(study, verdict=replace(study.verdict, changes=(change,))))
    cells = page.locator("#evidence td[data-label='The probe']").all_inner_texts()
    for (pin, words), cell in zip(expected.items(), cells, strict=True):
        assert [said for said in set(expected.values()) if said in cell] == [words], pin
        assert ("part of the fix" in cell) == (pin == "train.py:17")


def test_on_a_phone_reopened_plots_cover_nothing_and_a_swipe_over_one_scrolls(show):
    page = show(snapshots.recovered(), viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    page.click("#trial-0 button")
    page.click("#trial-0 button")
    page.evaluate("dispatchEvent(new Event('resize')); new Promise((done) => setTimeout(done, 300))")
    page.click("#trial-0 button")
    loss, metric = (plot.locator(".main-svg").first for plot in page.locator("#trial-0 + tr .plot").all())
    assert bottom(loss) <= metric.bounding_box()["y"] <= bottom(metric) - 200
    assert bottom(metric) <= page.locator("#trial-0 + tr h3").first.bounding_box()["y"]

    page.evaluate("loss.scrollIntoView({ block: 'center' })")
    before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, heights in (("touchStart", [440]), *(("touchMove", [y]) for y in range(420, 280, -20)), ("touchEnd", [])):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 220, "y": y} for y in heights]})
    page.wait_for_function("(before) => scrollY > before + 50", arg=before, timeout=20_000)


@pytest.mark.parametrize(("metric", "axis"), [("loss", "evaluation score"), ("accuracy", "accuracy")])
def test_a_target_that_is_judged_by_its_loss_draws_no_score_on_an_axis_named_loss(show, metric, axis):
    page = show(snapshots.with_reference(snapshots.recovered(), take="curve", metric=metric, mode="min", values=(0,)))
    assert page.locator("#curves .ytitle").all_text_contents() == ["loss", f"{axis} (not judged)"]


@pytest.mark.parametrize("lowest", [0.3, 0])  # A loss of 0 rules out a logarithmic axis.
def test_a_baseline_that_explodes_leaves_the_other_curves_readable(show, lowest):
    loss = tuple((step, lowest if step == 90 else 2 * 1.5 ** max(step - 200, 0)) for step in range(1, 381))
    page = show(snapshots.with_outcome(snapshots.recovered(), 0, curve=Curve(loss, ((100, 0.5), (300, -1e20)))))
    heights = "(plot) => [...plot.querySelectorAll('.scatterlayer .js-line')].at(-1).getBBox().height"
    assert page.locator("#loss").evaluate(heights) > 20
    assert page.locator("#metric").evaluate(heights) > 5
    assert any(name.startswith("off the scale at step 2") for name in legend(page, "#loss"))
    assert "off the scale at step 300, up to -1.0e+20" in legend(page, "#metric")


def test_plots_their_hover_labels_and_saved_pictures_follow_the_colour_scheme(show):
    page = show(snapshots.not_recovered(), color_scheme="light")
    page.emulate_media(color_scheme="dark")
    page.locator("#loss .legendtext[style*='fill: rgb(229, 233, 238)']").first.wait_for()
    page.locator("#loss .point").last.hover(force=True)
    label = page.locator("#loss .hovertext")
    assert "fill: rgb(27, 33, 41)" in label.locator("path").get_attribute("style")
    assert "fill: rgb(229, 233, 238)" in label.locator("text").get_attribute("style")
    corner = """async () => {
        const image = Object.assign(new Image(), { src: await Plotly.toImage("loss", { format: "png" }) });
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return [...canvas.getImageData(0, 0, 1, 1).data];
    }"""
    assert page.evaluate(corner) == [18, 22, 27, 255]


def test_a_study_with_no_answer_no_reference_log_and_no_finite_loss(show):
    differs = PortComparison((PortFinding("attribute", "head.norm", "eps is 1e-3"),), 12, ("head.cast",), ("No LR.",))
    page = show(replace(snapshots.not_recovered(), comparison=differs))
    assert page.inner_text(".first a[href='#comparison']") == "1 difference from the reference"
    for words in ("12 calls", "attribute at head.norm: eps is 1e-3", "head.cast", "No LR."):
        assert words in page.inner_text("#comparison")
    assert (page.inner_text("h1"), page.locator("#apply").count()) == ("Not recovered", 0)
    assert {"Ruled out", "What to do next"} <= set(page.locator("h2").all_inner_texts())
    assert legend(page, "#loss") == ["Your config (trial 0)", "NaN at step 1, stopped"]
    assert "no loss curve for the reference" in page.inner_text("#curves")
    assert page.inner_text("#repeat pre") == "sh /data/port/runs/sr/trials/0/command.sh"


def test_a_running_study_shows_its_progress_and_its_window(show):
    page = show(snapshots.with_reference(snapshots.running(), take="curve", mode="min", values=(0,), window=(200, 400)))
    assert page.inner_text("h1") == "Running"
    for words in ("step 240 of 400", "about 1.3 minutes left", "Budget left", "Written"):
        assert words in page.inner_text(".first")
    assert "on steps 200 to 400" in page.inner_text("header")
    assert "The steps that were judged" in legend(page, "#loss")
    assert page.evaluate("Date.parse(document.querySelector('.first time').dateTime) <= Date.now()")


def test_html_in_names_logs_and_paths_stays_text(show):
    suspect = Suspect(HOSTILE, 1, HOSTILE, HOSTILE, line=HOSTILE, source=HOSTILE)
    study, probe = snapshots.recovered(), Probe((suspect,), faulty=(HOSTILE,), unchecked=(HOSTILE,))
    crashed = Outcome(Ending.INVALID, fault=Fault.CRASH, detail=HOSTILE, log_tail=HOSTILE, probe=probe)
    study = replace(
        snapshots.with_reference(study, metric=HOSTILE),
        name=HOSTILE,
        folder=Path("/", HOSTILE),
        warnings=(HOSTILE,),
        history=(replace(study.history[0], number=99, outcome=crashed), *study.history),
        verdict=replace(study.verdict, kind="inconclusive", changes=(Change(HOSTILE, HOSTILE, HOSTILE, HOSTILE),)),
        export=replace(study.export, patch=f"@@\n+{HOSTILE}", config_path=HOSTILE, argv=(HOSTILE,)),
    )
    page = show(study)
    assert (page.inner_text("h1"), page.evaluate("window.hacked")) == ("Inconclusive", None)
    assert "not confirmed" in page.inner_text("#apply")
    assert page.locator("img, svg a, a[href=x]").count() == 0
    assert page.text_content("#metric .ytitle") == page.text_content("#trial-99 + tr pre") == HOSTILE
    assert "<" not in summary(study).replace(r"\<", "")


def test_smoothing_removes_noise_and_spikes_but_not_a_gap():
    study = snapshots.recovered()
    loss = [(step, 1 + 0.2 * (-1) ** step) for step in range(400)]
    loss[200], loss[300] = (200, 1e30), (300, math.nan)
    first = replace(study.history[0], outcome=Outcome(Ending.FINISHED, curve=Curve(tuple(loss))))
    drawn = charts.data(replace(study, history=(first,)))["runs"][0]
    assert (drawn["raw"]["y"][200], drawn["loss"]["y"][300]) == (1e30, None)
    assert drawn["loss"]["y"][20:300] == pytest.approx([1] * 280, abs=0.05)
    assert drawn["marks"] == [{"step": 300, "text": "NaN at step 300"}]


def test_a_first_trials_time_left_comes_from_its_own_pace():
    study = snapshots.running()
    alone = replace(study, history=study.history[2:], elapsed={2: 228})
    assert running_trials(alone)[0].seconds_left == 360
    assert running_trials(replace(alone, live=False))[0].seconds_left is None


def test_speed_is_given_only_when_it_was_timed_well_and_never_as_minus_zero():
    study = snapshots.recovered()
    slower = replace(study.history[0].outcome, cost=replace(study.history[0].outcome.cost, step_seconds=0.501))
    history = (replace(study.history[0], outcome=slower), *study.history[1:])
    assert wording.speed(replace(study, history=history)).endswith("(the same)")
    brief = replace(history[0], outcome=replace(slower, cost=replace(slower.cost, steps=4)))
    assert wording.speed(replace(study, history=(brief, *history[1:]))) is None


def test_changes_by_flag_and_through_the_kit_have_their_commands():
    export = replace(
        snapshots.recovered().export,
        attached={},
        uses_kit=True,
        env=(("AUTOTUNE_RECIPE", '{"loss_scale": 8}'),),
        elsewhere=("add --warmup 5", "loss_scale: 8, through the kit (autotune export --kit)"),
    )
    kit, flags = commands.to_apply(export, Path("/run"))
    assert (kit.line, flags.line) == ("autotune export /run --kit /data/port", "autotune export /run --command")
    assert "training: add --warmup 5. " in flags.purpose


def test_a_page_of_500_long_trials_is_under_15_mb():
    study, points = snapshots.recovered(), tuple((step * 750, 1 / (3 + step)) for step in range(2000))
    outcome = replace(study.history[0].outcome, curve=Curve(points, points), log_tail="a line of a log\n" * 400)
    history = tuple(replace(study.history[0], number=number, outcome=outcome) for number in range(500))
    assert len(render(replace(study, history=history)).encode()) < 15e6
