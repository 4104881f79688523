"""The checks on the training rows and on the batches that the trainer builds from them."""

import stat

from pytest_qlora.core.checking import check
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, excerpt, printable, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.data.reading.formats import unread_note
from pytest_qlora.subjects.dataset.evidence import LEAKAGE_IN_TEXT, DataAudit, Finding, LabelMasks, ShownRow
from pytest_qlora.subjects.dataset.messages import (
    COLUMN_ADVICE,
    LOST_ROW_FINDINGS,
    MASK_FINDINGS,
    ROW_FINDINGS,
    TEMPLATE_FINDINGS,
)

__all__ = ["data_is_sound", "supervises_answers"]

_TEMPLATE_LIMITS: dict[str, float | None] = {
    **dict.fromkeys(("special_token", "turn_flags", "earlier_turn", "text_changed")),
    "text_lost": 0.05,  # A tokenizer may drop a rare character, but it is broken if it loses text in more rows.
}
"""The share of rows that may have each finding. The default is 0, and None means that the finding only warns."""
_TEMPLATE_DATE = Violation(
    code="masks.template_date",
    message="the chat template reads the clock, so a request is _violation_for differently each day; "
    "set training.chat_template_path to a copy with a fixed date in place of strftime_now",
)
_CODES = {"text_supervised": "prompt_supervised", "other_text": "prompt_not_prefix"}
"""Findings that are reported under another finding's code."""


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
    """Check the training rows for truncation, duplicates, conflicts, leakage, personal data and template damage.

    Each limit is the share of rows that may have the finding. A finding that is within its limit, or has no limit, is a
    warning. With `private_files`, a data file that other users can read or change is a violation.
    """
    _require_shares(truncated=truncated, duplicates=duplicates, conflicts=conflicts, leaked=leaked)
    _require_shares(near_duplicates=near_duplicates or 0, personal_data=personal_data or 0)
    lengths, total = data.lengths, data.rows
    verdict = Verdict(
        f"{count(total, 'row')}, {data.supervised_tokens:,} of {count(data.tokens, 'token')} supervised; "
        f"tokens a row: p50 {lengths.p50:,}, p90 {lengths.p90:,}, p99 {lengths.p99:,}, max {lengths.max:,}",
        figures={"rows": total, "supervised_tokens": data.supervised_tokens, "lengths": lengths.model_dump()},
        details=_sample_lines(data.samples),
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
    for kind, (what, fix) in ROW_FINDINGS.items():
        if finding := data.findings.get(kind):
            _add_by_limit(
                verdict,
                _violation_for(f"data.{kind}", finding, total, what, fix),
                finding.rows,
                total,
                limits.get(kind, 0),
            )
    _judge_lengths(verdict, data, truncated)
    _judge_overlaps(verdict, data, leaked, near_duplicates)
    if finding := data.findings.get("personal_data"):
        kinds = ", ".join(f"{kind} {rows:,}" for kind, rows in sorted(data.personal_data.items()))
        fix = "a model can repeat what it was trained on; `qlora split --mask` replaces it"
        found = _violation_for("data.personal_data", finding, total, f"hold personal data: {kinds}", fix)
        _add_by_limit(verdict, found, finding.rows, total, personal_data)
    _judge_template(verdict, data)
    _judge_files(verdict, data, private_files)
    return verdict


@check
def supervises_answers(masks: LabelMasks, *, rows_lost: float) -> Verdict:
    """Check that the trainer supervises only answers, each in full and up to its stop token.

    At most the share `rows_lost` of the rows may be truncated or dropped.
    """
    _require_shares(rows_lost=rows_lost)
    total, findings = masks.rows, masks.findings
    verdict = Verdict(
        f"{masks.rows_trained:,} of {count(total, 'row')} reach the model through {masks.collator}; "
        f"{masks.supervised_tokens:,} of {count(masks.tokens, 'token')} are supervised",
        figures={"rows": total, "rows_trained": masks.rows_trained, "supervised_tokens": masks.supervised_tokens},
        details=_sample_lines(masks.samples),
    )
    # The tokenizer occasionally merges an answer's first character into the prompt's last token, so allow a few.
    limits = _TEMPLATE_LIMITS | {"prompt_not_prefix": rows_lost}
    for kind, (what, fix) in MASK_FINDINGS.items():
        if finding := findings.get(kind):
            found = _violation_for(f"masks.{_CODES.get(kind, kind)}", finding, total, what, fix)
            _add_by_limit(verdict, found, finding.rows, total, limits.get(kind, 0))
    lost = sum(findings[kind].rows for kind in LOST_ROW_FINDINGS if kind in findings)
    for kind, (what, fix) in LOST_ROW_FINDINGS.items():
        if finding := findings.get(kind):
            code = "masks.all_masked" if kind == "removed" else f"masks.{kind}"
            _add_by_limit(verdict, _violation_for(code, finding, total, what, fix), lost, total, rows_lost)
    _judge_batches(verdict, masks)
    if not masks.supervised_tokens and not verdict.violations:
        verdict.violations.append(Violation(code="masks.all_masked", message="no token at all is supervised"))
    return verdict


def _judge_lengths(verdict: Verdict, data: DataAudit, limit: float) -> None:
    if data.max_length is None:
        verdict.unverified.append("truncation of training rows: no max_length applies")
    if finding := data.findings.get("long"):
        what = "are over the 1,024 tokens at which TRL cuts by default"
        verdict.warnings.append(
            _violation_for("data.long", finding, data.rows, what, "give the max_length that you train with")
        )
    cut, dropped = (data.findings.get(kind, Finding(rows=0, lines=[])) for kind in ("truncated", "dropped"))
    if rows := cut.rows + dropped.rows:
        note = f"{cut.rows:,} truncated, and {dropped.rows:,} dropped with no answer left"
        both = Finding(rows=rows, lines=sorted(cut.lines + dropped.lines), note=note)
        fix = f"{data.lengths.p99:,} would keep 99% whole, and {data.lengths.max:,} would keep all"
        found = _violation_for("data.truncated", both, data.rows, f"do not fit max_length = {data.max_length}", fix)
        _add_by_limit(verdict, found, rows, data.rows, limit)


def _judge_overlaps(verdict: Verdict, data: DataAudit, limit: float, near_limit: float | None) -> None:
    verdict.unverified += [LEAKAGE_IN_TEXT] * bool(data.overlaps and any("text" in file.formats for file in data.files))
    for overlap in data.overlaps:
        for code, finding, verb, most in (
            ("data.leakage", overlap.same, "are also in", limit),
            ("data.near_leakage", overlap.near, "are nearly in", near_limit),
        ):
            if finding:
                what, fix = f"of {overlap.held_out} {verb} {overlap.source}", "`qlora split` keeps such rows together"
                _add_by_limit(
                    verdict,
                    _violation_for(code, finding, overlap.of_rows, what, fix),
                    finding.rows,
                    overlap.of_rows,
                    most,
                )


def _judge_template(verdict: Verdict, data: DataAudit) -> None:
    # These two only warn here. They depend on the files shipped with the adapter, which only the label masks read.
    limits = _TEMPLATE_LIMITS | {"stop_token": None, "prompt_not_prefix": None}
    for kind, (what, fix) in TEMPLATE_FINDINGS.items():
        if finding := data.findings.get(kind):
            limit = limits.get(kind, 0)
            _add_by_limit(
                verdict, _violation_for(f"masks.{kind}", finding, data.rows, what, fix), finding.rows, data.rows, limit
            )
    if "template_date" in data.findings:
        verdict.warnings.append(_TEMPLATE_DATE)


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
            warn("data.unread_columns", f"{file.name} is read as plain text, without {unread}; {COLUMN_ADVICE}")
        if training and "text" in file.formats and len(file.formats) > 1:
            warn("data.mixed_formats", f"{count(file.formats['text'], 'row')} of plain text among conversations")


def _judge_batches(verdict: Verdict, masks: LabelMasks) -> None:
    if masks.packing_leak is not None and not masks.packing_leak <= masks.packing_noise:
        message = (
            f"a packed row's hidden states move by {masks.packing_leak:.1%} when the row before it changes; "
            'use packing_strategy = "bfd", or restart position_ids at each row and pass no attention_mask and no cache'
        )
        verdict.violations.append(Violation(code="masks.packing_leak", message=message))
    if finding := masks.findings.get("untrained_token"):
        message = (
            f"{count(finding.rows, 'supervised token')} cannot be told from others by the frozen head: {finding.note}; "
            'add "lm_head" to lora.modules_to_save, or use a base that was trained with these tokens'
        )
        verdict.violations.append(Violation(code="masks.untrained_token", message=message))
    if "template_date" in masks.findings:
        verdict.violations.append(_TEMPLATE_DATE)
    if "right_padding" in masks.findings:
        message = (
            "the tokenizer is saved to pad on the right, so in batched generation a short prompt continues from a pad; "
            'load it with padding_side="left" to generate'
        )
        verdict.warnings.append(Violation(code="masks.right_padding", message=message))


def _require_shares(**limits: float) -> None:
    for name, limit in limits.items():
        if not 0 <= limit <= 1:
            raise BadInput(f"{name} is a share of the rows, from 0 to 1, and cannot be {limit}")


def _violation_for(code: str, finding: Finding, total: int, what: str, fix: str) -> Violation:
    """Build the violation for a finding: how many rows, what is wrong, on which lines, and how to fix it."""
    shown = finding.lines[:3]
    more = f" and {finding.rows - len(shown):,} more" if finding.rows > len(shown) else ""
    where = f" (line{'s' * (len(shown) > 1)} {', '.join(map(str, shown))}{more})" if shown else ""
    share = finding.rows / max(total, finding.rows, 1)
    lead = f"{finding.rows:,} of {count(total, 'row')} ({share:.1%}) {what}{where}"
    return Violation(code=code, message="; ".join(filter(None, [lead, finding.note, fix])))


def _add_by_limit(verdict: Verdict, found: Violation, rows: int, total: int, limit: float | None) -> None:
    """Add `found` as a violation if `rows / total` is over the limit, and otherwise as a warning."""
    (verdict.violations if limit is not None and rows / max(total, 1) > limit else verdict.warnings).append(found)


def _sample_lines(samples: list[ShownRow]) -> list[str]:
    lines = [
        f"line {sample.line}: " + "".join(f"«{text}»" if supervised else text for text, supervised in sample.pieces)
        for sample in samples
    ]
    return ["supervised tokens are in «»:"] * bool(lines) + [printable(line).replace("\n", "\\n") for line in lines]
