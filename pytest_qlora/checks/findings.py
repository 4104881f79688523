"""Wording findings about rows."""

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.data import Finding, ShownRow
from pytest_qlora.core.text import count, printable
from pytest_qlora.core.verdict import Verdict, Violation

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
