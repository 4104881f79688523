"""The HTML, Markdown, CSV and JUnit reports, and `qlora diff`."""

import csv
import html
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_qlora import load_receipt
from pytest_qlora.report.markdown import literal
from tests.support.receipts import RECEIPT, evidence, load, save

REPORT = Path("qlora-out/report.html")


def test_every_run_writes_its_report(finished, qlora):
    finished("promoted")
    written = REPORT.read_text()
    assert written.index("<h1>PROMOTE</h1>") < written.index("<section")
    sections = ["disagreements", "cohorts", "memory", "ledger", "frontier", "losses", "contracts", "provenance"]
    assert re.findall(r'<section id="(\w+)"', written) == sections
    assert "ZeroedAdapter()" in written
    REPORT.unlink()
    assert qlora("report").code == 0
    assert REPORT.read_text() == written
    assert qlora("report", "-o", RECEIPT).code == 2


def test_markdown_and_csv(finished, qlora):
    finished("rejected")
    text = qlora("report", "--format", "markdown").text
    assert text.startswith("## qlora: REJECT")
    assert MarkdownIt("gfm-like", {"linkify": False}).render(text).count("<table>") == 2
    assert qlora("report", "-o", "cohorts.csv").code == 0
    rows = {row["cohort"]: row for row in csv.DictReader(io.StringIO(Path("cohorts.csv").read_text()))}
    assert list(rows) == ["task", "safety", "language", "format"]
    assert (rows["safety"]["status"], rows["safety"]["limit"]) == ("violated", "-0.15")
    assert float(rows["task"]["low"]) < float(rows["task"]["delta"]) < float(rows["task"]["high"])


@pytest.mark.parametrize("text", ["<img src=x>", "a | b", "**a** _b_ `c`", "[a](b) ![c](d)", "# a", "- a", "&lt; \\"])
def test_text_stays_text_in_markdown(text):
    (paragraph, inline, _) = MarkdownIt("gfm-like", {"linkify": False}).parse(literal(text))
    assert paragraph.type == "paragraph_open"
    assert [(token.type, token.content) for token in inline.children] == [("text", text)]


def test_a_refused_receipt_is_not_shown_as_promoted(finished, qlora):
    finished("rejected")
    save(load() | {"predicate": load()["predicate"] | {"decision": "PROMOTE", "reasons": []}})
    assert qlora("report").code == 1
    assert "<h1>PROMOTE" not in REPORT.read_text()
    assert "this receipt is refused" in REPORT.read_text()


def test_diff_pairs_the_two_adapters_row_by_row(finished, qlora):
    first, second = finished("promoted") / RECEIPT, finished("rejected") / RECEIPT
    found = qlora("diff", first, second, "--json").json
    before, after = ([p["adapter"]["score"] for p in evidence(load(f), "task-gain")["pairs"]] for f in (first, second))
    task = found["cohorts"][0]
    assert (task["name"], task["rows"]) == ("task", 64)
    assert task["wins"] - task["losses"] == sum(after) - sum(before)
    assert "train.jsonl" in found["changes"]["inputs"]
    assert "held -> violated" in qlora("diff", first, second).text
    assert "are the same" in qlora("diff", first, first).text
    assert qlora("diff", first, first, "--loss-at-most", "0.15").code == 0
    assert "nothing has been promoted" in qlora("diff").text
    assert qlora("promote", first, "--releases", "qlora-out/releases").code == 0
    assert "diff.breach" in qlora("diff", "--loss-at-most", "0.15", "--json").codes


def test_diff_refuses_a_limit_that_it_cannot_decide_and_a_cohort_that_one_run_lacks(project, qlora):
    first = save(project.gate().receipt, project.root / "first.json", reseal=False)
    assert qlora("diff", first, first, "--loss-at-most", "0.01", "--json").codes == {"diff.inconclusive"}
    del project.recipe["cohorts"]["format"]
    project.gate()
    assert qlora("diff", first, RECEIPT, "--loss-at-most", "0.15", "--json").codes == {"diff.not_comparable"}


@pytest.mark.thorough
def test_a_run_reports_to_ci_and_against_the_promoted_adapter(project, finished, qlora, monkeypatch):
    assert qlora("promote", finished("other") / RECEIPT, "--releases", project.root / "shipped").code == 0
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    project.use("task-gain", "regression")
    project.write("summary.md", "earlier\n")
    project.recipe["receipt"] = {"releases": "shipped"}
    project.recipe["cohorts"]["=1+1"] = project.recipe["cohorts"].pop("format")
    outcome = project.gate("--junitxml", "junit.xml")
    assert (outcome.decision, "ERROR" in outcome.text) == ("PROMOTE", False)
    assert "report: qlora-out/report.html" in outcome.text
    summary = Path("summary.md").read_text()
    assert summary.startswith("earlier\n## qlora: PROMOTE")
    assert all("the promoted adapter (v1)" in text for text in (outcome.text, summary, REPORT.read_text()))
    assert "\n'=1+1,regression" in qlora("report", "--format", "csv").text

    suite = ElementTree.parse("junit.xml").find("testsuite")
    properties = [{p.get("name"): p.get("value") for p in node.find("properties")} for node in (suite, suite[3])]
    assert properties[0]["qlora.decision"] == "PROMOTE"
    assert float(properties[0]["qlora.cohort.task.low"]) > 0.1
    assert properties[1] == {"qlora.contract": "task-gain", "qlora.control": "TrainingRows", "qlora.status": "caught"}
    assert len(suite.findall("testcase")) == len(outcome.receipt["predicate"]["results"])


def test_every_report_tells_hold_from_held(project, qlora):
    outcome = project.gate(paths=["contracts/test_task_gain.py"])
    markdown = qlora("report", "--format", "markdown").text
    for text in (outcome.text, markdown, REPORT.read_text(), load_receipt()._repr_html_()):
        assert "the adapter is not promoted, because " in text
        assert 'HOLD means "do not ship yet"; "held" means "passed". 1 of ' in html.unescape(text)


def test_a_run_in_which_nothing_ran_replaces_the_last_report(project):
    assert project.gate().decision == "PROMOTE"
    assert project.gate("-k", "nothing").decision == "HOLD"
    assert "<h1>HOLD</h1>" in REPORT.read_text()
