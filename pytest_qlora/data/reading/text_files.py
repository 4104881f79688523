"""Open a data file as a stream of text. Its first bytes, never its extension, say whether it is compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO, cast

from pytest_qlora.core.decoding import detect_encoding
from pytest_qlora.data.reading.records import Damaged

_DECOMPRESSORS: dict[bytes, Callable[[Path], object]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
"""How to open a file whose first bytes match the pattern."""
_WRONG_FILE_TYPES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": "it holds a workbook or a zip archive; unpack it",
    b"PAR1": "it holds a Parquet file; unpack it",
    b"\x28\xb5\x2f\xfd": "it is packed with Zstandard; unpack it",
    b"\xd0\xcf\x11\xe0": "it is an old or encrypted Excel workbook; save it as .xlsx or CSV",
    b"%PDF-": "it is a PDF",
    b"\x80\x04\x95": "it is a pickle, which is never loaded",
    b"\x80\x05\x95": "it is a pickle, which is never loaded",
}
"""Why a file is refused if it starts with these bytes, after any decompression."""


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Stream the file's text, with every kind of line end as a line feed.

    `encoding` applies unless the first bytes reveal a Unicode encoding. A byte that does not fit raises Damaged.
    """
    with _open_bytes(path) as file:
        head = file.read(4096)
    for signature, cause in _WRONG_FILE_TYPES.items():
        if head.startswith(signature):
            raise Damaged(None, cause)
    encoding = detect_encoding(head, default=encoding or "utf-8")
    try:
        with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as stream:
            yield stream
    except UnicodeError:
        raise Damaged(_first_undecodable_line(path, encoding), _encoding_advice(encoding)) from None


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        head = file.read(10)
    decompress = next((opener for pattern, opener in _DECOMPRESSORS.items() if re.match(pattern, head)), None)
    return cast("IO[bytes]", decompress(path)) if decompress else path.open("rb")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    """Read the file again line by line, because a stream decodes in blocks and its error names no line."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with _open_bytes(path) as file, suppress(UnicodeError):
        while piece := file.readline(2**20):
            line += decoder.decode(piece).count("\n")
    return line


def _encoding_advice(encoding: str) -> str:
    name = encoding.removesuffix("-sig").upper()
    if name.startswith(("UTF-16", "UTF-32")):
        return f"not valid {name}; the file is cut short or damaged"
    return f'not valid {name}; save the file as UTF-8, or name its encoding: encoding = "cp1252" or --encoding cp1252'
