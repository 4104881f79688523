"""The audit of a recipe's data, with the tokenizer that training uses."""

from collections.abc import Iterator

from pytest_qlora.core.evidence.data import DataAudit
from pytest_qlora.core.jobs.job import PinnedRows
from pytest_qlora.core.jobs.training import DataAuditJob
from pytest_qlora.core.rows import Row
from pytest_qlora.data.audit import audit
from pytest_qlora.data.supervision import reloaded_stop_tokens
from pytest_qlora.worker.fresh import wants_answers_only
from pytest_qlora.worker.load import load_tokenizer
from pytest_qlora.worker.trainer import training_tokenizer


def audit_rows(job: DataAuditJob) -> DataAudit:
    tokenizer = training_tokenizer(job.model, job.trainer) if job.trainer else load_tokenizer(job.model)
    training = job.trainer.training if job.trainer else {}
    return audit(
        job.name,
        _stream(job.rows),
        tokenizer,
        stops=reloaded_stop_tokens(job.model.folder.path, None, tokenizer.eos_token_id),
        max_length=job.max_length,
        validation={name: _stream(rows) for name, rows in job.validation.items()},
        cohorts={name: _stream(rows) for name, rows in job.cohorts.items()},
        answers_only=wants_answers_only(training),
        keep_end=training.get("truncation_mode") == "keep_end",
    )


def _stream(rows: PinnedRows) -> Iterator[Row]:
    with rows.path.open(encoding="utf-8", newline="\n") as file:
        yield from map(Row.model_validate_json, file)
