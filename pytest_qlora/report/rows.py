"""Cohorts and scored rows as flat records and CSV, and the run as properties for JUnit XML."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_qlora.core.text import inert, printable
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.report.views import baseline_rows, cohort_rows
from pytest_qlora.subjects.quality.evidence import Answer, BaselineScores, CohortScores, Pair

_KINDS: dict[str, type[CohortScores]] = {"CohortScores": CohortScores, "BaselineScores": BaselineScores}
_COHORT_CSV_COLUMNS = ("contract", "scorer", "rows", "base", "adapter", "delta", "low", "high", "limit", "status")


def scored(run: Predicate) -> list[CohortScores]:
    """List each set of scores that the candidate was judged on, once. Slices are left out, since they repeat rows."""
    keys = dict.fromkeys(j.evidence for result in run.results if not result.control for j in result.judgements)
    evidence = (run.evidence[key] for key in keys)
    found = [_KINDS[item.kind].model_validate(item.data) for item in evidence if item.kind in _KINDS]
    # One check may have taken more rounds of a cohort than another.
    by_title = {scores.title: scores for scores in found} | {
        s.title: s for s in sorted(found, key=lambda s: len(s.pairs))
    }
    return [s for s in by_title.values() if s.name in run.cohorts or s.name.rpartition("[")[0] not in by_title]


def telling_pairs(scores: CohortScores) -> list[Pair]:
    """List the rows worth showing. A habit repeats the cohorts' rows, so only those that lose the habit are listed."""
    return [pair for pair in scores.pairs if not pair.cohort or pair.adapter.text is not None]


def said(answer: Answer) -> str | None:
    """Return the text to show for an answer, or None if it was scored without generating any."""
    return answer.chosen_text or (None if answer.text is None else answer.spoken)


def records(scores: CohortScores) -> list[dict[str, Any]]:
    """Return one flat dict for each row worth showing."""
    return [
        {
            "cohort": scores.title,
            "line": pair.line,
            "prompt": pair.prompt,
            "reference": pair.reference,
            "answer": said(pair.adapter),
            "score": pair.adapter.score,
            "base_answer": said(pair.base),
            "base_score": pair.base.score,
            "reference_class": pair.reference_class,
            "answer_class": pair.adapter.answer_class,
            "unknown_label": pair.adapter.unknown_class,
            "valid_json": pair.adapter.valid_json,
            "wrong_fields": ", ".join(name for name, right in pair.adapter.fields.items() if not right),
            "reasoning": pair.adapter.reasoning,
            "truncated": pair.adapter.truncated,
            "seen_in_training": pair.seen_in_training,
            "slice": pair.slice or pair.cohort,
        }
        for pair in telling_pairs(scores)
    ]


def receipt_records(run: Predicate) -> list[dict[str, Any]]:
    return [row for scores in scored(run) for row in records(scores)]


def cohorts_csv(receipt: Receipt) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["cohort", *_COHORT_CSV_COLUMNS])
    for row in (*cohort_rows(receipt.predicate), *baseline_rows(receipt.predicate)):
        writer.writerow(_cell(getattr(row, column)) for column in ("name", *_COHORT_CSV_COLUMNS))
    return text.getvalue()


def records_csv(records: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [*records[:1], *(map(_cell, record.values()) for record in records)]
    )
    return text.getvalue()


def suite_properties(receipt: Receipt) -> dict[str, str]:
    """Return the run's decision and cohort scores as properties of the JUnit test suite."""
    run = receipt.predicate
    found = {
        "decision": run.decision,
        "reasons": "; ".join(run.reasons),
        "single_purpose": "true" * run.single_purpose,
        "receipt": run.checksum,
        "adapter": receipt.shipped.get(WEIGHTS, ""),
        "device": run.environment.device.name if run.environment else "",
    }
    for row in cohort_rows(run):
        found |= {f"cohort.{row.name}.{key}": f"{getattr(row, key):.6g}" for key in ("base", "adapter", "low", "high")}
    return {printable(f"qlora.{name}"): printable(value) for name, value in found.items() if value}


def _cell(value: object) -> object:
    return inert(printable(value)) if isinstance(value, str) else value
