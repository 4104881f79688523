"""Keeping this machine's folders, its user's name and any secret out of the receipt."""

import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from pytest_qlora.measure.lab import Lab

_SECRET_KEY = re.compile(r"(^|hub_|auth_|access_|api_|hf_)token$|api_?key$|secret$|password$|^authorization$", re.I)
_URL_SECRETS = re.compile(r"(https?://)(?:[^\s/@]+@)?([^\s?\"']*)(?:\?[^\s\"']*)?")
_FOLDERS = re.compile(r"""(?<![^\s"'(=])/(?:[^\s/"']+/)+""")


class Portable:
    def __init__(self, lab: Lab) -> None:
        self.root = lab.recipe.root
        folders = {
            Path(tempfile.gettempdir()): "<temporary>",
            Path.home(): "~",
            Path(sys.prefix): "<environment>",
            lab.workers.cache: "<cache>",
            lab.base_folder: "<base>",
            self.root: ".",
        }
        self._names = {str(folder): name for folder, name in folders.items() if folder.name}
        longest_first = sorted(self._names, key=len, reverse=True)
        self._known = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, longest_first))})(?![\w-])")

    def data(self, value: Any) -> Any:
        """Evidence and verdicts, in which only what is known to be this machine's is replaced."""
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if not isinstance(value, str) or "/" not in value:
            return value
        return _URL_SECRETS.sub(r"\1\2", self._known.sub(lambda found: self._names[found[1]], value))

    def message(self, text: str) -> str:
        """A path in the project becomes relative, and any other just its last part."""
        return _URL_SECRETS.sub(r"\1\2", _FOLDERS.sub("", text.replace(f"{self.root}/", "")))

    def recipe(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: "<secret>" if _SECRET_KEY.search(key) and isinstance(item, str) else self.recipe(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.recipe(item) for item in value]
        if isinstance(value, str) and value.startswith("/") and Path(value).exists():
            return self.path(value) or Path(value).name
        return self.message(value) if isinstance(value, str) else value

    def path(self, location: str | Path) -> str | None:
        """Relative to the recipe, if it lies near it."""
        relative = Path(os.path.relpath(self.root / Path(location).expanduser(), self.root))
        near = relative.parts.count("..") == 0 or (
            relative.parts.count("..") == 1 and not {Path.home().name, "home", "Users"} & set(relative.parts)
        )
        return relative.as_posix() if near else None

    def input(self, location: str) -> str:
        """As the recipe names it, unless that is absolute."""
        if not Path(location).expanduser().is_absolute():
            return location
        return self.path(location) or f"<elsewhere>/{Path(location).name}"
