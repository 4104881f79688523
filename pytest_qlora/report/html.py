"""The HTML report, which is one page that needs no network, and a receipt's table for notebooks."""

import base64
import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from pytest_qlora.core.frozen import plain
from pytest_qlora.core.text import count, printable, signed
from pytest_qlora.core.units import format_size
from pytest_qlora.gate.comparison import Comparison, flattened
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.report import charts, views
from pytest_qlora.report.rows import receipt_records, said, scored, telling_pairs
from pytest_qlora.subjects.quality.checks.scorecard import errors, scorecard
from pytest_qlora.subjects.quality.descriptions import what_it_measures
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores

GENERATOR = '<meta name="generator" content="pytest-qlora">'
_FILES = Path(__file__).with_name("page")


def page(receipt: Receipt, promoted: Comparison | None = None) -> str:
    """Render a receipt's report. `promoted` adds its comparison with the current release."""
    run = receipt.predicate
    cohorts, judged = [*views.cohort_rows(run), *views.baseline_rows(run)], [j for _, j in views.own_judgements(run)]
    changes = [value for change in (promoted.cohorts if promoted else []) for value in (change.low, change.high)]
    tasks = {j.cohort for j in judged if j.check in ("improves", "reaches", "passes_every_row")}
    failed = {j.cohort for j in judged if j.status == "violated"}
    all_scores = sorted(scored(run), key=lambda scores: (scores.title not in failed, scores.title not in tasks))
    return render(
        "report.html",
        receipt=receipt,
        run=run,
        headline=views.headline(run),
        hold_note=views.hold_note(run),
        adapter=views.adapter_line(receipt),
        scope=views.scope(run),
        measured_on=views.measured_on(run),
        asked_in=views.asked_in(run),
        tasks=[(scores, scorecard(scores)) for scores in all_scores if scores.title in tasks and scores.held_out],
        floors=[judgement for judgement in judged if judgement.check == "reaches"],
        measures=what_it_measures,
        cases=views.cases(run),
        cohorts=cohorts,
        forest=charts.forest_scale(cohorts),
        promoted=promoted,
        promoted_scale=charts.Scale.around([0, *changes]),
        memory=charts.memory_chart(run),
        ledger=charts.byte_ledger(run),
        frontier=charts.frontier_chart(run),
        losses=charts.loss_chart(run),
        rows=embedded_rows(all_scores, tasks),
    )


def render(template: str, **values: Any) -> str:
    """Render a template that extends frame.html, with the style sheet and script inlined."""
    script = (_FILES / "rows.js").read_text("utf-8")
    return (
        _templates()
        .get_template(template)
        .render(
            values,
            signed=signed,
            style=Markup((_FILES / "report.css").read_text("utf-8")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def notebook_table(sentences: Sequence[str], head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return _templates().get_template("notebook.html").render(sentences=sentences, head=head, lines=lines)


def embedded_rows(all_scores: Sequence[CohortScores], tasks: Collection[str | None]) -> Markup:
    """Encode the rows for rows.js, each cohort's errors first. Outside a task, an error is a loss against the base."""
    rows = []
    for scores in all_scores:
        wrong = [pair for pair in errors(scores) if scores.title in tasks or not pair.delta >= 0]
        listed = set(map(id, wrong))
        for pair in (*wrong, *(pair for pair in telling_pairs(scores) if id(pair) not in listed)):
            line = f"{pair.line} of {pair.cohort}" if pair.cohort else pair.line
            flags = [pair.seen_in_training, id(pair) in listed, scores.other_side]
            rows.append(
                [
                    scores.title,
                    line,
                    pair.prompt,
                    pair.reference,
                    *flags,
                    _answer_fields(pair.base),
                    _answer_fields(pair.adapter),
                ]
            )
    # Every "<" is escaped, so that no row can close the script element that contains the JSON.
    return Markup(json.dumps(plain(rows), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATOR.encode() in file.read(400)


def beside(receipt: Path) -> Path:
    """Return the path of the report that belongs to a receipt."""
    stem = receipt.name.removesuffix(".json").removesuffix(".dsse")
    return receipt.with_name(f"{'report' if stem == 'receipt' else stem}.html")


class ReceiptRows(list[dict[str, Any]]):
    """A list with a dict for each scored row. `cohorts` has one for each comparison with the base or a baseline."""

    def __init__(self, receipt: Receipt) -> None:
        super().__init__(receipt_records(run := receipt.predicate))
        self.decision, self.reasons, self.unverified = run.decision, run.reasons, run.unverified
        self._changes = [*views.cohort_rows(run), *views.baseline_rows(run)]
        self.cohorts = [asdict(row) for row in self._changes]
        self._lead = [
            f"{run.decision}: {views.headline(run)}",
            views.adapter_line(receipt),
            *views.hold_note(run),
            *views.scope(run),
            *run.reasons,
        ]

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list(self)

    def _repr_html_(self) -> str:
        return notebook_table(self._lead, views.COHORT_COLUMNS, [row.cells for row in self._changes])

    def __repr__(self) -> str:
        return printable(f"<{len(self):,} scored rows of a receipt: {self._lead[0]}>")


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str and not value.isprintable() else value,
    )
    templates.filters |= {"size": format_size, "count": count, "flat": flattened}
    return templates


def _answer_fields(answer: Answer) -> list[Any]:
    thought = [answer.reasoning, answer.open_thought]
    return [answer.score, said(answer), answer.truncated, *thought * any(thought)]
