"""Measure the audit of a recipe's data, and the label masks of its trainer."""

from collections.abc import Sequence
from contextlib import suppress

from pytest_qlora.core import defaults
from pytest_qlora.core.errors import NotApplicable
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row, sample_of
from pytest_qlora.data.adapter_files import read_adapter
from pytest_qlora.lab.lab import Lab, cached_on_the_lab, measure_together
from pytest_qlora.subjects.dataset.audit import describe_file
from pytest_qlora.subjects.dataset.evidence import DataAudit, DataAuditJob, DataFile, LabelMasks, MasksJob
from pytest_qlora.subjects.dataset.faults import LeakedRows, MaskedStopToken, OverlongRows, UnmaskedPrompts

_CONTROL_ROWS = 64
"""Controls use only this many rows, because a fault that is planted in every row shows in a small sample."""

Sources = dict[str, RowSource]


def data_audit(lab: Lab, fault: object = None) -> DataAudit:
    rows, table, max_length = lab.training_rows, lab.recipe.data, _max_length(lab)
    assert table is not None
    validation, cohorts = held_out_files(lab)
    if isinstance(fault, LeakedRows):
        if not (held_out := cohorts | validation):
            raise NotApplicable("the recipe has no cohort and no validation rows that could leak")
        rows = [*sample_of(rows, _CONTROL_ROWS), *lab.rows(*next(iter(held_out.items())))]
    elif isinstance(fault, OverlongRows):
        if max_length is None:
            raise NotApplicable("the recipe cuts no rows")
        rows = [_with_filler(row, max_length) for row in sample_of(rows, _CONTROL_ROWS)]
    job = DataAuditJob(
        label="auditing the data",
        model=lab.model,
        trainer=lab.trainer if lab.recipe.lora is not None else None,
        name=table.train,
        rows=lab.pin(rows),
        max_length=max_length,
        validation={name: lab.pin(lab.rows(name, source)) for name, source in validation.items()},
        cohorts={name: lab.pin(lab.rows(name, source)) for name, source in cohorts.items()},
    )
    files = [_describe_file(lab, name) for name in (table.train, *validation | cohorts)]
    return lab.workers.measure(job).model_copy(update={"files": files})


def label_masks(lab: Lab, fault: object = None, upcoming: Sequence[object] = ()) -> LabelMasks:
    """Measure the label masks. The masks for the `upcoming` faults are measured in the same worker."""
    others = []
    for other in upcoming:
        with suppress(NotApplicable):
            others.append(_masks_job(lab, other))
    return measure_together(lab, _masks_job(lab, fault), others)


def held_out_files(lab: Lab) -> tuple[Sources, Sources]:
    """Return the validation files and the cohorts' data files, each with the table that says how to read it."""
    recipe = lab.recipe
    tables = [*filter(None, [recipe.data]), *recipe.row_cohorts.values()]
    validation: Sources = {table.validation: table for table in tables if table.validation}  # type: ignore[attr-defined]
    return validation, {cohort.data: cohort for cohort in recipe.row_cohorts.values()}


def _max_length(lab: Lab) -> int | None:
    """Return the length at which rows are truncated, or None if they are not or the recipe does not say."""
    recipe = lab.recipe
    training = defaults.training_settings(recipe, lab.machine.kind, lab.dtype)
    splits = training.get("packing") and training.get("packing_strategy") in ("bfd_split", "wrapped")
    return None if splits or (recipe.lora is None and recipe.training is None) else training["max_length"]


@cached_on_the_lab
def _describe_file(lab: Lab, location: str) -> DataFile:
    return describe_file(lab.readers[location])


def _with_filler(row: Row, tokens: int) -> Row:
    """Return the row with more than `tokens` tokens of filler before its first turn."""
    first, *rest = row.messages
    return row.model_copy(update={"messages": [first | {"content": "1 a " * tokens + first["content"]}, *rest]})


def _masks_job(lab: Lab, fault: object) -> MasksJob:
    given, training = lab.recipe.adapter, lab.trainer.training
    job = MasksJob(
        label="reading the trainer's batches",
        model=lab.model,
        trainer=lab.trainer,
        rows=lab.pinned_training_rows,
        adapter=read_adapter(lab.recipe.path(given.path)).pinned if given else None,
    )
    if not isinstance(fault, UnmaskedPrompts | MaskedStopToken):
        return job
    rows = lab.training_rows
    if isinstance(fault, UnmaskedPrompts):
        rows = [row for row in rows if not row.is_text]
        if not rows or not defaults.answers_only(training):
            raise NotApplicable("the recipe trains on whole rows, so there is no prompt to unmask")
    plant = "unmask" if isinstance(fault, UnmaskedPrompts) else "mask the stop"
    planted = {"plant": plant, "rows": lab.pin(sample_of(rows, _CONTROL_ROWS)), "label": f"{job.label} (control)"}
    return job.model_copy(update=planted)
