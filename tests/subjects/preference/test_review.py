"""The human-review contract: the draw, the two sheets, importing, and the gate."""

import csv
import io
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pytest_qlora import checks
from pytest_qlora.cli import build_app
from pytest_qlora.core.errors import BadInput
from pytest_qlora.gate.recomputing import evidence_of
from pytest_qlora.gate.withholding import withhold
from pytest_qlora.subjects.preference.evidence import Mark, Marks, Matchup, Reviewed, Sheet
from pytest_qlora.subjects.preference.review import draw
from pytest_qlora.subjects.preference.sheets import read_marks, sheet_csv, sheet_page
from tests.support.project import QUALITY

MARKUP = [
    "<script>document.title = 'ran'</script>",
    "</div></form><img src=x onerror=\"document.title = 'ran'\">",
    "<b>bold</b> &amp; {{ 7 * 7 }} <!-- 你好",
]
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]


def matchup(answer="tuned"):
    return Matchup(source="c", line=1, prompt="p", reference=None, base_text="plain", adapter_text=answer)


def sheet_of(pool, rows=100):
    return Sheet(adapter_digest="a", base_fingerprint="b", criteria=["right"], items=draw(pool, rows, "seed"))


def marks_on(sheet, outcome, rating=0):
    """`outcome(item)` is the adapter's: 1, 0, -1, or None to skip the item. `rating` is its lead in points."""
    items = {}
    for number, item in enumerate(sheet.items, start=1):
        if outcome(item) is not None:
            sign = 1 if item.adapter_is_a else -1
            a_is = ["tie", "better", "worse"][sign * outcome(item)]
            items[number] = Mark(a_is=a_is, ratings={"right": (3 + sign * rating, 3)})
    return Marks(sheet=sheet.id, items=items)


def verdict_on(sheet, *marks, adapter="a", base="b"):
    reviewers = {str(at): one for at, one in enumerate(marks)}
    review = Reviewed(
        adapter_digest=adapter, base_fingerprint=base, sheet=sheet, sheet_id=sheet and sheet.id, reviewers=reviewers
    )
    return checks.reviewers_prefer(review, win_rate_at_least=0.5, rating_loss_at_most=0.5)


def test_the_draw_is_stratified_balanced_and_mixed():
    items = draw([(matchup(), 1)] * 900 + [(matchup(), 0)] * 100, 40, "seed")
    assert Counter((i.stratum, i.weight, i.adapter_is_a) for i in items) == {
        (stratum, weight, side): 10 for stratum, weight in [("pass", 45), ("fail", 5)] for side in (True, False)
    }
    assert len({(item.stratum, item.adapter_is_a) for item in items[:20:2]}) > 2
    assert Counter(i.stratum for i in draw([(matchup(), 1)] * 90 + [(matchup(), 0)] * 3, 40, "s"))["pass"] == 37


def test_oversampled_failures_do_not_drag_the_win_rate():
    sheet = sheet_of([(matchup(), 1)] * 900 + [(matchup(), 0)] * 100)
    verdict = verdict_on(sheet, marks_on(sheet, lambda item: 1 if item.stratum == "pass" else -1))
    assert (verdict.status, verdict.figures["win_rate"]) == ("held", pytest.approx(0.9))


def test_verdicts_and_ratings_are_unblinded():
    sheet = sheet_of([(matchup(), 1)] * 50)
    assert verdict_on(sheet, marks_on(sheet, lambda item: -1)).violations[0].code == "review.win_rate"
    assert verdict_on(sheet, marks_on(sheet, lambda item: 1, rating=-2)).violations[0].code == "review.rating"
    always_a = verdict_on(sheet, marks_on(sheet, lambda item: 1 if item.adapter_is_a else -1))
    assert (always_a.status, always_a.figures["win_rate"]) == ("inconclusive", 0.5)


def test_neither_skipping_items_nor_more_reviewers_is_more_evidence():
    sheet = sheet_of([(matchup(str(at)), 1) for at in range(50)])
    some = marks_on(sheet, lambda item: 1 if int(item.adapter_text) < 25 else None)
    assert "no verdict yet on 25 items" in verdict_on(sheet, some).doubt.message
    assert verdict_on(sheet, some, some, some).figures["interval"] == verdict_on(sheet, some).figures["interval"]
    assert verdict_on(sheet).doubt.code == verdict_on(None).doubt.code == "review.no_verdicts"


def test_verdicts_on_anything_else_are_refused():
    sheet = sheet_of([(matchup(), 1)] * 50)
    marks = marks_on(sheet, lambda item: 1)
    flipped = [item.model_copy(update={"adapter_is_a": True}) for item in sheet.items]
    edited = verdict_on(sheet.model_copy(update={"items": flipped}), marks)
    for verdict in (verdict_on(sheet, marks, adapter="x"), verdict_on(sheet, marks, base="x"), edited):
        assert verdict.violations[0].code == "review.other_adapter"


def test_the_sheets_do_not_tell_which_is_which():
    sheet = sheet_of([(matchup(), score) for score in (0, 1, 1, 0)])
    swap = {"base_text": "tuned", "adapter_text": "plain", "stratum": "other", "weight": 9, "source": "d", "line": 7}
    items = [item.model_copy(update=swap | {"adapter_is_a": not item.adapter_is_a}) for item in sheet.items]
    mirror = sheet.model_copy(update={"items": items, "adapter_digest": "z"})
    for render in (sheet_csv, sheet_page):
        assert render(sheet).replace(sheet.id, "") == render(mirror).replace(mirror.id, "")


def table(text):
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))


def save(file, rows, encoding="utf-8", **dialect):
    with file.open("w", encoding=encoding, newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return file


def test_no_cell_of_the_csv_is_a_formula():
    awkward = 'a,"b"\n=2'
    rows = table(sheet_csv(sheet_of([(matchup(answer), 1) for answer in [*FORMULAS, awkward]])))
    answers = {row[column] for row in rows for column in ("answer_a", "answer_b")}
    assert answers == {"plain", awkward, *(f"'{formula}" for formula in FORMULAS)}


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("cp1252", ";"), ("utf-16", "\t")])
def test_a_sheet_comes_back_from_any_spreadsheet(tmp_path, encoding, delimiter):
    sheet = sheet_of([(matchup("é;\n" * 50_000), 1)] * 3)
    rows = table(sheet_csv(sheet))
    rows[2] |= {"a_is": " Worse", "right_a": "2.0", "right_b": "5", "note": "trop sévère"}
    marks = read_marks(save(tmp_path / "v.csv", rows[::-1], encoding, delimiter=delimiter), sheet)
    assert marks.items == {3: Mark(a_is="worse", ratings={"right": (2, 5)}, comment="trop sévère")}


@pytest.mark.parametrize(
    ("encoding", "note", "warns"),
    [("cp1251", "плохо", True), ("shift_jis", "悪い、", True), ("cp1251", "bad", False), ("utf-8", "плохо", False)],
)
def test_a_note_in_a_guessed_encoding_is_imported_with_a_warning(tmp_path, caplog, encoding, note, warns):
    sheet = sheet_of([(matchup("ответ"), 1)])
    rows = [row | {"a_is": "tie", "right_a": "3", "right_b": "3", "note": note} for row in table(sheet_csv(sheet))]
    mark = read_marks(save(tmp_path / "v.csv", rows, encoding), sheet).items[1]
    assert (mark.a_is, mark.comment != note) == ("tie", warns)
    assert ("read as cp1252, so notes may have wrong characters (row 2)" in caplog.text) is warns


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"a_is": "good"}, "row 3: a_is must be better, tie or worse"),
        ({"right_b": "6"}, "right_b must be a whole number from 1 to 5"),
        ({"right_a": ""}, "right_a must be"),
        ({"item": "1"}, "item 1 is there twice"),
        ({"item": "3"}, "from 1 to 2"),
        ({"sheet": "s0"}, "review.other_adapter"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, words):
    sheet = sheet_of([(matchup(), 1)] * 2)
    first, second = (row | {"a_is": "tie", "right_a": "3", "right_b": "3"} for row in table(sheet_csv(sheet)))
    with pytest.raises(BadInput, match=words):
        read_marks(save(tmp_path / "v.csv", [first, second | change]), sheet)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_chromium(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    sheet = sheet_of([(matchup(answer).model_copy(update={"prompt": answer}), 1) for answer in MARKUP])
    file = tmp_path / "review.html"
    file.write_text(sheet_page(sheet), encoding="utf-8")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requested, errors = browser.new_page(offline=True), set(), []
        page.on("request", lambda request: requested.add(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(file.as_uri())
        shown = [text for item in sheet.items for text in (item.prompt, *item.shown)]
        assert page.locator(".text").all_text_contents() == shown
        assert (page.title(), page.locator("main img, main b, main script").count()) == ("Blind review", 0)

        for number, words in [(1, "A is better"), (3, "B is better")]:
            form = page.locator(f"[data-item='{number}']")
            form.get_by_label(words).check()
            form.get_by_role("group", name="A: right").get_by_label("4").check()
            form.get_by_role("group", name="B: right").get_by_label("2").check()
        form.get_by_label("Note").fill('=cmd, "so"')
        form.get_by_label("Note").press("Enter")
        page.reload()
        assert page.get_by_role("status").text_content() == "2 of 3 done"
        page.screenshot(path=tmp_path / "page.png")
        with page.expect_download() as download:
            page.get_by_role("button", name="Save verdicts").click()
        marks = read_marks(Path(download.value.path()), sheet)
    assert (requested, errors) == ({file.as_uri()}, [])
    assert marks.items == {
        1: Mark(a_is="better", ratings={"right": (4, 2)}),
        3: Mark(a_is="worse", ratings={"right": (4, 2)}, comment='\'=cmd, "so"'),
    }


def qlora(*arguments):
    return CliRunner().invoke(build_app(), ["review", *map(str, arguments)], catch_exceptions=False)


def fill(file, to, *, spiteful=False):
    rows = table(file.read_text(encoding="utf-8"))
    for row in rows:
        a, b = (5 if (row[f"answer_{side}"] == row["reference"]) != spiteful else 1 for side in "ab")
        row |= {"a_is": "tie" if a == b else "better" if a > b else "worse"}
        row |= {"correct_a": a, "correct_b": b, "helpful_a": 3, "helpful_b": 3}
    return save(to, rows)


def test_from_sheet_to_decision(project):
    project.use(*QUALITY, "human-review")
    project.recipe["review"] = {}
    waiting = project.gate()
    assert (waiting.decision, waiting.statuses("human-review", "OtherAdaptersSheet")) == ("HOLD", ["caught"])
    assert "review.no_verdicts" in waiting.reasons

    sheet = Path(json.loads(qlora("--json").stdout)["csv"])
    filled = fill(sheet, sheet).read_bytes()
    begun = save(project.root / "begun.csv", table(filled.decode())[:10])
    assert "review.inconclusive" in qlora("--import", begun, "--reviewer", "../Ana").stdout
    assert "50 items to review" in qlora().stdout
    assert sheet.read_bytes() == filled
    assert qlora("--import", sheet, "--reviewer", "../Ana").exit_code == 0
    assert (sheet.parent / "verdicts" / "Ana.json").is_file()
    assert project.gate().decision == "PROMOTE"
    assert CliRunner().invoke(build_app(), ["verify", "qlora-out/receipt.json"]).exit_code == 0

    spite = fill(sheet, project.root / "Ana.csv", spiteful=True)
    with pytest.raises(BadInput, match="already has another verdict"):
        qlora("--import", spite)
    assert qlora("--import", spite, "--replace").exit_code == 1
    rejected = project.gate()
    assert rejected.decision == "REJECT"
    assert all(code in rejected.text for code in ("review.win_rate", "review.rating"))


@pytest.mark.slow
def test_verdicts_do_not_carry_over_to_another_adapter(project):
    project.use("human-review")
    project.recipe["review"] = {}
    other = project.copy_of_the_candidate("other")
    project.overwrite_tensors(other, "layers.0.self_attn.q_proj.lora_B", b"\0")
    sheet = Path(json.loads(qlora("--json").stdout)["csv"])
    qlora("--import", fill(sheet, sheet))
    with pytest.raises(BadInput, match=r"review\.other_adapter"):
        qlora("--import", sheet, "--adapter", other)
    assert "1 sheet for other adapters" in project.gate("--qlora-adapter", str(other)).reasons

    folder = Path(json.loads(qlora("--json", "--adapter", other).stdout)["csv"]).parent
    with pytest.raises(BadInput, match=r"review\.other_adapter"):
        qlora("--import", sheet, "--adapter", other)
    shutil.copytree(sheet.parent, folder, dirs_exist_ok=True)
    assert project.gate("--qlora-adapter", str(other)).decision == "REJECT"


def test_a_receipt_that_withholds_the_text_still_gives_the_verdict():
    sheet = sheet_of([(matchup(), 1)] * 50)
    verdict = verdict_on(sheet, marks_on(sheet, lambda item: 1))
    again, kept = withhold(verdict, evidence_of(verdict.evidence), set(), set())
    assert (kept.kind, again.figures) == ("Reviewed", verdict.figures)
    assert "tuned" not in json.dumps(kept.data)


@pytest.mark.parametrize("above", [[], [["Review of the adapter, May"]], [["Review", "", "by A"], []]])
@pytest.mark.parametrize("kind", [",", ";", "\t", "xlsx"])
def test_a_sheet_reads_the_same_below_a_title_and_as_a_workbook(tmp_path, above, kind):
    import openpyxl

    sheet, file = sheet_of([(matchup(), 1)] * 4), tmp_path / "sheet"
    header, *items = csv.reader(io.StringIO(sheet_csv(sheet).removeprefix("\ufeff")))
    table = [*above, [name.title() for name in header], *([*item[:6], "better", 4, 2, ""] for item in items)]
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(file)
    else:
        with file.open("w", newline="") as out:
            csv.writer(out, delimiter=kind).writerows(table)
    assert read_marks(file, sheet).items == dict.fromkeys((1, 2, 3, 4), Mark(a_is="better", ratings={"right": (4, 2)}))
