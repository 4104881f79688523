"""Writing rows as JSON Lines, never over a file that is there."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.data.reading.records import key_of


def refuse_existing(files: Iterable[Path]) -> None:
    if taken := next((file for file in files if file.exists()), None):
        raise BadInput(f"{taken} exists already; remove it or write somewhere else")


def as_record(row: Row) -> dict[str, Any]:
    """The row in a form that reads back the same with no mapping."""
    if row.is_text:
        return {"text": row.prompt}
    mode = {"chat_template_kwargs": row.chat_template_kwargs} if row.chat_template_kwargs else {}
    if row.plain and [set(turn) for turn in row.messages] == [{"role", "content"}] * 2:
        return {"prompt": row.prompt, "completion": row.messages[-1]["content"]} | mode
    return {"messages": row.messages} | ({"tools": row.tools} if row.tools else {}) | mode


def with_its_columns(row: Row, source: RowSource) -> dict[str, Any]:
    """The row as its file had it. A mapped one also gets what was read from it, and so needs the mapping no more."""
    if source.columns is None and source.system is None:
        return row.columns
    record = as_record(row)
    return record | {key: value for key, value in row.columns.items() if key_of(key) not in record}


def write_records(file: Path, records: Iterable[Mapping[str, Any]], *, like: Path | None = None) -> None:
    """The rows of a private file stay private: the new file is no more open than `like`."""
    text = "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    try:
        write_atomically(file, text)
        if like and like.is_file():
            file.chmod(file.stat().st_mode & (like.stat().st_mode | 0o600))
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}") from None
