"""Finding the files that a receipt names, and hashing them again."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import file_digest
from pytest_qlora.core.paths import OUTPUT_FOLDER
from pytest_qlora.core.recipe import read_tables
from pytest_qlora.core.text import some_of
from pytest_qlora.core.verdict import Violation
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.data.base_files import NAMED_TEMPLATES, settings_digests
from pytest_qlora.data.fingerprint import weights_fingerprint
from pytest_qlora.gate.receipt import BASE_FILE, Predicate, Receipt

ADDED_BY_PROMOTION = ("receipt.json", "receipt.dsse.json", "README.md", "requirements.lock")
"""The files that a promotion adds to the package's own."""


@dataclass(frozen=True)
class Places:
    """The folders in which a receipt's files were found. None means that the folder was not found."""

    project: Path | None
    shipped: Path | None
    """The package's folder, or the candidate's if there is no package."""


@dataclass
class Rehashed:
    """The result of hashing a receipt's files again."""

    matching: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    base_matches: bool = False


def locate(receipt: Receipt, file: Path, project: Path | None = None, package: Path | None = None) -> Places:
    """Find the project and the shipped files for the receipt at `file`, unless the caller names their folders."""
    for given in (project, package):
        if given and not given.is_dir():
            raise BadInput(f"there is no folder {given}")
    beside = file.absolute().parent
    # A release is verified without its project, which may have changed since the promotion.
    promoted = is_version(beside)
    project = project or (None if promoted else _project_of(receipt, beside))
    folders = [package, beside if promoted else None]
    if receipt.package:
        outputs = [beside, beside.parent, *([project / OUTPUT_FOLDER] if project else [])]
        folders += [output / receipt.package for output in outputs]
    elif project and receipt.predicate.candidate_folder:
        folders.append(project / receipt.predicate.candidate_folder)
    return Places(project, next((folder for folder in folders if folder and _exists(folder, "dir")), None))


def rehash(receipt: Receipt, places: Places) -> Rehashed:
    """Hash each file that the receipt names and that can be found, and compare it with the recorded digest."""
    run, found = receipt.predicate, Rehashed()
    own = {name: digest for name, digest in run.inputs.items() if not name.startswith(BASE_FILE)}
    _compare(found, places.project, own, "", whole=False)
    _compare_base(found, run, places.project)
    merge = run.recipe.get("merge")
    if places.project and isinstance(merge, dict) and isinstance(merge.get("path"), str):
        _compare(found, places.project / merge["path"], receipt.digests("merged/"), "merged/", whole=False)
    else:
        _compare(
            found, places.project / OUTPUT_FOLDER if places.project else None, receipt.other_outputs, "", whole=False
        )
    if places.project and run.recipe_file in found.matching and run.recipe:
        gate = read_tables(places.project / run.recipe_file).get("gate", {})
        if (gate.get("require", []), gate.get("single_purpose", False)) != (run.required, run.single_purpose):
            message = f"the required contracts are not those of {run.recipe_file}"
            found.violations.append(Violation(code="results.roster", message=message))
    _compare(found, places.shipped, receipt.shipped, f"{receipt.package or 'candidate'}/", whole=True)
    if receipt.package:
        folder = places.project / run.candidate_folder if places.project and run.candidate_folder else None
        candidate = folder if folder and _exists(folder, "dir") else None
        _compare(found, candidate, receipt.digests("candidate/"), "candidate/", whole=True)
    if places.shipped and (receipt.package or is_version(places.shipped)):
        # An added file matters, because loaders use whatever they find, such as a chat template.
        entries = [*places.shipped.iterdir(), *places.shipped.glob(f"{NAMED_TEMPLATES}/*")]
        there = {path.relative_to(places.shipped).as_posix() for path in entries} - {NAMED_TEMPLATES}
        if added := sorted(there - receipt.shipped.keys() - set(ADDED_BY_PROMOTION)):
            message = f"the package has files that were not judged: {some_of(added)}"
            found.violations.append(Violation(code="file.added", message=message))
    return found


def is_version(folder: Path) -> bool:
    """Whether the folder is a release that `qlora promote` wrote."""
    return (folder / WEIGHTS).is_file() and (folder / "requirements.lock").is_file()


def _exists(path: Path, kind: Literal["dir", "file"]) -> bool:
    try:
        return path.is_dir() if kind == "dir" else path.is_file()
    except OSError:  # The name may be too long, or we may lack permission for the folder.
        return False


def _project_of(receipt: Receipt, beside: Path) -> Path | None:
    """Find the folder that the run was in, or one with the same recipe. An unrelated project's files must not count."""
    run = receipt.predicate
    stamp = re.sub(r"[^0-9T]", "", run.finished)[:15]
    for folder in (beside, *beside.parents, Path.cwd(), *Path.cwd().parents):
        if _exists(recipe := folder / run.recipe_file, "file") and (
            beside.is_relative_to(folder / OUTPUT_FOLDER)
            or any((folder / OUTPUT_FOLDER / "receipts").glob(f"{stamp}.*"))
            or file_digest(recipe) == run.inputs.get(run.recipe_file)
        ):
            return folder
    return None


def _compare_base(found: Rehashed, run: Predicate, project: Path | None) -> None:
    """Check that a base in a local folder is unchanged. A base on the Hub is already pinned by its commit."""
    if run.base is None or run.base.revision:
        return
    table = (
        read_tables(project / run.recipe_file).get("base") if project and run.recipe_file in found.matching else None
    )
    model, subfolder = (str(table.get(key, "")) if isinstance(table, dict) else "" for key in ("model", "subfolder"))
    folder = project / Path(model).expanduser() / subfolder if project and model else None
    if folder is None or not _exists(folder, "dir"):
        return
    pinned = run.base.weights_fingerprint
    judged = {name.removeprefix(BASE_FILE): d for name, d in run.inputs.items() if name.startswith(BASE_FILE)}
    now = settings_digests(folder) if judged else {}  # Receipts before version 0.5 pin only the weights.
    changed = [name for name in sorted(judged | now) if judged.get(name) != now.get(name)]
    try:
        changed += ["its weights"] * bool(pinned and weights_fingerprint(folder) != pinned)
    except (BadInput, OSError):
        changed.append("its weights")
    if changed:
        message = f"the base in {folder} is not the one that was judged: {some_of(changed)} changed"
        found.violations.append(Violation(code="file.changed", message=message))
    else:
        found.base_matches = bool(pinned)


def _compare(found: Rehashed, folder: Path | None, digests: dict[str, str], prefix: str, *, whole: bool) -> None:
    """Compare a folder's files with their digests. With `whole`, a file missing from the folder is a violation."""
    for name, digest in digests.items():
        if folder is None or not _exists(folder / name, "file"):
            if folder is not None and whole:
                found.violations.append(Violation(code="file.missing", message=f"{folder / name} is missing"))
            else:
                found.absent.append(prefix + name)
        elif file_digest(folder / name) == digest:
            found.matching.append(prefix + name)
        else:
            message = f"{folder / name} is not the file that was judged, whose SHA-256 starts {digest[:12]}"
            found.violations.append(Violation(code="file.changed", message=message))
