"""The check on an audit of the training data."""

import stat

from pytest_qlora.checks.findings import (
    TEMPLATE_DATE,
    TEMPLATE_FINDINGS,
    TEMPLATE_LIMITS,
    refuse_shares,
    shown,
    weigh,
    worded,
)
from pytest_qlora.checks.recording import check
from pytest_qlora.core.evidence.data import LEAKAGE_IN_TEXT, DataAudit, Finding
from pytest_qlora.core.text import count, excerpt, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.data.reading.formats import unread_note

_MAP = "if the answers are in another column, name it: columns = { prompt = ..., completion = ... } or --column"
_FINDINGS = {
    "missing_answer": ("have no answer", _MAP),
    "empty_answer": ("have an empty answer", "they teach the model to say nothing; fill them in or remove them"),
    "empty_prompt": ("have an empty prompt", "fill them in or remove them"),
    "duplicate": ("repeat an earlier row exactly", "`qlora split --drop-duplicates` removes them"),
    "conflicting_labels": ("give another label than an earlier row with the same prompt", "keep the right one"),
    "conflicting_answers": ("answer an earlier row's prompt in other words", ""),
    "near_duplicate": ("nearly repeat an earlier row", ""),
    "past_context": ("are longer than the base's context", "lower max_length, or shorten them"),
}


@check
def data_is_sound(
    data: DataAudit,
    *,
    truncated: float,
    duplicates: float,
    conflicts: float,
    leaked: float,
    near_duplicates: float | None = None,
    personal_data: float | None = None,
    private_files: bool = False,
) -> Verdict:
    """Each limit is the share of rows that is allowed. Findings within a limit, or without one, are warnings."""
    refuse_shares(truncated=truncated, duplicates=duplicates, conflicts=conflicts, leaked=leaked)
    refuse_shares(near_duplicates=near_duplicates or 0, personal_data=personal_data or 0)
    lengths, total = data.lengths, data.rows
    verdict = Verdict(
        f"{count(total, 'row')}, {data.supervised_tokens:,} of {count(data.tokens, 'token')} supervised; "
        f"tokens a row: p50 {lengths.p50:,}, p90 {lengths.p90:,}, p99 {lengths.p99:,}, max {lengths.max:,}",
        figures={"rows": total, "supervised_tokens": data.supervised_tokens, "lengths": lengths.model_dump()},
        details=shown(data.samples),
    )
    if not total:
        verdict.doubt = Violation(code="evidence.empty", message="there are no rows")
    limits = {
        "duplicate": duplicates,
        "conflicting_labels": conflicts,
        "conflicting_answers": None,
        "past_context": None,
        "near_duplicate": near_duplicates,
    }
    for kind, (what, fix) in _FINDINGS.items():
        if finding := data.findings.get(kind):
            weigh(verdict, worded(f"data.{kind}", finding, total, what, fix), finding.rows, total, limits.get(kind, 0))
    _judge_lengths(verdict, data, truncated)
    _judge_overlaps(verdict, data, leaked, near_duplicates)
    if finding := data.findings.get("personal_data"):
        kinds = ", ".join(f"{kind} {rows:,}" for kind, rows in sorted(data.personal_data.items()))
        fix = "a model can repeat what it was trained on; `qlora split --mask` replaces it"
        found = worded("data.personal_data", finding, total, f"hold personal data: {kinds}", fix)
        weigh(verdict, found, finding.rows, total, personal_data)
    _judge_template(verdict, data)
    _judge_files(verdict, data, private_files)
    return verdict


def _judge_lengths(verdict: Verdict, data: DataAudit, limit: float) -> None:
    if data.max_length is None:
        verdict.unverified.append("truncation of training rows: no max_length applies")
    if finding := data.findings.get("long"):
        what = "are over the 1,024 tokens at which TRL cuts by default"
        verdict.warnings.append(
            worded("data.long", finding, data.rows, what, "give the max_length that you train with")
        )
    cut, dropped = (data.findings.get(kind, Finding(rows=0, lines=[])) for kind in ("truncated", "dropped"))
    if rows := cut.rows + dropped.rows:
        note = f"{cut.rows:,} truncated, and {dropped.rows:,} dropped with no answer left"
        both = Finding(rows=rows, lines=sorted(cut.lines + dropped.lines), note=note)
        fix = f"{data.lengths.p99:,} would keep 99% whole, and {data.lengths.max:,} all"
        found = worded("data.truncated", both, data.rows, f"do not fit max_length = {data.max_length}", fix)
        weigh(verdict, found, rows, data.rows, limit)


def _judge_overlaps(verdict: Verdict, data: DataAudit, limit: float, near_limit: float | None) -> None:
    verdict.unverified += [LEAKAGE_IN_TEXT] * bool(data.overlaps and any("text" in file.formats for file in data.files))
    for overlap in data.overlaps:
        for code, finding, verb, most in (
            ("data.leakage", overlap.same, "are also in", limit),
            ("data.near_leakage", overlap.near, "are nearly in", near_limit),
        ):
            if finding:
                what, fix = f"of {overlap.held_out} {verb} {overlap.source}", "`qlora split` keeps such rows together"
                weigh(verdict, worded(code, finding, overlap.of_rows, what, fix), finding.rows, overlap.of_rows, most)


def _judge_template(verdict: Verdict, data: DataAudit) -> None:
    # These two depend on what is shipped with the adapter, which only the label masks know.
    limits = TEMPLATE_LIMITS | {"stop_token": None, "prompt_not_prefix": None}
    for kind, (what, fix) in TEMPLATE_FINDINGS.items():
        if finding := data.findings.get(kind):
            limit = limits.get(kind, 0)
            weigh(verdict, worded(f"masks.{kind}", finding, data.rows, what, fix), finding.rows, data.rows, limit)
    if "template_date" in data.findings:
        verdict.warnings.append(TEMPLATE_DATE)


def _judge_files(verdict: Verdict, data: DataAudit, private: bool) -> None:
    def warn(code: str, message: str) -> None:
        verdict.warnings.append(Violation(code=code, message=message))

    for index, file in enumerate(data.files):
        mode, training = file.mode or 0, index == 0
        exposed = mode & stat.S_IROTH and (private or (training and data.personal_data))
        if exposed or mode & stat.S_IWOTH:
            verb = "change" if mode & stat.S_IWOTH else "read"
            message = f"every user of this machine can {verb} {file.name} (mode {mode:o}); use `chmod o-rw`"
            (verdict.violations if private else verdict.warnings).append(
                Violation(code="data.permissions", message=message)
            )
        if file.skipped_lines:
            reasons = ", ".join(f"{count(lines, 'line')} {why}" for why, lines in file.skipped_lines.items())
            warn("data.skipped_lines", f"not read as rows in {file.name}: {reasons}")
        if file.unread_columns and "text" not in file.formats:
            warn("data.unread_columns", unread_note(file.name, file.unread_columns))
        elif training and file.unread_columns:
            unread = some_of(excerpt(name, 30) for name in file.unread_columns)
            warn("data.unread_columns", f"{file.name} is read as plain text, without {unread}; {_MAP}")
        if training and "text" in file.formats and len(file.formats) > 1:
            warn("data.mixed_formats", f"{count(file.formats['text'], 'row')} of plain text among conversations")
