"""The adapters that some folders hold."""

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
    """A trainer's checkpoints by step, then its final adapter unless that is one of them. Else the adapter itself."""
    folder = folder.expanduser()
    below = sorted(
        (step, path) for path in folder.glob("checkpoint-*") if path.is_dir() and (step := _step(path)) is not None
    )
    if not below:
        find_adapter(str(folder.absolute()), None)
        return [Checkpoint(folder, _step(folder))]
    found: list[Checkpoint] = []
    weights, problems = set(), []
    for path in [*(path for _, path in below), *[folder] * (folder / CONFIG).is_file()]:
        try:
            digest = read_adapter(path).files[WEIGHTS]
        except BadInput as error:  # The trainer may be writing it just now.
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
    """Each folder's own name, with as many of its parents as it takes to tell it from the others."""
    parts = [(folder.resolve() if folder.name in ("", "..") else folder.absolute()).parts for folder in folders]
    depths = [1] * len(folders)
    while True:
        names = ["/".join(each[-depth:]) for each, depth in zip(parts, depths, strict=True)]
        times = Counter([*names, *taken])
        if not (clashing := [at for at, name in enumerate(names) if times[name] > 1 and depths[at] < len(parts[at])]):
            return names
        for at in clashing:
            depths[at] += 1
