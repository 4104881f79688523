"""The sheets of an .xlsx workbook, as rows of text."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pytest_qlora.core.units import GiB, format_size
from pytest_qlora.data.reading.records import Damaged

_LARGEST = GiB
"""Unpacked. All of a workbook's strings are held in memory."""


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


@contextmanager
def sheets_of(path: Path) -> Iterator[dict[str, Iterator[list[str]]]]:
    """Each visible sheet's rows, by its name. A formula gives the value that was saved with it."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        with _as_damage(), zipfile.ZipFile(file) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise Damaged(None, "it is a zip archive or a workbook other than .xlsx; unpack it, or save it as CSV")
            if sum(member.file_size for member in archive.infolist()) > _LARGEST:
                raise Damaged(None, f"the workbook unpacks to more than the limit of {format_size(_LARGEST)}")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            yield {sheet.title: _rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except Damaged:
        raise
    except Exception as error:  # openpyxl lets through the errors of the zip and XML libraries, and its own slips.
        raise Damaged(None, f"the workbook or zip archive is cut short or damaged: {error!s:.100}") from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    with _as_damage():
        sheet.reset_dimensions()  # Some programs record the wrong size, and the rows beyond it would be lost.
        for row in sheet.iter_rows():
            yield [_text(cell) for cell in row]


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        raise Damaged(cell.row, f"the cell {cell.coordinate} holds the error {value}")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")
