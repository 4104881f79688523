"""Draw a blind sample for people to review, and keep it with their verdicts in the project's review folder."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest, write_atomically
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe.evaluation import ReviewTable
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.faults import Fault, ZeroedAdapter
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.preference.evidence import Marks, Matchup, Reviewed, Sheet, SheetItem
from pytest_qlora.subjects.preference.faults import OtherAdaptersSheet
from pytest_qlora.subjects.preference.pairs import make_matchups, prompt_samples

T = TypeVar("T", bound=Frozen)

KEY = "key.json"
"""The file with the whole sheet, including which answer is the adapter's. Reviewers must not see it."""
VERDICTS = "verdicts"
"""The folder with one file of marks for each reviewer."""
_PASSING_SCORE = 0.5
"""The lowest automatic score, scaled to the range 0 to 1, that counts as a pass."""


def _review_table(lab: Lab) -> ReviewTable:
    if lab.recipe.review is None:
        raise lab.nothing_to_judge("human review", "the recipe has no [review]")
    return lab.recipe.review


def review_folder(lab: Lab) -> Path:
    """Return the folder for this adapter, base, prompts and settings.

    Its name does not depend on the answers, so another machine can find it without generating them.
    """
    table = _review_table(lab)
    prompts = [[row.messages for row in sample.rows] for sample in prompt_samples(lab, table, "review")]
    identity = [candidate(lab).digest, lab.base.weights_fingerprint, prompts, table.rows, table.criteria]
    mode = filter(None, [lab.mode and lab.mode.chat_template_kwargs])
    return lab.recipe.path(table.folder) / json_digest([*identity, table.max_new_tokens, *mode])[:12]


def draw(pool: Sequence[tuple[Matchup, float | None]], rows: int, seed: str) -> list[SheetItem]:
    """Draw `rows` items, with as many that passed the automatic score as failed it, if there are enough of each.

    Each item is weighted by the number of rows that it stands for.
    """
    shuffler = random.Random(seed)
    strata: dict[str, list[Matchup]] = {}
    for matchup, score in pool:
        strata.setdefault("unscored" if score is None else "pass" if score >= _PASSING_SCORE else "fail", []).append(
            matchup
        )
    drawn: list[tuple[Matchup, str, float]] = []
    for done, (name, members) in enumerate(sorted(strata.items(), key=lambda item: len(item[1]))):
        size = min(len(members), max(1, (rows - len(drawn)) // (len(strata) - done)))
        drawn += [(matchup, name, len(members) / size) for matchup in shuffler.sample(members, size)]
    # Within each stratum the adapter is A as often as B, so a reviewer's bias for A or B cancels out.
    start = shuffler.randrange(2)
    items = [
        SheetItem(**dict(matchup), adapter_is_a=at % 2 == start, stratum=name, weight=weight)
        for at, (matchup, name, weight) in enumerate(drawn)
    ]
    shuffler.shuffle(items)
    return items


def make_sheet(lab: Lab, adapter: Adapter) -> Sheet:
    """Draw a sheet. The adapter's digest is the seed, so nobody can draw again to get a more favourable sample."""
    table = _review_table(lab)
    pool = make_matchups(lab, table, prompt_samples(lab, table, "review"), adapter)
    return Sheet(
        adapter_digest=adapter.digest,
        base_fingerprint=lab.base.weights_fingerprint,
        criteria=table.criteria,
        items=draw(pool, table.rows, adapter.digest),
    )


def read_or_make_sheet(lab: Lab) -> Sheet:
    """Return the candidate's sheet from the review folder. Make and store it first if there is none."""
    key = review_folder(lab) / KEY
    if not key.is_file():
        sheet = make_sheet(lab, candidate(lab))
        if not sheet.items:
            raise BadInput("there is nothing to review: every prompt is in the training data too")
        write_atomically(key, sheet.model_dump_json(indent=1))
    return _read(lab, key, Sheet)


def reviewed(lab: Lab, fault: Fault | None = None) -> Reviewed:
    """Read the candidate's sheet, if it has one, and every reviewer's marks from the review folder."""
    folder = review_folder(lab)
    if isinstance(fault, OtherAdaptersSheet):
        sheet: Sheet | None = make_sheet(lab, candidate(lab, ZeroedAdapter()))
    else:
        sheet = _read(lab, folder / KEY, Sheet) if (folder / KEY).is_file() else None
    return Reviewed(
        adapter_digest=candidate(lab, fault).digest,
        base_fingerprint=lab.base.weights_fingerprint,
        sheet=sheet,
        sheet_id=sheet.id if sheet else None,
        reviewers={file.stem: _read(lab, file, Marks) for file in sorted((folder / VERDICTS).glob("*.json"))},
        other_sheets=sum(key.parent != folder for key in folder.parent.glob(f"*/{KEY}")),
    )


def store_marks(lab: Lab, reviewer: str, marks: Marks, *, replace: bool) -> None:
    """Store a reviewer's marks. They may add to earlier marks, but may change or drop one only with `replace`."""
    name = re.sub(r"[^\w-]+", "-", reviewer).strip("-")[:80]
    if not name:
        raise BadInput("a reviewer's name needs a letter or a digit; give one with --reviewer")
    file = review_folder(lab) / VERDICTS / f"{name}.json"
    earlier = _read(lab, file, Marks).items if file.is_file() and not replace else {}
    if changed := [number for number, mark in earlier.items() if marks.items.get(number) != mark]:
        raise BadInput(
            f'"{name}" already has another verdict on item {changed[0]}; '
            "use --reviewer NAME if this file is another person's, or --replace if it is a correction"
        )
    write_atomically(file, marks.model_dump_json(indent=1))


def _read(lab: Lab, file: Path, kind: type[T]) -> T:
    """Parse a file of the review folder, and record it as an input of the run."""
    name = str(file.relative_to(lab.recipe.root) if file.is_relative_to(lab.recipe.root) else file)
    lab.note_input(name)
    try:
        found = kind.model_validate_json(limits.read_bytes(file, limits.GENERATED))
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except ValidationError as error:
        raise BadInput(f"{name} is damaged: {error.errors()[0]['msg']}") from None
    return found
