"""Finds the adapters in a trainer's output folder, and gives them distinct names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, read_adapter
from pytest_qlora.data.adapter_folder import find_adapter
from pytest_qlora.subjects.training.measure import STATE, load_state


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int | None


def _step(folder: Path) -> int | None:
    if numbered := re.fullmatch(r"checkpoint-([0-9]+)", folder.name):
        return int(numbered[1])
    try:
        step = load_state(folder / STATE).get("global_step")
    except BadInput:
        return None
    return step if isinstance(step, int) else None


def checkpoints_in(folder: Path, notes: list[str]) -> list[Checkpoint]:
    """Return the folder's checkpoints in order of step, then its final adapter unless that repeats a checkpoint.

    A folder without checkpoints must be an adapter itself. A checkpoint that cannot be read is left out, and a note
    about it is added to `notes`.
    """
    folder = folder.expanduser()
    by_step = sorted(
        (step, path) for path in folder.glob("checkpoint-*") if path.is_dir() and (step := _step(path)) is not None
    )
    if not by_step:
        find_adapter(str(folder.absolute()), None)
        return [Checkpoint(folder, _step(folder))]
    found: list[Checkpoint] = []
    weights, problems = set(), []
    for path in [*(path for _, path in by_step), *[folder] * (folder / CONFIG).is_file()]:
        try:
            digest = read_adapter(path).files[WEIGHTS]
        except BadInput as error:  # The trainer may still be writing this checkpoint.
            problems.append(f"{path} is left out: {error}")
            continue
        if path != folder or digest not in weights:
            found.append(Checkpoint(path, _step(path)))
        weights.add(digest)
    if not found:
        raise BadInput(f"no checkpoint of {folder} can be read: {problems[0]}")
    notes += problems
    return found


def distinct_names(folders: Sequence[Path], taken: Sequence[str]) -> list[str]:
    """Name each folder by its last part, adding parents until the name differs from the others and from `taken`."""
    parts = [(folder.resolve() if folder.name in ("", "..") else folder.absolute()).parts for folder in folders]
    depths = [1] * len(folders)
    while True:
        names = ["/".join(each[-depth:]) for each, depth in zip(parts, depths, strict=True)]
        counts = Counter([*names, *taken])
        if not (clashing := [at for at, name in enumerate(names) if counts[name] > 1 and depths[at] < len(parts[at])]):
            return names
        for at in clashing:
            depths[at] += 1
