"""The audit of a recipe's data, with the tokenizer that training uses."""

from pytest_qlora.core.defaults import answers_only
from pytest_qlora.core.evidence.data import DataAudit
from pytest_qlora.core.jobs.training import DataAuditJob
from pytest_qlora.data.audit import audit
from pytest_qlora.data.model_folder import positions_of
from pytest_qlora.data.supervision import reloaded_stop_tokens
from pytest_qlora.worker.load import load_tokenizer
from pytest_qlora.worker.trainer import training_tokenizer


def audit_rows(job: DataAuditJob) -> DataAudit:
    tokenizer = training_tokenizer(job.model, job.trainer) if job.trainer else load_tokenizer(job.model)
    training = job.trainer.training if job.trainer else {}
    return audit(
        job.name,
        job.rows.stream(),
        tokenizer,
        stops=reloaded_stop_tokens(job.model.folder.path, None, tokenizer.eos_token_id),
        max_length=job.max_length,
        positions=positions_of(job.model.folder.path),
        validation={name: rows.stream() for name, rows in job.validation.items()},
        cohorts={name: rows.stream() for name, rows in job.cohorts.items()},
        answers_only=answers_only(training),
        keep_end=training.get("truncation_mode") == "keep_end",
    )
