"""The report that the process which ran an item sends to the process which writes the receipt."""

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
from pytest_qlora.harness.redaction import Redactor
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
"""The most points of the training loss curve that a receipt keeps."""


class ItemReport(Frozen):
    """One item's result and evidence, with everything that the receipt needs to know about the run.

    Each report repeats the facts about the run, such as which items were collected. xdist's controller cannot see them,
    and a worker that crashes could not send them at the end.
    """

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


def item_report_for(config: pytest.Config, result: Result, verdicts: list[Verdict]) -> ItemReport:
    """Build an item's report, without local paths and secrets, and without the rows' text if the recipe asks so."""
    state = config.stash[STATE]
    lab = state.lab
    assert lab is not None
    redactor = Redactor(lab)
    recipe, environment = redactor.recipe(plain(lab.recipe.model_dump(exclude_unset=True))), _environment(lab)
    judgements, evidence = [], {}
    for verdict in verdicts:
        item = evidence_of(verdict.evidence)
        # Scores are not redacted, because a path in a row or an answer is part of that text.
        redact: Callable[[Any], Any] = (
            (lambda value: value) if isinstance(verdict.evidence, CohortScores) else redactor.data
        )
        if (data := redact(item.data)) != item.data:
            item = item.model_copy(update={"data": data})
            verdict = _recomputed_from(verdict, item)
        if not lab.recipe.receipt.examples:
            public = {*strings_in(recipe), *strings_in(plain(environment))}
            verdict, item = withhold(verdict, item, public, _rows_text(lab))
        evidence[key := json_digest(item.data)] = item
        judgements.append(Judgement.model_validate(redact(plain(judgement_of(verdict, key)))))
    message = result.message if lab.recipe.receipt.examples else _message_without_rows(result, judgements)
    candidate = lab.candidate
    _note_inputs(lab, tracker_of(config, lab.recipe.root), state)
    return ItemReport(
        result=result.model_copy(
            update={
                "judgements": judgements,
                "message": redactor.message(message),
                "fault": redactor.data(result.fault),
            }
        ),
        evidence=evidence,
        unverified=[
            redactor.message(what)
            for what in (
                *(what for verdict in verdicts if not result.control for what in verdict.unverified),
                *lab.unverified,
            )
        ],
        planned=[item.model_copy(update={"fault": redactor.data(item.fault)}) for item in state.planned.values()],
        problems=[*state.problems, *(redactor.message(str(changed_meanwhile(name))) for name in lab.changed_files())],
        recipe=recipe,
        subjects=lab.subjects,
        inputs=redactor.inputs(lab.inputs) | {BASE_FILE + name: digest for name, digest in lab.base_settings.items()},
        candidate_folder=redactor.path(candidate.path) if candidate else None,
        losses=_losses(lab, candidate.path) if candidate else [],
        base=lab.base,
        environment=environment,
    )


def _note_inputs(lab: Lab, tracker: Tracker, state: State) -> None:
    """Record the input files that no fixture names: the recipe, the lock file and whatever the project's code read."""
    lab.note_read({state.recipe_file.name: state.recipe_digest})
    if lock := lab.recipe.environment.lock:
        lab.note_input(lock)
    tracker.ignored |= {lab.base_folder, *(watch.folder for watch in lab.watches)} - {lab.recipe.root}
    lab.note_read(tracker.digests())
    lab.note_read(lab.workers.files_read.get(lab.recipe.root, {}))


def _recomputed_from(verdict: Verdict, redacted: Evidence) -> Verdict:
    """Recompute the verdict from the redacted evidence, so that it is worded as `qlora verify` will word it.

    The original is returned if it cannot be recomputed, or if the codes would change.
    """
    try:
        recomputed = recompute(verdict.check, plain(verdict.limits), redacted)
    except ValueError:
        return verdict
    return recomputed if recomputed is not None and codes(recomputed) == codes(verdict) else verdict


def _environment(lab: Lab) -> Environment:
    machine, variables = lab.machine, measured_settings(lab.workers.environment)
    for name in CARD_VARIABLES:  # It does not matter which of several identical cards was used.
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
    """Return the text of every turn and column of the rows that the run has read."""
    texts = [[[turn.get("content") for turn in row.messages], list(row.columns.values())] for row in lab.rows_read]
    return set(strings_in(texts))


def _message_without_rows(result: Result, judgements: list[Judgement]) -> str:
    """Rebuild the result's message from judgements in which the text of the rows is withheld."""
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
    """Return (step, loss) from the trainer's log, thinned evenly back from the last step. None means not finite."""
    try:
        log = load_state(candidate_folder / TRAINER_STATE)["log_history"]
        losses = [(int(entry["step"]), float(entry["loss"])) for entry in log if "loss" in entry]
    except (BadInput, ValueError, KeyError, TypeError, OverflowError):
        losses = []
    kept = losses[:: -max(1, math.ceil(len(losses) / _MOST_LOSSES))][::-1]
    return [(step, loss if math.isfinite(loss) else None) for step, loss in kept]
