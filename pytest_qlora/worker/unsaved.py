"""Weights that the recipe's trainer would train, and PEFT would not save."""

import tempfile
from pathlib import Path

from peft import get_peft_model_state_dict

from pytest_qlora.core.jobs.audit import Unsaved, UnsavedJob
from pytest_qlora.worker.load import load_base
from pytest_qlora.worker.trainer import BRIEF, build_trainer, encode_rows, training_tokenizer


def unsaved(job: UnsavedJob) -> Unsaved:
    spec = job.trainer.with_training(**BRIEF)
    tokenizer = training_tokenizer(job.model, spec)
    rows = encode_rows(job.rows.read(), tokenizer, spec)
    with tempfile.TemporaryDirectory() as scratch:
        model = build_trainer(spec, load_base(job.model), tokenizer, rows, None, Path(scratch)).model
    # By storage, since PEFT renames what it saves.
    saved = {tensor.data_ptr() for tensor in get_peft_model_state_dict(model).values()}
    return Unsaved(
        names=[name for name, p in model.named_parameters() if p.requires_grad and p.data_ptr() not in saved]
    )
