"""Recording which files the user's code imports and reads, from Python's audit events.

Parsing the source instead would miss every data file, and any module found through `sys.path` or imported by name.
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
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr", "/lib", "/run")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "QLORA_CACHE_DIR")
_FOREIGN_FOLDER_NAMES = {"site-packages", "dist-packages", OUTPUT_FOLDER}
_IMPORTERS = ("importlib._bootstrap_external", "_frozen_importlib_external", "_pytest.assertion.rewrite")
_FRAMEWORK_PACKAGES = ("pytest_qlora", "_pytest", "pluggy")

_active: list["Tracker"] = []
_in_hook = threading.local()


class Tracker:
    """Records the digest of each of the user's files when it is first opened.

    Hidden files, and data files that this process writes, are left out.
    """

    def __init__(self, root: Path, ignored: Iterable[Path] = ()) -> None:
        """`ignored` lists further data files to leave out, or folders whose direct children are left out."""
        self.root, self.ignored = Path(os.path.abspath(root)), set(ignored)
        self._read: dict[Path, str] = {}
        self._written: set[Path] = set()
        self._foreign = _foreign_folders(self.root)
        self._is_user_file = functools.cache(self._belongs_to_user)

    def start(self) -> None:
        _install_audit_hook()
        _active.append(self)

    def stop(self) -> None:
        _active.remove(self)

    def note(self, file: Path) -> None:
        if file not in self._read and self._is_user_file(file) and (digest := current_digest(file)):
            self._read[file] = digest

    def digests(self) -> dict[str, str]:
        """Return each file's digest, by its path from the root, or its absolute path if they share no folder."""
        return {
            os.path.relpath(file, self.root) if file.parts[:2] == self.root.parts[:2] else str(file): digest
            for file, digest in sorted(self._read.items())
            if file.suffix == ".py" or self._is_an_input(file)
        }

    def _is_an_input(self, file: Path) -> bool:
        return file not in self._written and self.ignored.isdisjoint((file, file.parent)) and file.exists()

    def _belongs_to_user(self, file: Path) -> bool:
        """Whether a file is the user's, and not a hidden, temporary, installed, cached or system file."""
        own = file.relative_to(os.path.commonpath([file, self.root])).parts
        if any(part.startswith(".") or part in _FOREIGN_FOLDER_NAMES for part in own):
            return False
        scratch = Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")  # gettempdir() would write a file.
        if file.is_relative_to(scratch) and len(file.relative_to(scratch).parts) == len(own) and self.root != scratch:
            return False
        return self._foreign.isdisjoint((file, *file.parents))

    def _opened(self, file: Path, *, writing: bool, caller: FrameType | None) -> None:
        if writing:
            self._written.add(file)
        elif file.suffix == ".pyc" and file.parent.name == "__pycache__" and self._is_user_file(file):
            # Python checks a .pyc only against its source's size and mtime in whole seconds, so it can be stale. This
            # error makes the import read the source.
            raise FileNotFoundError(file)
        elif file not in self._read and self._is_user_file(file) and self._is_opened_by_user(file, caller):
            self.note(file)

    def _is_opened_by_user(self, file: Path, frame: FrameType | None) -> bool:
        """Whether the file is being imported, or the user's code is nearer on the stack than ours or pytest's."""
        while frame:
            module, source = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
            if file.suffix == ".py" and module in (*_IMPORTERS, "pytest_qlora.core.usercode"):
                return True
            if module.partition(".")[0] in _FRAMEWORK_PACKAGES:
                return False
            if os.path.isabs(source) and self._is_user_file(Path(os.path.normpath(source))):
                return True
            frame = frame.f_back
        return False


def _foreign_folders(root: Path) -> set[Path]:
    """Return the folders that are not the user's: the system's, caches and installed packages.

    A package that is already imported from outside the project, such as an editable transformers, counts as installed.
    """
    installed = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages(), str(_PACKAGE)]
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    around = map(os.path.abspath, [*_SYSTEM_FOLDERS, *caches, str(template_folder())])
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
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)  # An audit hook cannot be removed, so it is added only once.


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or not _active or getattr(_in_hook, "now", False):
        return
    name = arguments[0] if event == "open" else arguments[1]
    if not isinstance(name, str | bytes | os.PathLike):
        return
    writing = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    _in_hook.now = True
    try:
        _active[-1]._opened(Path(os.path.abspath(os.fsdecode(name))), writing=writing, caller=sys._getframe().f_back)
    finally:
        _in_hook.now = False
