"""Keeps this machine's folders, its user's name and any secrets out of the receipt."""

import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from pytest_qlora.core.recipe.tables import PATH_KEY
from pytest_qlora.gate.withholding import strings_in
from pytest_qlora.lab.lab import Lab

_SECRET_KEY = re.compile(r"(^|hub_|auth_|access_|api_|hf_)token$|api_?key$|secret$|password$|^authorization$", re.I)
_URL_SECRETS = re.compile(r"(https?://)(?:[^\s/@]+@)?([^\s?\"']*)(?:\?[^\s\"']*)?")
_URL_USER = re.compile(r"(https?://)[^\s/@]+@")
_SECRET_IN_A_QUERY = re.compile(r"([?&][\w-]*(?:key|token|secret|password|sig|signature|credential)=)[^\s&\"']+", re.I)
_FOLDERS = re.compile(r"""(?<![^\s"'(=])/(?:[^\s/"']+/)+""")


class Redactor:
    """Rewrites values for the receipt. There is one method for each kind of value."""

    def __init__(self, lab: Lab) -> None:
        self.root = lab.recipe.root
        named = set(strings_in(lab.recipe.model_dump(exclude_unset=True)))
        self._in_the_recipe = named | {text.rpartition(":")[0] for text in named}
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
        """Redact evidence or a verdict: replace this machine's known folders, and drop logins and queries from URLs."""
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if not isinstance(value, str) or "/" not in value:
            return value
        return _URL_SECRETS.sub(r"\1\2", self._known.sub(lambda found: self._names[found[1]], value))

    def message(self, text: str) -> str:
        """Redact a message. A path in the project becomes relative, and any other path is cut to its last part."""
        return _URL_SECRETS.sub(r"\1\2", _FOLDERS.sub("", text.replace(f"{self.root}/", "")))

    def recipe(self, value: Any, key: str = "") -> Any:
        """Redact the recipe's paths and secrets. Other values stay, since a pattern or a prompt must read as used."""
        if isinstance(value, dict):
            return {name: self.recipe(item, f"{key}.{name}" if key else name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.recipe(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if _SECRET_KEY.search(key.rpartition(".")[2]):
            return "<secret>"
        if PATH_KEY.fullmatch(key) and value.startswith("/"):
            return self.path(value) or Path(value).name
        return _SECRET_IN_A_QUERY.sub(r"\1<secret>", _URL_USER.sub(r"\1", value)) if "://" in value else value

    def path(self, location: str | Path) -> str | None:
        """Return the path relative to the recipe if it is near the recipe or in the same repository, else None."""
        relative = Path(os.path.relpath(self.root / Path(location).expanduser(), self.root))
        levels_up = relative.parts.count("..")
        personal = {Path.home().name, "home", "Users"} & set(relative.parts)
        in_the_repository = any(
            os.path.exists(folder / ".git") for folder in self.root.parents[max(0, levels_up - 1) :]
        )
        return (
            relative.as_posix() if not levels_up or (not personal and (levels_up == 1 or in_the_repository)) else None
        )

    def inputs(self, digests: dict[str, str]) -> dict[str, str]:
        """Redact the names of input files.

        A relative path that the recipe gives is kept. Any other is made relative by `path`, or else becomes
        `<elsewhere>/NAME`. If two different files end up with one name, the second gets the start of its digest too.
        """
        named: dict[str, str] = {}
        for location, digest in digests.items():
            elsewhere = f"<elsewhere>/{Path(location).name}"
            as_given = not Path(location).expanduser().is_absolute() and location in self._in_the_recipe
            name = location if as_given else self.path(location) or elsewhere
            named[name if named.get(name, digest) == digest else f"{name} {digest[:8]}"] = digest
        return named
