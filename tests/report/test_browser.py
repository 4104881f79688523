"""The report in Chromium, with no network."""

import shutil
from pathlib import Path

import pytest

from pytest_qlora.comparing.comparison import Comparison
from pytest_qlora.comparing.ranking import Entry
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.report.html import page
from pytest_qlora.subjects.quality.evidence import CohortScores
from tests.support.receipts import evidence, load, result

pytestmark = pytest.mark.slow

MARKUP = '</script><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"><!-- <b>&amp; {{ 1 }}'
SIDES = ("base", "adapter")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def opened(tmp_path):
    """Open a statement's report, or any page. The test fails if the page makes a request or logs an error."""
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    file, requests, errors = tmp_path / "report.html", [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)

        def open_report(statement, **options):
            text = statement if isinstance(statement, str) else page(Receipt.model_validate(statement))
            file.write_text(text, "utf-8")
            tab = browser.new_context(offline=True, **options).new_page()
            tab.on("request", lambda request: requests.append(request.url))
            tab.on("pageerror", lambda error: errors.append(error))
            tab.on("console", lambda message: errors.append(message.text))
            tab.goto(file.as_uri())
            return tab

        yield open_report
        browser.close()
    assert (set(requests), errors) == ({file.as_uri()}, [])


def test_ten_thousand_rows_of_markup_stay_text_and_can_be_filtered(finished, opened):
    finished("promoted")
    statement = load()
    pairs = evidence(statement, "task-gain")["pairs"]
    pairs[:] = [
        pairs[0]
        | {"line": n, "prompt": f"question {n}? {MARKUP}", "reference": MARKUP}
        | {side: {"score": float(n % 4 == at), "text": MARKUP, "truncated": False} for at, side in enumerate(SIDES)}
        for n in range(10_000)
    ]
    statement["predicate"] |= {"reasons": [MARKUP], "waived": {MARKUP: MARKUP}}
    result(statement, "clean-load")["judgements"][0] |= {"check": "new", "details": [MARKUP], "figures": {MARKUP: 1}}
    tab = opened(statement, viewport={"width": 360, "height": 700})

    tab.select_option("#cohort", "task")
    assert (tab.input_value("#kind"), tab.inner_text("#count")) == ("errors", "5 of 7,500 shown")
    assert tab.locator(".row .side .text").first.inner_text() == tab.inner_text("#reasons") == MARKUP
    tab.select_option("#kind", "losses")
    tab.click("#more")
    assert (tab.inner_text("#count"), tab.locator(".row").count()) == ("55 of 2,500 shown", 55)
    tab.fill("#search", "QUESTION 9996?")
    assert tab.inner_text("#count") == "1 of 1 shown"
    assert (tab.evaluate("window.ran"), tab.locator("img").count(), tab.locator("script").count()) == (None, 0, 2)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360


def test_many_classes_and_a_comparison_fit_a_phone(finished, opened):
    finished("promoted")
    statement = load()
    scores, names = evidence(statement, "task-gain"), [f"{MARKUP} {n}" for n in range(77)]
    first = scores["pairs"][0]
    scores["pairs"] = [
        first
        | {"line": n, "reference_class": names[n % 77]}
        | {"adapter": first["adapter"] | {"answer_class": names[n % 70], "score": float(n < 70)}}
        for n in range(154)
    ]
    entries = [
        Entry(f"{MARKUP} {n}", "adapter", CohortScores(**scores), Path(f"out/checkpoint-{n}"), n) for n in (1, 2)
    ]
    for shown in (statement, Comparison(entries, MARKUP, [MARKUP]).page()):
        tab = opened(shown, viewport={"width": 360, "height": 700})
        assert sum(map(int, tab.locator(".matrix .hit").all_inner_texts())) == 70
        assert sum(map(int, tab.locator(".matrix .miss").all_inner_texts())) == 84
        assert (tab.evaluate("window.ran"), tab.locator("img").count()) == (None, 0)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.locator("#steps circle").count() == 2


def test_the_page_follows_the_colour_scheme(finished, opened):
    finished("rejected")
    tabs = [opened(load(), color_scheme=scheme) for scheme in ("light", "dark")]
    colours = [tab.evaluate("getComputedStyle(document.body).backgroundColor") for tab in tabs]
    assert colours == ["rgb(255, 255, 255)", "rgb(18, 22, 27)"]
    assert tabs[1].inner_text("h1") == "REJECT"
    assert "regression.breach" in tabs[1].inner_text("#reasons")
