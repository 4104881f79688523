"""Markdown: the summary for a pull request, and the model card."""

import json
import re
from collections.abc import Iterable, Sequence

from pytest_qlora.core.text import count, printable, signed
from pytest_qlora.gate.comparison import Comparison
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.report.views import (
    COHORT_COLUMNS,
    adapter_line,
    asked_in,
    baseline_rows,
    cases,
    cohort_rows,
    headline,
    hold_note,
    measured_on,
    scope,
)

_MOST_CHARACTERS = 500
_MOST_ROWS = 60
"""Tables and lists are cut, because a comment on a pull request may have at most 65,536 characters."""


def summary(receipt: Receipt, promoted: Comparison | None = None) -> str:
    """Render the summary of a run for a pull request."""
    run = receipt.predicate
    lines = [f"## qlora: {run.decision}", "", literal(f"{headline(run)}. {adapter_line(receipt)}."), ""]
    lines += _bullets("", run.reasons)
    lines += [line for sentence in hold_note(run) for line in (literal(sentence), "")]
    lines += _scope(receipt)
    lines += _results(receipt, "###")
    if promoted and promoted.cohorts:
        lines += [f"### Against {literal(promoted.label)}", ""]
        lines += _table(
            ("Cohort", "Rows", "Before", "Now", "Change (95% interval)"),
            [
                (c.name, f"{c.rows:,}", f"{c.before:.3f}", f"{c.after:.3f}", signed(c.delta, c.low, c.high))
                for c in promoted.cohorts
            ],
        )
    return "\n".join([*lines, literal(f"{measured_on(run)}, {run.finished}. Receipt {run.checksum[:12]}."), ""])


def model_card(receipt: Receipt) -> str:
    """Render the README.md of a release."""
    run = receipt.predicate
    base = run.base.model if run.base else "an unknown base"
    commit = run.base.revision if run.base else None
    # A JSON string is valid YAML. The Hub accepts only a Hub id as `base_model`.
    front = [
        "---",
        "library_name: peft",
        *([f"base_model: {json.dumps(base)}"] if commit else []),
        "tags: [lora]",
        "---",
    ]
    settings = [
        (f"{table}.{key}", json.dumps(value, ensure_ascii=False))
        for table in ("quantization", "lora", "training")
        for key, value in (run.recipe.get(table) or {}).items()
    ]
    identity = [
        ("Model", base),
        ("Commit", commit or "none: it was a local folder"),
        ("Fingerprint of its weights", run.base.weights_fingerprint if run.base else ""),
        ("Judged in", run.environment.dtype if run.environment else ""),
        *_loaded_as(receipt),
    ]
    lines = [*front, "", f"# A LoRA adapter for {literal(base)}", ""]
    lines += [literal(f"{run.decision} on {run.finished}: {headline(run)}. {measured_on(run)}."), ""]
    lines += _scope(receipt)
    lines += ["`qlora verify receipt.json` checks this folder. `requirements.lock` has the libraries' versions.", ""]
    lines += ["## Base", "", *_table(("Property", "Value"), identity), "## Results", "", *_results(receipt, "##")]
    if settings:
        lines += ["## Settings", "", *_table(("Key", "Value"), settings)]
    lines += ["## Data and code", "", *_table(("File", "SHA-256"), run.inputs.items())]
    return "\n".join([*lines, "## Files", "", *_table(("File", "SHA-256"), receipt.shipped.items())])


def literal(text: object) -> str:
    """Escape text so that Markdown shows it as it is, on one line, with no markup, HTML, link or mention."""
    line = " ".join(printable(str(text)).split())
    line = line if len(line) <= _MOST_CHARACTERS else f"{line[: _MOST_CHARACTERS - 3]}..."
    line = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= |$)", r"\\\g<0>", line)
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # GitHub looks for mentions and addresses after decoding entities, so a word joiner breaks them up.
    return re.sub(r"@|:(?=//)|\bwww(?=\.)", r"\g<0>&#8288;", line)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(literal, row))} |" for row in rows]
    rest = [f"And {count(len(lines) - _MOST_ROWS, 'more row')} in the receipt.", ""] * (len(lines) > _MOST_ROWS)
    return [f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines[:_MOST_ROWS], "", *rest] if lines else []


def _bullets(title: str, items: Sequence[str]) -> list[str]:
    return [*([title, ""] if title else []), *(f"- {literal(i)}" for i in items[:_MOST_ROWS]), ""] if items else []


def _results(receipt: Receipt, heading: str) -> list[str]:
    run = receipt.predicate
    cohorts = [row.cells for row in (*cohort_rows(run), *baseline_rows(run))]
    contracts = [
        (case.title, case.status.replace("_", " "), case.caught, case.candidate.message if case.candidate else "")
        for case in cases(run)
    ]
    return [
        *_table(COHORT_COLUMNS, cohorts),
        *(line for sentence in asked_in(run) for line in (f"{literal(sentence)}.", "")),
        *_table(("Contract", "Status", "Controls caught", "Finding"), contracts),
        *_bullets(f"{heading} Waived", [f"{name}: {why}" for name, why in run.waived.items()]),
        *_bullets(f"{heading} Not verified", run.unverified),
    ]


def _scope(receipt: Receipt) -> list[str]:
    return [line for sentence in scope(receipt.predicate) for line in (f"> {sentence}", "")]


def _loaded_as(receipt: Receipt) -> list[tuple[str, str]]:
    """Return a table row for the model class that the adapter's keys fit. A multimodal base has several classes."""
    audits = (evidence.data for evidence in receipt.predicate.evidence.values() if evidence.kind == "AdapterFiles")
    layouts = filter(None, ((data.get("contents") or {}).get("layout") for data in audits))
    return [("Class that the adapter fits", layout["architecture"]) for layout in layouts][:1]
