"""The checks on the training rows and on the batches that the trainer builds from them."""

import stat

from pytest_qlora.core.checking import check
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, excerpt, printable, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.data.reading.formats import unread_note
from pytest_qlora.subjects.dataset.evidence import LEAKAGE_IN_TEXT, DataAudit, Finding, LabelMasks, ShownRow

TEMPLATE_FINDINGS = {
    "double_bos": (
        "start with two BOS tokens",
        "the text already holds the BOS that the tokenizer adds; give conversations as messages, or remove it",
    ),
    "stop_token": (
        "have an answer that ends in no token that stops generation after a reload",
        "train with the end token that the base's generation_config.json names, or ship one that names yours",
    ),
    "answer_altered": (
        "lose part of an answer in the chat template",
        "templates that think often strip reasoning; set training.chat_template_path to one that keeps it",
    ),
    "turn_dropped": (
        "lose a turn or a tool in the chat template",
        'use only roles and places that it writes, such as one "system" turn first, or set training.chat_template_path',
    ),
    "templated_twice": (
        "already hold a chat template's markers, and are wrapped in them again",
        'take the markers out, or give such rows as plain "text"',
    ),
    "special_token": ("hold text that is read as one of the template's special tokens", "reword or remove it"),
    "turn_flags": (
        "have a weight or a flag that training ignores",
        "every answer is trained on whole, unless it has weight = 0, and no other turn is",
    ),
    "earlier_turn": (
        "train on an earlier answer otherwise than it would be generated",
        "give each answer a row of its own, with weight = 0 on the earlier ones",
    ),
    "text_lost": (
        "lose spaces or letters in the tokenizer",
        "its files are damaged or were converted wrongly; take them from the base's publisher",
    ),
    "text_changed": ("come back changed from the tokenizer", "the model cannot read or write that text as it is"),
    "prompt_not_prefix": (
        "do not start with the prompt that a server would send",
        "train and serve with one chat template, whose generation prompt opens an answer just as training does",
    ),
}
TEMPLATE_LIMITS: dict[str, float | None] = {
    **dict.fromkeys(("special_token", "turn_flags", "earlier_turn", "text_changed")),
    "text_lost": 0.05,  # A tokenizer may drop a rare character. One that loses text in more rows is broken.
}
"""The share of rows that may have a finding, where that is not 0. None: it only warns."""
TEMPLATE_DATE = Violation(
    code="masks.template_date",
    message="the chat template reads the clock, so a request is worded differently each day; "
    "set training.chat_template_path to a copy with a fixed date in place of strftime_now",
)


def refuse_shares(**limits: float) -> None:
    for name, limit in limits.items():
        if not 0 <= limit <= 1:
            raise BadInput(f"{name} is a share of the rows, from 0 to 1, and cannot be {limit}")


def worded(code: str, finding: Finding, total: int, what: str, fix: str) -> Violation:
    shown = finding.lines[:3]
    more = f" and {finding.rows - len(shown):,} more" if finding.rows > len(shown) else ""
    where = f" (line{'s' * (len(shown) > 1)} {', '.join(map(str, shown))}{more})" if shown else ""
    share = finding.rows / max(total, finding.rows, 1)
    lead = f"{finding.rows:,} of {count(total, 'row')} ({share:.1%}) {what}{where}"
    return Violation(code=code, message="; ".join(filter(None, [lead, finding.note, fix])))


def weigh(verdict: Verdict, found: Violation, rows: int, total: int, limit: float | None) -> None:
    """A violation above the limit, which is a share of the rows; a warning within it, or without one."""
    (verdict.violations if limit is not None and rows / max(total, 1) > limit else verdict.warnings).append(found)


def shown(samples: list[ShownRow]) -> list[str]:
    lines = [
        f"line {sample.line}: " + "".join(f"«{text}»" if supervised else text for text, supervised in sample.pieces)
        for sample in samples
    ]
    return ["supervised tokens are in «»:"] * bool(lines) + [printable(line).replace("\n", "\\n") for line in lines]


_MAP = "if the answers are in another column, name it: columns = { prompt = ..., completion = ... } or --column"
_ROW_FINDINGS = {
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
    for kind, (what, fix) in _ROW_FINDINGS.items():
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


_MASK_FINDINGS = {
    "all_masked": (
        "reach the model with every label masked",
        "a collator that searches for a response marker is not finding it; keep the labels of setup.train_dataset",
    ),
    "prompt_supervised": (
        "are trained on their prompts",
        "keep the labels of setup.train_dataset, or set training.completion_only_loss = false if this is meant",
    ),
    "text_supervised": (
        "are plain text, which has no prompt to leave out, though the recipe asks for loss on answers only",
        "give them as messages, or as prompt and completion",
    ),
    "stop_masked": (
        "have an answer whose stop token is not supervised, so the model never learns to stop",
        "if the pad token is the EOS, use a collator that masks by position, such as TRL's or DataCollatorForSeq2Seq",
    ),
    "answer_masked": ("have an answer that is only partly supervised", "keep the labels of setup.train_dataset"),
    "padding_supervised": ("are trained on padding", "pad the labels with -100"),
    "labels_shifted": (
        "have labels that are not their own tokens",
        "the model shifts labels itself; do not shift them",
    ),
    "other_text": TEMPLATE_FINDINGS["prompt_not_prefix"],
    **TEMPLATE_FINDINGS,
}
_CODES = {"text_supervised": "prompt_supervised", "other_text": "prompt_not_prefix"}
_LOST = {
    "truncated": ("are cut before the end of an answer", "raise training.max_length"),
    "dropped": ("never reach the model, having no answer within max_length", "raise training.max_length"),
    "removed": (
        "never reach the model though they fit",
        "trainers drop a row whose labels are all masked; look at what the trainer does to setup.train_dataset",
    ),
}


@check
def supervises_answers(masks: LabelMasks, *, rows_lost: float) -> Verdict:
    """Only answers are supervised, whole and to a stop token; at most `rows_lost` of the rows are cut or dropped."""
    refuse_shares(rows_lost=rows_lost)
    total, findings = masks.rows, masks.findings
    verdict = Verdict(
        f"{masks.rows_trained:,} of {count(total, 'row')} reach the model through {masks.collator}; "
        f"{masks.supervised_tokens:,} of {count(masks.tokens, 'token')} are supervised",
        figures={"rows": total, "rows_trained": masks.rows_trained, "supervised_tokens": masks.supervised_tokens},
        details=shown(masks.samples),
    )
    # Now and then an answer's first character joins the prompt's last token.
    limits = TEMPLATE_LIMITS | {"prompt_not_prefix": rows_lost}
    for kind, (what, fix) in _MASK_FINDINGS.items():
        if finding := findings.get(kind):
            found = worded(f"masks.{_CODES.get(kind, kind)}", finding, total, what, fix)
            weigh(verdict, found, finding.rows, total, limits.get(kind, 0))
    lost = sum(findings[kind].rows for kind in _LOST if kind in findings)
    for kind, (what, fix) in _LOST.items():
        if finding := findings.get(kind):
            code = "masks.all_masked" if kind == "removed" else f"masks.{kind}"
            weigh(verdict, worded(code, finding, total, what, fix), lost, total, rows_lost)
    _judge_the_rest(verdict, masks)
    if not masks.supervised_tokens and not verdict.violations:
        verdict.violations.append(Violation(code="masks.all_masked", message="no token at all is supervised"))
    return verdict


def _judge_the_rest(verdict: Verdict, masks: LabelMasks) -> None:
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
        verdict.violations.append(TEMPLATE_DATE)
    if "right_padding" in masks.findings:
        message = (
            "the tokenizer is saved to pad on the right, so in batched generation a short prompt continues from a pad; "
            'load it with padding_side="left" to generate'
        )
        verdict.warnings.append(Violation(code="masks.right_padding", message=message))
