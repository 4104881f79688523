"""Which files the user's code imports and reads, as Python's audit events report it.

Reading its source would miss a module that is found through `sys.path` or imported by name, and every data file.
"""

import functools
import os
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from pytest_qlora.core.integrity import current_digest
from pytest_qlora.core.paths import OUTPUT_FOLDER, template_folder

_PACKAGE = Path(__file__).parents[1]
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr", "/lib", "/run")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "QLORA_CACHE_DIR")
_NEVER_THE_USERS = {"site-packages", "dist-packages", OUTPUT_FOLDER}
_IMPORTERS = ("importlib._bootstrap_external", "_frozen_importlib_external", "_pytest.assertion.rewrite")
_CALLERS = ("pytest_qlora", "_pytest", "pluggy")

_active: list["Tracker"] = []
_noting = threading.local()


class Tracker:
    """A file's digest is taken when it is first opened. Hidden files, and data that this process writes, stay out."""

    def __init__(self, root: Path, ignored: Iterable[Path] = ()) -> None:
        """A data file is also left out if it is one of `ignored`, or lies directly in one."""
        self.root, self.ignored = Path(os.path.abspath(root)), set(ignored)
        self._read: dict[Path, str] = {}
        self._written: set[Path] = set()
        self._foreign = _foreign_folders(self.root)
        self._is_the_users = functools.cache(self._belongs)

    def start(self) -> None:
        _listen()
        _active.append(self)

    def stop(self) -> None:
        _active.remove(self)

    def note(self, file: Path) -> None:
        if file not in self._read and self._is_the_users(file) and (digest := current_digest(file)):
            self._read[file] = digest

    def digests(self) -> dict[str, str]:
        """By path from the root, or by the whole path where the two have no folder in common."""
        return {
            os.path.relpath(file, self.root) if file.parts[:2] == self.root.parts[:2] else str(file): digest
            for file, digest in sorted(self._read.items())
            if file.suffix == ".py" or self._is_an_input(file)
        }

    def _is_an_input(self, file: Path) -> bool:
        return file not in self._written and self.ignored.isdisjoint((file, file.parent)) and file.exists()

    def _belongs(self, file: Path) -> bool:
        own = file.relative_to(os.path.commonpath([file, self.root])).parts
        if any(part.startswith(".") or part in _NEVER_THE_USERS for part in own):
            return False
        scratch = Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")  # gettempdir() would write a file.
        if file.is_relative_to(scratch) and len(file.relative_to(scratch).parts) == len(own) and self.root != scratch:
            return False
        return self._foreign.isdisjoint((file, *file.parents))

    def _opened(self, file: Path, *, writing: bool, caller: FrameType | None) -> None:
        if writing:
            self._written.add(file)
        elif file.suffix == ".pyc" and file.parent.name == "__pycache__" and self._is_the_users(file):
            # Compiled code is trusted by its source's size and whole seconds, and so can outlive an edit.
            raise FileNotFoundError(file)
        elif file not in self._read and self._is_the_users(file) and self._is_for_the_user(file, caller):
            self.note(file)

    def _is_for_the_user(self, file: Path, frame: FrameType | None) -> bool:
        """Whether it is being imported, or the user's code is nearer on the stack than ours or pytest's."""
        while frame:
            module, source = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
            if file.suffix == ".py" and module in (*_IMPORTERS, "pytest_qlora.core.usercode"):
                return True
            if module.partition(".")[0] in _CALLERS:
                return False
            if os.path.isabs(source) and self._is_the_users(Path(os.path.normpath(source))):
                return True
            frame = frame.f_back
        return False


def _foreign_folders(root: Path) -> set[Path]:
    """With the packages that are already imported from outside the project, such as an editable transformers."""
    installed = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages(), str(_PACKAGE)]
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    around = map(os.path.abspath, [*_OF_THE_SYSTEM, *caches, str(template_folder())])
    packages = (getattr(module, "__dict__", {}) for name, module in sys.modules.copy().items() if "." not in name)
    files = {str(names.get("__file__")) for names in packages}
    imported = {Path(file).parent for file in files if file.endswith("__init__.py")}
    return (
        {Path(folder) for folder in installed}
        | {Path(folder) for folder in around if not root.is_relative_to(folder)}
        | {folder for folder in imported if folder.name in ("pytest", "_pytest")}  # xdist copies them to a host.
        | {folder for folder in imported if not folder.is_relative_to(root) and not root.is_relative_to(folder)}
    )


@functools.cache
def _listen() -> None:
    sys.addaudithook(_heard)  # It cannot be removed, so it is added once.


def _heard(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or not _active or getattr(_noting, "now", False):
        return
    name = arguments[0] if event == "open" else arguments[1]
    if not isinstance(name, str | bytes | os.PathLike):
        return
    writing = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    _noting.now = True
    try:
        _active[-1]._opened(Path(os.path.abspath(os.fsdecode(name))), writing=writing, caller=sys._getframe().f_back)
    finally:
        _noting.now = False
