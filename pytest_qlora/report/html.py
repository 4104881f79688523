"""The report: one page that needs no network."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from pytest_qlora.core.reply import Reply
from pytest_qlora.core.text import count, printable, signed
from pytest_qlora.core.units import format_size
from pytest_qlora.gate.comparison import Comparison, flattened
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.report import charts, views

GENERATOR = '<meta name="generator" content="pytest-qlora">'
_FILES = Path(__file__).with_name("page")


def page(receipt: Receipt, promoted: Comparison | None = None) -> str:
    run = receipt.predicate
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str and not value.isprintable() else value,
    )
    templates.filters |= {"size": format_size, "count": count, "flat": flattened}
    script, cohorts = (_FILES / "rows.js").read_text("utf-8"), views.cohort_rows(run)
    changes = [value for change in (promoted.cohorts if promoted else []) for value in (change.low, change.high)]
    return templates.get_template("report.html").render(
        receipt=receipt,
        run=run,
        headline=views.headline(run),
        measured_on=views.measured_on(run),
        asked_in=views.asked_in(run),
        signed=signed,
        cases=views.cases(run),
        cohorts=cohorts,
        forest=charts.forest_scale(cohorts),
        promoted=promoted,
        promoted_scale=charts.Scale.around([0, *changes]),
        memory=charts.memory_chart(run),
        ledger=charts.byte_ledger(run),
        frontier=charts.frontier_chart(run),
        losses=charts.loss_chart(run),
        rows=_embedded(_rows(run)),
        style=Markup((_FILES / "report.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _rows(run: Predicate) -> list[list[Any]]:
    """In the order that rows.js unpacks them."""
    scored = run.cohort_evidence()
    # A slice's rows are its cohort's too.
    names = [name for name in scored if name in run.cohorts or name.rpartition("[")[0] not in scored]
    return [
        [
            name,
            f"{pair['line']} of {pair['cohort']}" if pair.get("cohort") else pair["line"],
            pair["prompt"],
            pair["reference"],
            pair["seen_in_training"],
            *(_side(pair[side]) for side in ("base", "adapter")),
        ]
        for name in names
        for pair in scored[name].data["pairs"]
        if not pair.get("cohort") or pair["adapter"]["text"] is not None  # Of a habit, only the rows that lose it.
    ]


def _side(answer: dict[str, Any]) -> list[Any]:
    parts = {key: answer[key] for key in ("text", "tool_calls", "call_text") if key in answer}
    text = None if answer["text"] is None else Reply(**parts).spoken
    thought = [answer.get("reasoning", ""), answer.get("open_thought", False)]
    return [answer["score"], text, answer["truncated"], *thought * any(thought)]


def _embedded(data: object) -> Markup:
    """Without a "<", nothing can end the script element that holds it."""
    return Markup(json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATOR.encode() in file.read(400)


def beside(receipt: Path) -> Path:
    """Where a receipt's report goes."""
    stem = receipt.name.removesuffix(".json").removesuffix(".dsse")
    return receipt.with_name(f"{'report' if stem == 'receipt' else stem}.html")
