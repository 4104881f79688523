"""Writing rows as JSON Lines, without ever overwriting a file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import write_new
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row, key_of
from pytest_qlora.data.reading.formats import to_row

_UNMAPPED = RowSource()


def refuse_existing(files: Iterable[Path]) -> None:
    if taken := next((file for file in files if file.exists()), None):
        raise BadInput(f"{taken} exists already; remove it or write somewhere else")


def as_record(row: Row) -> dict[str, Any]:
    """Return the row as a record that reads back the same without a column mapping."""
    if row.is_text:
        return {"text": row.prompt}
    mode = {"chat_template_kwargs": row.chat_template_kwargs} if row.chat_template_kwargs else {}
    roles = [turn["role"] if len(turn) == 2 else None for turn in row.messages]
    if row.plain and not row.tools and roles in (["user"], ["user", "assistant"]):
        return dict(zip(("prompt", "completion"), (turn["content"] for turn in row.messages), strict=False)) | mode
    return {"messages": row.messages} | ({"tools": row.tools} if row.tools else {}) | mode


def with_its_columns(row: Row, source: RowSource) -> dict[str, Any]:
    """Return the row's original columns. A row read through a mapping also gets the standard ones, so it needs none.

    A column that would then be read as part of the row, such as an unmapped "System", is renamed "source_System".
    """
    if source.columns is None and source.system is None:
        return row.columns
    record, others = as_record(row), {}
    for name, value in row.columns.items():
        if record.get(key_of(name)) != value or key_of(name) not in record:
            is_ignored = key_of(name) not in record and _reads_as(row, record | {name: value})
            others[name if is_ignored else f"source_{name}"] = value
    return record | others


def line_of(record: Mapping[str, Any]) -> bytes:
    """Encode a record as one line of JSON Lines."""
    return json.dumps(record, ensure_ascii=False, default=_as_text).encode() + b"\n"


def write_lines(files: Mapping[Path, Iterable[bytes]], *, like: Path | None = None) -> None:
    """Write all of the files or none. Their permissions are no wider than `like`'s, so private rows stay private."""
    write_new(files, dict.fromkeys(files, like.stat().st_mode & 0o666) if like and like.is_file() else None)


def _reads_as(row: Row, record: dict[str, Any]) -> bool:
    """Whether the record, read without a mapping, gives the same turns and tools as the row."""
    try:
        again = to_row(record, row.line, _UNMAPPED)[0]
    except ValueError:
        return False
    return (again.messages, again.tools) == (row.messages, row.tools)


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
