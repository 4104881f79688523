"""Audit the training rows in one pass, without keeping their text in memory."""

import stat
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from pytest_qlora.core.files import file_digest
from pytest_qlora.core.rows import Row, spoken
from pytest_qlora.data.encoding import BatchEncoder, Tokenized, batches
from pytest_qlora.data.reader import Reader
from pytest_qlora.subjects.dataset.evidence import DataAudit, DataFile, Lengths, Overlap, ShownRow, Tally
from pytest_qlora.subjects.dataset.personal import mask
from pytest_qlora.subjects.dataset.rendering import TemplateChecker, check_template_date
from pytest_qlora.subjects.dataset.repeats import Questions, Repeats
from pytest_qlora.subjects.dataset.tokens import answer_end, show_row

USUAL_MAX_LENGTH = 1024
"""The length at which TRL truncates rows by default."""
_SAMPLES = 2

Files = Mapping[str, Iterable[Row]]


def describe_file(reader: Reader) -> DataFile:
    """Describe the reader's file. Call this after all of its rows have been read."""
    local = reader.path.is_file()
    return DataFile(
        name=reader.location,
        rows=reader.formats.total(),
        sha256=file_digest(reader.path) if local else None,
        mode=stat.S_IMODE(reader.path.stat().st_mode) if local else None,
        formats=reader.formats,
        skipped_lines=reader.skipped,
        unread_columns=reader.unread_columns,
    )


def audit(
    name: str,
    rows: Iterable[Row],
    tokenizer: Any,
    *,
    stops: Collection[int],
    max_length: int | None,
    validation: Files,
    cohorts: Files,
    positions: int | None = None,
    answers_only: bool = True,
    keep_end: bool = False,
) -> DataAudit:
    """Audit the rows of the training file `name`, and find their overlap with the held-out files.

    `stops` are the stop tokens, and `positions` is the base's context length. With `keep_end`, truncation keeps the end
    of a row.
    """
    tally, kinds = Tally(), Counter[str]()
    encode, checker = BatchEncoder(tokenizer), TemplateChecker(tokenizer, stops, tally)
    repeats, questions = Repeats(tally), Questions(name)
    lengths: list[int] = []
    samples: list[ShownRow] = []
    supervised = 0
    check_template_date(tokenizer, tally)
    for batch in batches(rows):
        repeats.add(batch)
        if validation or cohorts:
            questions.add(batch)
        for row, tokenized in zip(batch, encode(batch), strict=True):
            _check_turns(row, tally, kinds)
            checker.check(row, tokenized)
            size, rendered = len(tokenized.ids), tokenized.rendered
            if rendered and rendered.answers and not rendered.answers[-1].as_served:
                tally.add("prompt_not_prefix", row.line)
            if not answers_only:
                tokenized = Tokenized(tokenized.ids, [(1, size)])
            kept = min(size, max_length or size)
            window = (size - kept, size) if keep_end else (0, kept)
            supervised += _check_truncation(row, tokenized, window, stops, tally)
            if max_length is None and size > USUAL_MAX_LENGTH:
                tally.add("long", row.line)
            if positions and kept > positions:
                tally.add("past_context", row.line, f"the base has {positions:,} positions")
            lengths.append(size)
            if len(samples) < _SAMPLES:
                samples.append(
                    show_row(row.line, tokenized.ids[slice(*window)], tokenized.labels[slice(*window)], tokenizer)
                )
    repeats.finish()
    p50, p90, p99, longest = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf").tolist()
    return DataAudit(
        rows=len(lengths),
        tokens=sum(lengths),
        supervised_tokens=supervised,
        max_length=max_length,
        lengths=Lengths(p50=p50, p90=p90, p99=p99, max=longest),
        findings=tally.findings(),
        personal_data=kinds,
        overlaps=_overlaps(questions, validation, cohorts),
        samples=samples,
    )


def _check_turns(row: Row, tally: Tally, kinds: Counter[str]) -> None:
    """Record missing or empty turns, and count personal data in `kinds`."""
    texts = [spoken(turn) for turn in row.messages]
    roles = [turn["role"] for turn in row.messages]
    blank = [role for role, text in zip(roles, texts, strict=True) if not text.strip()]
    if "assistant" not in roles:
        tally.add("missing_answer", row.line)
    elif "assistant" in blank:
        tally.add("empty_answer", row.line)
    if not row.is_text and (roles == ["assistant"] or 0 < roles.count("user") == blank.count("user")):
        tally.add("empty_prompt", row.line)
    if found := mask("\n".join(texts))[1]:
        tally.add("personal_data", row.line)
        kinds.update(found)


def _check_truncation(
    row: Row, tokenized: Tokenized, window: tuple[int, int], stops: Collection[int], tally: Tally
) -> int:
    """Record whether truncating the row to `window` harms its answers. Return how many supervised tokens remain."""
    first, last = window
    left = sum(max(0, min(end, last) - max(start, first)) for start, end in tokenized.answers)
    if last - first < len(tokenized.ids) and tokenized.answers:
        if not left:
            tally.add("dropped", row.line)
        elif first or answer_end(tokenized.ids, tokenized.answers[-1], stops) > last:
            tally.add("truncated", row.line)
    return left


def _overlaps(training: Questions, validation: Files, cohorts: Files) -> list[Overlap]:
    """Find training rows in any held-out file, and validation rows in any cohort.

    Validation rows are used to make choices, so a cohort that contains them is not fully held out.
    """
    tuned_on, judged_on = ([(name, list(rows)) for name, rows in files.items()] for files in (validation, cohorts))
    found = [training.leaked_into(*file) for file in tuned_on + judged_on]
    for name, rows in tuned_on:
        questions = Questions(name)
        questions.add(rows)
        found += [questions.leaked_into(*file) for file in judged_on]
    return found
