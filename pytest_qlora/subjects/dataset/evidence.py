"""The evidence from auditing the training rows and the trainer's label masks, and the jobs that measure it."""

from collections import Counter
from typing import Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec

LEAKAGE_IN_TEXT = "leakage into plain-text rows, where no line break, tag or label marks off the question"
_MAX_LISTED_LINES = 20


class Finding(Frozen):
    """The rows that have one kind of problem."""

    rows: int
    lines: list[int]
    """The line numbers of the first few of these rows."""
    note: str = ""
    """A detail about the first of these rows."""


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
        if line is not None and len(lines) < _MAX_LISTED_LINES:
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
    """The file's permission bits."""
    formats: dict[str, int] = {}
    skipped_lines: dict[str, int] = {}
    """The number of lines that were skipped for each reason. Blank lines are not counted."""
    unread_columns: list[str] = []


class Lengths(Frozen):
    """Percentiles of the rows' lengths in tokens, before truncation."""

    p50: int
    p90: int
    p99: int
    max: int


class Overlap(Frozen):
    """The rows of the file `held_out` whose question is also in the file `source`. Line numbers refer to `held_out`."""

    held_out: str
    source: str
    of_rows: int
    same: Finding | None
    near: Finding | None


class ShownRow(Frozen):
    line: int
    pieces: list[tuple[str, bool]]
    """The row's text in pieces, each with whether it is supervised. Personal data is masked."""


class DataAudit(Frozen):
    """What the audit found in the training rows."""

    files: list[DataFile] = []
    """The files that were read. The training file comes first."""
    rows: int
    tokens: int
    supervised_tokens: int
    """The supervised tokens that remain after rows are truncated to `max_length`."""
    max_length: int | None
    lengths: Lengths
    findings: dict[str, Finding]
    personal_data: dict[str, int]
    """The number of rows that contain each kind of personal data. The values themselves are never recorded."""
    overlaps: list[Overlap]
    samples: list[ShownRow]


class LabelMasks(Frozen):
    """What the trainer supervises in one epoch of its batches."""

    rows: int
    """The number of rows that the trainer was given."""
    rows_trained: int
    batches: int
    tokens: int
    supervised_tokens: int
    max_length: int
    collator: str
    stop_tokens: list[int]
    """The tokens that stop `generate` after the adapter is reloaded on its base."""
    packing_leak: float | None
    """The relative change in a row's hidden states when the row packed before it was changed."""
    packing_noise: float
    """The largest `packing_leak` that rounding alone can explain."""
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
    """An adapter that was trained elsewhere. A server will use its tokenizer and stop tokens."""
    plant: Literal["unmask", "mask the stop"] | None = None
