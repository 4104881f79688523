"""Scores adapters and baselines on one task for `qlora compare`. It needs no project, and loads the base once."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.comparing.baselines import PromptedBase, other_adapter, without_rows
from pytest_qlora.comparing.checkpoints import Checkpoint, checkpoints_in, distinct_names
from pytest_qlora.comparing.comparison import Comparison
from pytest_qlora.comparing.ranking import Entry
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.core.text import count
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.drafting.options import DraftOptions, draft_tables
from pytest_qlora.drafting.task import TASK
from pytest_qlora.engine.evidence import Completions
from pytest_qlora.gate.promotion import promoted_folder
from pytest_qlora.gate.releases import releases_of
from pytest_qlora.lab.lab import Lab, workers_for
from pytest_qlora.lab.workers import cache_folder, release_engine
from pytest_qlora.subjects.quality.evidence import CohortScores
from pytest_qlora.subjects.quality.measure.answers import base_completions
from pytest_qlora.subjects.quality.measure.cohorts import paired
from pytest_qlora.subjects.quality.measure.samples import gate_sample
from pytest_qlora.subjects.validation import lab_problems


@dataclass(frozen=True)
class Baselines:
    against: Sequence[str] = ()
    """The adapters to compare with. Each is a folder, or "promoted" for the current release."""
    few_shot: int | None = None
    """The number of examples in the few-shot baseline, or None to leave that baseline out."""
    instructions: str | None = None


def rank(folders: Sequence[Path], given: DraftOptions, baselines: Baselines) -> Comparison:
    if baselines.instructions is not None and baselines.few_shot is None:
        raise BadInput("instructions are for the few-shot baseline; ask for that baseline too (0 examples is allowed)")
    notes: list[str] = []
    others = {(folder := _folder_of(name)).resolve(): Checkpoint(folder, None) for name in baselines.against}
    found = {each.folder.resolve(): each for folder in folders for each in checkpoints_in(folder, notes)}
    if not found:
        raise BadInput("name at least one adapter, or a trainer's output folder")
    lab = _lab_for(next(iter(found.values())).folder, given, notes)
    lab.workers.keeps_engine = True
    try:
        entries = _entries(lab, others | found, set(others), given, baselines, notes)
    finally:
        release_engine()
    notes += [note for entry in entries for note in _warnings_about(entry)]
    return Comparison(entries, given.task or "", notes)


def _folder_of(name: str) -> Path:
    if name != "promoted":
        return Path(name).expanduser()
    if (folder := promoted_folder(releases := releases_of(Path.cwd() / RECIPE_FILE))) is None:
        raise BadInput(f"nothing has been promoted in {os.path.relpath(releases.folder)}; run this in the project")
    return folder


def _lab_for(adapter: Path, given: DraftOptions, notes: list[str]) -> Lab:
    """Open a lab on a recipe that is drafted in memory for the adapter. What it assumes is added to `notes`."""
    draft = Draft(Path.cwd())
    draft_tables(draft, adapter, given)
    if draft.unpinned:
        raise BadInput(f"{draft.unpinned}; name the base's folder, or its ID@COMMIT, with --base")
    notes += draft.assumed
    recipe = parse_recipe(draft.tables, draft.folder / RECIPE_FILE)
    lab = Lab(recipe, workers_for(recipe, cache=cache_folder(None)))
    if problems := lab_problems(lab):
        raise BadInput("; ".join(problem.partition(": ")[2] for problem in problems))
    return lab


def _entries(
    lab: Lab,
    checkpoints: dict[Path, Checkpoint],
    others: set[Path],
    given: DraftOptions,
    baselines: Baselines,
    notes: list[str],
) -> list[Entry]:
    """Score the base, the few-shot baseline and each adapter. `others` holds the folders of baseline adapters."""
    sample = gate_sample(lab, TASK)
    names = distinct_names([each.folder for each in checkpoints.values()], ["base", "few-shot"])
    # Prepare every adapter first, so that bad input is reported before any time is spent on generating.
    adapters = [
        other_adapter(lab, each.folder, as_packaged=given.quantization is None) for each in checkpoints.values()
    ]
    prompted = (
        None
        if baselines.few_shot is None
        else PromptedBase(lab, baselines.few_shot, baselines.instructions).answer(sample, 1)
    )
    (base,) = base_completions(lab, [sample])
    left_out = prompted.left_out if prompted else frozenset()
    if prompted:
        notes.append(f"few-shot is {prompted.baseline} from the {prompted.baseline.examples_from} rows.")
    if left_out:
        notes.append(
            f"{count(len(left_out), 'row')} left out of every score, for being or repeating a few-shot example."
        )

    def scores(completions: Completions) -> CohortScores:
        return without_rows(paired(lab, sample, base, completions), left_out)

    entries = [Entry("base", "base", scores(base))]
    if not entries[0].scores.held_out:
        raise BadInput(f"no row of {given.task} is left to score: all are training rows or examples")
    if seen := len(entries[0].scores.pairs) - len(entries[0].scores.held_out):
        notes.append(f"{count(seen, 'row')} left out for being in the training data too.")
    entries += [Entry("few-shot", "few-shot", scores(prompted.completions))] if prompted else []
    for name, (resolved, checkpoint), adapter in zip(names, checkpoints.items(), adapters, strict=True):
        answered = adapter.answer(sample, 1).completions
        entries.append(
            Entry(
                name,
                "against" if resolved in others else "adapter",
                scores(answered),
                checkpoint.folder,
                checkpoint.step,
            )
        )
        if adapter.baseline.base_assumed:
            notes.append(f"The base that {name} records was not found, so it ran on {lab.base.model}.")
        elif adapter.lab.model != lab.model:
            notes.append(f"{name} ran on {adapter.lab.base.model} with its own recorded settings, unlike the others.")
    return entries


def _warnings_about(entry: Entry) -> Iterator[str]:
    answers = [pair.adapter for pair in entry.scores.held_out]
    if broken := sum(not math.isfinite(answer.score) for answer in answers):
        yield f"{entry.name}: logits are not finite on {count(broken, 'row')}, which count as wrong."
    if cut := sum(answer.unfinished and answer.score < 1 for answer in answers):
        yield f"{entry.name}: {count(cut, 'answer')} cut off unfinished at {entry.scores.max_new_tokens:,} tokens."
