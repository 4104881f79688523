"""The versions that a lock file names."""

import re
from pathlib import Path

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import decode_text


def read_lock(file: Path) -> dict[str, list[str]]:
    """Versions by package, from a pinned requirements file, uv.lock, poetry.lock, pdm.lock or pylock.toml."""
    try:
        text = decode_text(limits.read_bytes(file, limits.GENERATED))
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"cannot read the lock {file.name}: {getattr(error, 'strerror', error)}") from None
    try:
        tables = limits.parse_toml(text)
        pins = [
            (str(p["name"]), str(p["version"]))
            for p in tables.get("package", tables.get("packages", []))
            if "version" in p
        ]
    except (ValueError, KeyError, TypeError):
        pins = re.findall(r"(?m)^[ \t]*([\w.-]+)(?:\[[^\]\n]*\])?[ \t]*===?[ \t]*([\w.+!-]+)", text)
    if not pins:
        raise BadInput(f"the lock {file.name} pins no version")
    versions: dict[str, list[str]] = {}
    for name, version in pins:  # A lock for several platforms can name a package more than once.
        versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), []).append(version)
    return versions
