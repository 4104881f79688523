"""Opening a file as text, by its content and never by its extension."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, TextIO, cast

from pytest_qlora.data.reading.records import Damaged

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_PACKED: dict[bytes, Callable[[Path], object]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_ROWS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": "it holds a workbook or a zip archive; unpack it",
    b"PAR1": "it holds a Parquet file; unpack it",
    b"\x28\xb5\x2f\xfd": "it is packed with Zstandard; unpack it",
    b"\xd0\xcf\x11\xe0": "it is an old or encrypted Excel workbook; save it as .xlsx or CSV",
    b"%PDF-": "it is a PDF",
    b"\x80\x04\x95": "it is a pickle, which is never loaded",
    b"\x80\x05\x95": "it is a pickle, which is never loaded",
}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        head = file.read(10)
    unpack = next((opener for start, opener in _PACKED.items() if re.match(start, head)), None)
    return cast("IO[bytes]", unpack(path)) if unpack else path.open("rb")


def encoding_of(path: Path, given: str | None) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for start, cause in _NOT_ROWS.items():
        if head.startswith(start):
            raise Damaged(None, cause)
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    # Every format starts with ASCII, which UTF-16 writes with a zero in every other byte.
    even, odd = head[0:16:2].count(0), head[1:16:2].count(0)
    if max(even, odd) >= 4 and not min(even, odd):
        return "utf-16-be" if even else "utf-16-le"
    return given or "utf-8"


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end reads as a line feed, inside a quoted cell too."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def undecodable(path: Path, encoding: str) -> Damaged:
    """Finds the line, which a decoder that works in blocks does not say."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while piece := file.readline(2**20):
                line += decoder.decode(piece).count("\n")
        except UnicodeError:
            pass
    name = encoding.removesuffix("-sig").upper()
    if name.startswith(("UTF-16", "UTF-32")):
        return Damaged(line, f"not valid {name}; the file is cut short or damaged")
    return Damaged(
        line,
        f'not valid {name}; save the file as UTF-8, or name its encoding: encoding = "cp1252" or --encoding cp1252',
    )
