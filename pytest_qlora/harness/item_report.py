"""What travels from the process that ran an item to the one that writes the receipt."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.frozen import Frozen, plain
from pytest_qlora.core.integrity import changed_meanwhile
from pytest_qlora.core.tracking import Tracker
from pytest_qlora.core.verdict import Verdict
from pytest_qlora.gate.decision import Judgement, Planned, Result
from pytest_qlora.gate.receipt import BASE_FILE, Device, Environment, Evidence, Target
from pytest_qlora.gate.recomputing import codes, evidence_of, judgement_of, recompute
from pytest_qlora.gate.withholding import WITHHELD, strings_in, withhold
from pytest_qlora.harness.redaction import Portable
from pytest_qlora.harness.startup import tracker_of
from pytest_qlora.harness.state import STATE, State
from pytest_qlora.lab.environment import CARD_VARIABLES, library_versions, measured_settings
from pytest_qlora.lab.evidence import BaseIdentity
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.subjects.memory.measure import target_name
from pytest_qlora.subjects.quality.evidence import CohortScores
from pytest_qlora.subjects.training.measure import STATE as TRAINER_STATE
from pytest_qlora.subjects.training.measure import load_state

_MOST_LOSSES = 400


class Dispatch(Frozen):
    """It repeats what was collected, which xdist's controller cannot see and a crashed worker could not send later."""

    result: Result
    evidence: dict[str, Evidence]
    unverified: list[str]
    planned: list[Planned]
    problems: list[str]
    recipe: dict[str, Any]
    subjects: dict[str, str]
    inputs: dict[str, str]
    candidate_folder: str | None
    losses: list[tuple[int, float | None]]
    base: BaseIdentity
    environment: Environment


def dispatch_for(config: pytest.Config, result: Result, verdicts: list[Verdict]) -> Dispatch:
    state = config.stash[STATE]
    lab = state.lab
    assert lab is not None
    portable = Portable(lab)
    recipe, environment = portable.recipe(plain(lab.recipe.model_dump(exclude_unset=True))), _environment(lab)
    judgements, evidence = [], {}
    for verdict in verdicts:
        item = evidence_of(verdict.evidence)
        # A path in a row or an answer is the example's own text.
        scrub: Callable[[Any], Any] = (
            (lambda value: value) if isinstance(verdict.evidence, CohortScores) else portable.data
        )
        if (data := scrub(item.data)) != item.data:
            item = item.model_copy(update={"data": data})
            verdict = _reworded(verdict, item)
        if not lab.recipe.receipt.examples:
            public = {*strings_in(recipe), *strings_in(plain(environment))}
            verdict, item = withhold(verdict, item, public, _rows_text(lab))
        evidence[key := json_digest(item.data)] = item
        judgements.append(Judgement.model_validate(scrub(plain(judgement_of(verdict, key)))))
    message = result.message if lab.recipe.receipt.examples else _quoting_nothing(result, judgements)
    candidate = lab.candidate
    _note_inputs(lab, tracker_of(config, lab.recipe.root), state)
    return Dispatch(
        result=result.model_copy(
            update={
                "judgements": judgements,
                "message": portable.message(message),
                "fault": portable.data(result.fault),
            }
        ),
        evidence=evidence,
        unverified=[
            portable.message(what)
            for what in (
                *(what for verdict in verdicts if not result.control for what in verdict.unverified),
                *lab.unverified,
            )
        ],
        planned=[item.model_copy(update={"fault": portable.data(item.fault)}) for item in state.planned.values()],
        problems=[*state.problems, *(portable.message(str(changed_meanwhile(name))) for name in lab.changed_files())],
        recipe=recipe,
        subjects=lab.subjects,
        inputs=portable.inputs(lab.inputs) | {BASE_FILE + name: digest for name, digest in lab.base_settings.items()},
        candidate_folder=portable.path(candidate.path) if candidate else None,
        losses=_losses(lab, candidate.path) if candidate else [],
        base=lab.base,
        environment=environment,
    )


def _note_inputs(lab: Lab, tracker: Tracker, state: State) -> None:
    """Adds the files that no fixture names: the recipe, the lock, and all that the project's code has read."""
    lab.note_read({state.recipe_file.name: state.recipe_digest})
    if lock := lab.recipe.environment.lock:
        lab.note_input(lock)
    tracker.ignored |= {lab.base_folder, *(watch.folder for watch in lab.watches)} - {lab.recipe.root}
    lab.note_read(tracker.digests())
    lab.note_read(lab.workers.files_read.get(lab.recipe.root, {}))


def _reworded(verdict: Verdict, scrubbed: Evidence) -> Verdict:
    """As `qlora verify` will word it, from the evidence that the receipt holds."""
    try:
        again = recompute(verdict.check, plain(verdict.limits), scrubbed)
    except ValueError:
        return verdict
    return again if again is not None and codes(again) == codes(verdict) else verdict


def _environment(lab: Lab) -> Environment:
    machine, variables = lab.machine, measured_settings(lab.workers.environment)
    for name in CARD_VARIABLES:  # Which of several like cards measured is of no account.
        variables.pop(name, None)
    if machine.kind == "cpu" and (threads := lab.workers.environment.get("OMP_NUM_THREADS")):
        variables["OMP_NUM_THREADS"] = threads
    return Environment(
        device=Device(kind=machine.kind, name=machine.name, total_bytes=machine.total_bytes),
        target=Target(name=target_name(lab), usable_bytes=lab.recipe.target.usable_bytes or machine.total_bytes),
        dtype=lab.dtype,
        libraries=library_versions(),
        variables=variables,
    )


@cached_on_the_lab
def _rows_text(lab: Lab) -> set[str]:
    """Every turn and column of the rows that the run has read."""
    texts = [[[turn.get("content") for turn in row.messages], list(row.columns.values())] for row in lab.rows_read]
    return set(strings_in(texts))


def _quoting_nothing(result: Result, judgements: list[Judgement]) -> str:
    """The message again, from verdicts that were made without the examples' text."""
    if result.status in ("skipped", "not_applicable"):
        return result.message
    if result.status == "held":
        return "; ".join(judgement.summary for judgement in judgements)
    found = [v for judgement in judgements for v in (*judgement.violations, judgement.doubt) if v]
    code = result.message.partition(":")[0]
    if same := next((violation for violation in found if violation.code == code), None):
        return str(same)
    return f"{result.violates}: " * (result.status == "caught") + f"{WITHHELD}: see pytest's output]"


@cached_on_the_lab
def _losses(lab: Lab, candidate_folder: Path) -> list[tuple[int, float | None]]:
    try:
        log = load_state(candidate_folder / TRAINER_STATE)["log_history"]
        losses = [(int(entry["step"]), float(entry["loss"])) for entry in log if "loss" in entry]
    except (BadInput, ValueError, KeyError, TypeError, OverflowError):
        losses = []
    kept = losses[:: -max(1, math.ceil(len(losses) / _MOST_LOSSES))][::-1]
    return [(step, loss if math.isfinite(loss) else None) for step, loss in kept]
