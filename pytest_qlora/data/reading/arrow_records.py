"""Records from Parquet files and from data sets on the Hub."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.core.limits import is_too_deep
from pytest_qlora.core.text import some_of
from pytest_qlora.data.reading.records import MOST_CHARACTERS, MOST_DEPTH, TOO_DEEP, TOO_LONG, Damaged, Records

_HUB = re.compile(
    r"(?:hf://datasets/)?(?P<path>\w[\w.-]*/\w[\w.-]*)(?:/(?P<name>\w[\w.-]*))?"
    r"(?:@(?P<revision>[\w.-]+))?(?::(?P<split>\w[\w\[\]:%+-]*))?"
)
_FILE_ENDINGS = (
    ".jsonl",
    ".ndjson",
    ".json",
    ".csv",
    ".tsv",
    ".txt",
    ".parquet",
    ".gz",
    ".bz2",
    ".xz",
    ".xlsx",
    ".arrow",
)


def hub_reference(location: str, root: Path) -> dict[str, str | None] | None:
    """The parts of `owner/name[/subset][@revision][:split]`, unless it looks like a mistyped path."""
    found = _HUB.fullmatch(location)
    looks_local = location.lower().endswith(_FILE_ENDINGS) or os.path.isdir(root / location.partition("/")[0])
    return found.groupdict() if found and (location.startswith("hf://") or not looks_local) else None


def hub_records(reference: Mapping[str, str | None]) -> Records:
    import datasets

    try:
        loaded = datasets.load_dataset(**reference)
    except Exception as error:  # The library lets through the errors of its HTTP client and of every file format.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Damaged(None, f"no such file, and it cannot be read as a Hub data set: {cause}") from None
    if isinstance(loaded, dict):
        if "train" not in loaded and len(loaded) > 1:
            raise Damaged(None, f'add ":SPLIT" to choose one of its splits: {some_of(loaded, 8)}')
        loaded = loaded["train"] if "train" in loaded else next(iter(loaded.values()))
    labels = {name: kind.names for name, kind in loaded.features.items() if isinstance(kind, datasets.ClassLabel)}
    tables = loaded.with_format("arrow")
    yield from _numbered(
        _as_typed(lambda columns: tables.select_columns(columns).iter(512), loaded.data.schema), labels
    )


def parquet_records(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            records = _as_typed(lambda columns: file.iter_batches(512, columns=columns), file.schema_arrow)
            yield from _numbered(records, _class_labels(file.schema_arrow.metadata or {}))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Damaged(None, f"the Parquet file is cut short or damaged: {error}") from None


def _as_typed(batches: Callable[[list[str]], Iterable[Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """With numbers as they were typed: pandas turns whole ones into floats, and 0.1 in 32 bits is 0.10000000149."""
    import pyarrow

    floats = [field.name for field in schema if pyarrow.types.is_floating(field.type)]
    whole = set(floats)
    for batch in batches(floats) if floats else ():
        whole -= {name for name in whole if any(value and abs(value % 1) > 0 for value in batch[name].to_pylist())}
    for batch in batches(schema.names):
        records = batch.to_pylist()
        for name in floats:
            for record, text in zip(records, batch[name].cast(pyarrow.string()).to_pylist(), strict=True):
                value = None if text is None else float(text)
                record[name] = int(value) if name in whole and value is not None and abs(value) < 2**53 else value
        yield from records


def _class_labels(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """`datasets` stores a class as its number, and the names beside the schema."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return {}


def _numbered(records: Iterable[dict[str, Any]], labels: Mapping[str, list[str]]) -> Records:
    for number, record in enumerate(records, start=1):
        if is_too_deep(record, MOST_DEPTH):
            raise Damaged(number, TOO_DEEP)
        if _characters(record) > MOST_CHARACTERS:
            raise Damaged(number, TOO_LONG)
        for column, names in labels.items():
            if isinstance(label := record.get(column), int):
                record[column] = names[label] if 0 <= label < len(names) else None
        yield number, record


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
