"""Turn the bytes of a user's file into text. Every choice of an encoding is made here.

Statistical detectors such as charset-normalizer do not fit. Even when held to a list of encodings, they either refuse
UTF-16 that has no byte-order mark, or mistake some UTF-8 and cp1252 files for it without a word.
"""

import json


def detect_encoding(head: bytes, default: str = "utf-8") -> str:
    """The Unicode encoding that a file's first 16 bytes reveal, or `default` if they reveal none."""
    # The standard library's reader of byte-order marks. It works on any text, not only on JSON.
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # UTF-16 without a mark has a zero in every other byte of Latin text. The library looks for that in the first
    # character only, so it misjudges a table whose title or first column is in Chinese, for example.
    even, odd = head[0:16:2].count(0), head[1:16:2].count(0)
    if max(even, odd) >= 4 and not min(even, odd):
        return "utf-16-be" if even else "utf-16-le"
    return default


def decode_text(raw: bytes) -> str:
    """Decode a whole file in UTF-8, UTF-16 or UTF-32. Raise UnicodeDecodeError on any byte that does not fit."""
    return raw.decode(detect_encoding(raw))


def decode_spreadsheet_export(raw: bytes) -> tuple[str, bool]:
    """Decode a CSV file that has no `encoding` option. Return the text, and whether its encoding was a guess.

    What is not Unicode is read as cp1252, which Excel saves in Western Europe and the Americas. Characters outside
    ASCII may then be wrong or replaced, so the caller must tell the user if it keeps any.
    """
    try:
        return decode_text(raw), False
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace"), True
