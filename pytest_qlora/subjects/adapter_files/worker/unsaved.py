"""Find the weights that the recipe's trainer trains but PEFT does not save."""

import tempfile
from pathlib import Path

from peft import get_peft_model_state_dict

from pytest_qlora.lab.worker.load import load_base
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer, encode_rows, training_tokenizer
from pytest_qlora.subjects.adapter_files.evidence import Unsaved, UnsavedJob


def list_unsaved(job: UnsavedJob) -> Unsaved:
    """Build the recipe's trainer, and list the parameters that it trains but PEFT would not save."""
    spec = job.trainer.with_training(**BRIEF)
    tokenizer = training_tokenizer(job.model, spec)
    rows = encode_rows(job.rows.read(), tokenizer, spec)
    with tempfile.TemporaryDirectory() as scratch:
        model = build_trainer(spec, load_base(job.model), tokenizer, rows, None, Path(scratch)).model
    # Tensors are compared by storage, because PEFT renames the ones that it saves.
    saved = {tensor.data_ptr() for tensor in get_peft_model_state_dict(model).values()}
    return Unsaved(
        names=[name for name, p in model.named_parameters() if p.requires_grad and p.data_ptr() not in saved]
    )
