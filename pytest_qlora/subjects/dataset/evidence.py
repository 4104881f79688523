"""What the audit of the training rows finds, and what the trainer's batches supervise."""

from collections import Counter
from typing import Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec

LEAKAGE_IN_TEXT = "leakage into plain text, of a question that no line break, tag or label sets off there"
_LISTED = 20


class Finding(Frozen):
    rows: int
    lines: list[int]
    """Of the first few of those rows."""
    note: str = ""
    """About the first."""


class Tally:
    """Collects findings by kind."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self._lines: dict[str, list[int]] = {}
        self._notes: dict[str, str] = {}

    def add(self, kind: str, line: int | None, note: str = "") -> None:
        self.rows[kind] += 1
        self._notes.setdefault(kind, note)
        lines = self._lines.setdefault(kind, [])
        if line is not None and len(lines) < _LISTED:
            lines.append(line)

    def findings(self) -> dict[str, Finding]:
        return {
            kind: Finding(rows=rows, lines=sorted(self._lines[kind]), note=self._notes[kind])
            for kind, rows in self.rows.items()
        }


class DataFile(Frozen):
    name: str
    rows: int
    sha256: str | None = None
    """None for a data set on the Hub."""
    mode: int | None = None
    formats: dict[str, int] = {}
    skipped_lines: dict[str, int] = {}
    """Lines that are neither blank nor a row, by the reason."""
    unread_columns: list[str] = []


class Lengths(Frozen):
    """In tokens, before any cutting."""

    p50: int
    p90: int
    p99: int
    max: int


class Overlap(Frozen):
    """Rows of `held_out` that ask what a row of `source` asks. Lines are those of `held_out`."""

    held_out: str
    source: str
    of_rows: int
    same: Finding | None
    near: Finding | None


class ShownRow(Frozen):
    line: int
    pieces: list[tuple[str, bool]]
    """The row's text in runs, each with whether it is supervised. Personal data is masked."""


class DataAudit(Frozen):
    files: list[DataFile] = []
    """The training file first."""
    rows: int
    tokens: int
    supervised_tokens: int
    """Those that are left once rows have been cut to `max_length`."""
    max_length: int | None
    lengths: Lengths
    findings: dict[str, Finding]
    personal_data: dict[str, int]
    """Rows by the kind that they hold. The values themselves are never recorded."""
    overlaps: list[Overlap]
    samples: list[ShownRow]


class LabelMasks(Frozen):
    rows: int
    """Given to the trainer."""
    rows_trained: int
    batches: int
    tokens: int
    supervised_tokens: int
    max_length: int
    collator: str
    stop_tokens: list[int]
    """What stops `generate` once the adapter has been reloaded on its base."""
    packing_leak: float | None
    """How far a row's hidden states moved, against their size, when the row packed before it was changed."""
    packing_noise: float
    """What rounding alone can move them by."""
    findings: dict[str, Finding]
    samples: list[ShownRow]


class DataAuditJob(Job[DataAudit]):
    runs = "pytest_qlora.subjects.dataset.worker:audit_rows"
    evidence = DataAudit
    uses_device = False

    model: ModelSpec
    trainer: TrainerSpec | None
    name: str
    rows: PinnedRows
    max_length: int | None
    validation: dict[str, PinnedRows]
    cohorts: dict[str, PinnedRows]


class MasksJob(Job[LabelMasks]):
    runs = "pytest_qlora.subjects.dataset.worker:label_masks"
    evidence = LabelMasks

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    adapter: Pinned | None
    """An adapter from elsewhere, whose own tokenizer and stop tokens are the ones that will serve."""
    plant: Literal["unmask", "mask the stop"] | None = None
