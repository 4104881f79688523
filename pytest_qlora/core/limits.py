"""Limits on a file's size and nesting, and readers that enforce them. docs/data.md lists the limits."""

import json
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import GiB, MiB, format_size

TYPED = 4 * MiB
"""The size limit for hand-written files: a recipe, another trainer's config, a template, a key, a Python file."""
GENERATED = 256 * MiB
"""The size limit for files that programs write: a model's JSON files, a training log, a lock file, a review sheet."""
RECEIPT = GiB
MOST_LEVELS = 200
"""The limit on nesting. Rows have a lower limit, so that any row still fits inside a receipt."""
TOO_DEEP = f"it is nested deeper than the limit of {MOST_LEVELS} levels"
_DEEP_KEY = re.compile(rf"""(?m)(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){{{MOST_LEVELS}}}""")


def refuse_larger(path: Path, limit: int, read: int = 0) -> None:
    """Raise BadInput if the file's size, or the number of bytes `read` from it so far, is over `limit`."""
    if max(path.stat().st_size, read) > limit:
        raise BadInput(f"{path} is larger than the limit of {format_size(limit)} for such a file; is it the right one?")


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file, or raise BadInput if it has more than `limit` bytes. This also bounds a pipe or a device."""
    refuse_larger(path, limit)
    read = bytearray()
    with path.open("rb") as file:
        while block := file.read(MiB):
            read += block
            refuse_larger(path, limit, len(read))
    return bytes(read)


def read_text(path: Path, limit: int = TYPED) -> str:
    """Read strict UTF-8 with any line ends. No encoding is detected, since transformers reads a template this way."""
    try:
        return read_bytes(path, limit).decode().replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8; save it as UTF-8") from None


def is_too_deep(value: Any, levels: int = MOST_LEVELS) -> bool:
    level = [value]
    for _ in range(levels + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def parse_json(text: bytes | str, **options: Any) -> Any:
    """Call `json.loads`, and also raise ValueError if the value is nested too deeply."""
    return _parse_within_depth(lambda: json.loads(text, **options))


def parse_toml(text: str) -> dict[str, Any]:
    """Call `tomllib.loads`, and also raise ValueError if the value is nested too deeply."""
    if _DEEP_KEY.search(text):  # tomllib's time grows with the square of the number of parts in a dotted key.
        raise ValueError(TOO_DEEP)
    return dict(_parse_within_depth(lambda: tomllib.loads(text)))


def _parse_within_depth(parse: Callable[[], Any]) -> Any:
    with suppress(RecursionError):
        if not is_too_deep(value := parse()):
            return value
    raise ValueError(TOO_DEEP)
