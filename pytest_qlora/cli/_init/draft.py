"""A project while it is being worked out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_qlora.cli._init.files import Files


@dataclass
class Draft:
    folder: Path
    tables: dict[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was found or assumed."""
    left_behind: dict[str, str] = field(default_factory=dict)
    """The keys of another tool's config that the recipe lacks, each with the reason."""
    to_do: list[str] = field(default_factory=list)
    """What stands between this project and a PROMOTE, whatever the adapter is worth."""
