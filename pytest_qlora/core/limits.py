"""How large and how deeply nested a file may be, and reading it within those limits. docs/data.md lists them."""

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
"""Of what people type: a recipe, another trainer's config, a template, a key, a Python file."""
GENERATED = 256 * MiB
"""Of what programs write: a model's JSON files, a training log, a lock, a review sheet."""
RECEIPT = GiB
MOST_LEVELS = 200
"""Of nesting. A row has a lower limit, so that a receipt can hold any row."""
TOO_DEEP = f"it is nested deeper than the limit of {MOST_LEVELS} levels"
_DEEP_KEY = re.compile(rf"""(?m)(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){{{MOST_LEVELS}}}""")


def refuse_larger(path: Path, limit: int, read: int = 0) -> None:
    if max(path.stat().st_size, read) > limit:
        raise BadInput(f"{path} is larger than the limit of {format_size(limit)} for such a file; is it the right one?")


def read_bytes(path: Path, limit: int) -> bytes:
    """BadInput if there is more than `limit`. A pipe or a device has no size, so it is read up to the limit."""
    refuse_larger(path, limit)
    read = bytearray()
    with path.open("rb") as file:
        while block := file.read(MiB):
            read += block
            refuse_larger(path, limit, len(read))
    return bytes(read)


def read_text(path: Path, limit: int = TYPED) -> str:
    """UTF-8 with any line ends, as transformers reads a template."""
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
    """`json.loads`, with a ValueError for too much nesting too."""
    return _shallow(lambda: json.loads(text, **options))


def parse_toml(text: str) -> dict[str, Any]:
    """The same for `tomllib.loads`."""
    if _DEEP_KEY.search(text):  # Its cost grows with the square of a key's parts.
        raise ValueError(TOO_DEEP)
    return dict(_shallow(lambda: tomllib.loads(text)))


def _shallow(parse: Callable[[], Any]) -> Any:
    with suppress(RecursionError):
        if not is_too_deep(value := parse()):
            return value
    raise ValueError(TOO_DEEP)
