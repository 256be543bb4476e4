from dataclasses import replace

import pytest

from autotune.report.html import page as render
from autotune.report.markdown import summary
from autotune.study import read_snapshot
from autotune.values.curve import Curve
from autotune.values.moves import Change
from autotune.values.trial import Ending, Fault, Outcome, Probe, Suspect
from tests.support.browser import open_report

pytestmark = pytest.mark.xdist_group("report")
HOSTILE = '</script><img src=x onerror="window.hacked=1"><a href="x">|</a>'


@pytest.mark.parametrize(
    ("verdict", "headline", "section"),
    [
        ("recovered", "Recovered", "Confirming runs"),
        ("inconclusive", "Inconclusive", "What to do next"),
        ("not-recovered", "Not recovered", "Ruled out"),
    ],
)
def test_each_verdict_has_a_page_that_needs_no_network(browser, studies, verdict, headline, section):
    path = studies[verdict].out / "report.html"
    page, requests, errors = open_report(browser, path)
    assert (requests, errors) == ([path.as_uri()], [])
    assert page.inner_text("h1") == headline
    assert section in page.locator("h2").all_inner_texts()
    assert page.locator("#story tr[id]").count() == len(studies[verdict].journal("start"))


def test_the_first_screen_has_the_diff_and_the_three_curves(browser, studies):
    page, _, _ = open_report(browser, studies["recovered"].out / "report.html")
    assert "Softmax" in page.inner_text("#diff .added")
    legend = page.locator("#loss .legendtext").all_text_contents()
    assert [name.split(" (")[0] for name in legend] == ["Reference", "Your config", "With the change"]
    for box in (page.locator(part).bounding_box() for part in ("#diff", "#loss", "#metric")):
        assert box["y"] + box["height"] <= 800

    page.click("#trial-0 button")
    assert "stopped: non-finite" in page.text_content("#trial-0 + tr")


def test_plots_follow_the_colour_scheme(browser, studies):
    page, _, _ = open_report(browser, studies["recovered"].out / "report.html", color_scheme="dark")
    in_step = (
        "getComputedStyle(document.querySelector('#loss .legendtext')).fill === getComputedStyle(document.body).color"
    )
    dark = page.evaluate("getComputedStyle(document.body).color")
    assert page.evaluate(in_step)
    page.emulate_media(color_scheme="light")
    assert page.evaluate("getComputedStyle(document.body).color") != dark
    for _ in range(200):
        if page.evaluate(in_step):
            break
        page.wait_for_timeout(50)
    assert page.evaluate(in_step)


def test_html_in_names_logs_and_paths_stays_text(browser, studies, tmp_path):
    snapshot = read_snapshot(studies["recovered"].out)
    probe = Probe((Suspect(HOSTILE, 1, HOSTILE),))
    crashed = Outcome(Ending.INVALID, fault=Fault.CRASH, detail=HOSTILE, log_tail=HOSTILE, probe=probe)
    snapshot = replace(
        snapshot,
        name=HOSTILE,
        folder=tmp_path / HOSTILE,
        warnings=(HOSTILE,),
        problem=replace(snapshot.problem, reference=replace(snapshot.problem.reference, metric=HOSTILE)),
        history=(*snapshot.history, replace(snapshot.history[0], number=99, outcome=crashed)),
        verdict=replace(snapshot.verdict, changes=(Change(HOSTILE, HOSTILE, HOSTILE, HOSTILE),)),
        export=replace(snapshot.export, patch=f"@@\n+{HOSTILE}", command=HOSTILE),
    )
    (tmp_path / "report.html").write_text(render(snapshot))

    page, requests, errors = open_report(browser, tmp_path / "report.html")

    assert (len(requests), errors, page.evaluate("window.hacked")) == (1, [], None)
    assert page.locator("img, svg a").count() == 0
    assert page.text_content("#metric .ytitle") == page.text_content("#trial-99 pre") == HOSTILE
    assert "<" not in summary(snapshot).replace(r"\<", "")


def test_a_page_of_500_long_trials_is_under_15_mb(studies):
    snapshot = read_snapshot(studies["recovered"].out)
    points = tuple((step * 750, 1 / (3 + step)) for step in range(2000))
    last = snapshot.history[-1]
    trial = replace(last, outcome=replace(last.outcome, curve=Curve(points, points)))
    history = tuple(replace(trial, number=number) for number in range(500))
    assert len(render(replace(snapshot, history=history)).encode()) < 15e6
