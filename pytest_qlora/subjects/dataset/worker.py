"""Audit the rows with the training tokenizer, and inspect one epoch of the trainer's batches."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from pytest_qlora.core.defaults import answers_only
from pytest_qlora.core.errors import BadInput, CannotMeasure
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.encoding import IGNORED, BatchEncoder, batches, encode_prompt
from pytest_qlora.data.model_folder import positions_of
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.load import load_tokenizer
from pytest_qlora.lab.worker.trainer import fresh_trainer, has_rows, training_tokenizer
from pytest_qlora.subjects.dataset.audit import audit
from pytest_qlora.subjects.dataset.evidence import DataAudit, DataAuditJob, LabelMasks, MasksJob, Tally
from pytest_qlora.subjects.dataset.matching import ExpectedRow, RowMatcher, as_characters
from pytest_qlora.subjects.dataset.rendering import TemplateChecker, check_template_date
from pytest_qlora.subjects.dataset.tokens import quoted, reloaded_stop_tokens

_SAME_WEIGHTS = 0.02
"""Two rows of the output head count as equal if they are closer than this share of a typical row's norm."""

Batch = Mapping[str, Any]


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


def label_masks(job: MasksJob) -> LabelMasks:
    """Build the recipe's trainer, and compare the labels in one epoch of its batches with the rows it was given."""
    spec, rows, tally = job.trainer.with_training(dataloader_drop_last=False), job.rows.read(), Tally()
    tokenizer, max_length = training_tokenizer(job.model, spec), spec.training["max_length"]
    adapter = job.adapter.path if job.adapter else None
    stops = reloaded_stop_tokens(job.model.folder.path, adapter, load_tokenizer(job.model).eos_token_id)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = fresh_trainer(job.model, spec, rows, Path(scratch))
        serving = _serving_tokenizer(job, trainer, Path(scratch), tally)
        expected = list(_expected_rows(job, rows, tokenizer, serving, stops, tally))
        splits = spec.training.get("packing_strategy") == "bfd_split"
        matcher = RowMatcher(expected, tokenizer, stops, max_length, splits, tally)
        collator = getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__)
        if job.plant:
            trainer.data_collator = _FaultyCollator(trainer.data_collator, job.plant, stops)
        leak, built, tokens, supervised = None, 0, 0, Counter[int]()
        for batch in trainer.get_train_dataloader() if has_rows(trainer) else ():
            built += 1
            progress.report(built, 0)
            for index, sequences in enumerate(_sequences(batch)):
                starts = []
                for places, ids, labels in sequences:
                    starts += [places[start] for start in matcher.match(ids, labels)]
                    wanted = [label for label in labels[1:] if label != IGNORED]
                    tokens += len(ids) * bool(wanted)
                    supervised.update(wanted)
                if leak is None and len(starts) > 1 and starts[1] - starts[0] > 2:
                    leak = _packing_leak(trainer, batch, index, starts)
            if built >= 2 * len(rows) and not hasattr(trainer.train_dataset, "__len__"):
                break  # An iterable dataset may never end.
        matcher.finish()
        _check_untrained_tokens(
            trainer.model, supervised.keys() & {*tokenizer.get_added_vocab().values(), *stops}, tokenizer, tally
        )
    return LabelMasks(
        rows=len(rows),
        rows_trained=sum(row.seen for row in expected),
        batches=built,
        tokens=tokens,
        supervised_tokens=supervised.total(),
        max_length=max_length,
        collator=collator,
        stop_tokens=stops,
        packing_leak=leak,
        packing_noise=1e-3 if job.model.dtype == "float32" and not spec.training.get("bf16") else 0.02,
        findings=tally.findings(),
        samples=matcher.samples,
    )


def _serving_tokenizer(job: MasksJob, trainer: Any, scratch: Path, tally: Tally) -> Any:
    """Load the tokenizer that is saved with the adapter, as a server would. Fall back to the base's."""
    folder = job.adapter.path if job.adapter else scratch / "tokenizer"
    if not job.adapter and isinstance(trainer.processing_class, PreTrainedTokenizerBase):
        trainer.processing_class.save_pretrained(folder)
    serving = load_tokenizer(job.model, folder)
    config = folder / "tokenizer_config.json"
    if has_tokenizer(folder) and config.is_file() and json.loads(config.read_bytes()).get("padding_side") == "right":
        tally.add("right_padding", None)
    check_template_date(serving, tally)
    return serving


def _expected_rows(
    job: MasksJob, rows: Sequence[Row], tokenizer: Any, serving: Any, stops: Collection[int], tally: Tally
) -> Iterator[ExpectedRow]:
    """Yield each row as the model should receive it, and record what the template and tokenizer do wrong."""
    training = job.trainer.training
    asks_for_answers_only = training.get("completion_only_loss") or training.get("assistant_only_loss")
    encode, checker = BatchEncoder(tokenizer), TemplateChecker(tokenizer, stops, tally)
    for batch in batches(rows):
        progress.report(0, 0)
        for row, tokenized in zip(batch, encode(batch), strict=True):
            checker.check(row, tokenized)
            if row.is_text and asks_for_answers_only:
                tally.add("text_supervised", row.line)
            if row.answered:
                _check_prompt(row, tokenized.ids, tokenizer, serving, tally)
            whole = row.is_text or not answers_only(training)
            yield ExpectedRow(row.line, as_characters(tokenized.ids), tokenized.answers, whole)


def _check_prompt(row: Row, ids: list[int], tokenizer: Any, serving: Any, tally: Tally) -> None:
    """Record a finding if the row's training tokens do not start with the prompt that a server would send."""
    try:
        served = encode_prompt(row, serving)
    except BadInput as error:
        tally.add("prompt_not_prefix", row.line, str(error))
        return
    if ids[: len(served)] != served:
        at = next((at for at, (a, b) in enumerate(zip(ids, served, strict=False)) if a != b), len(ids))
        trained, sent = tokenizer.decode(ids[at : at + 6]), serving.decode(served[at : at + 6])
        tally.add("prompt_not_prefix", row.line, f"training has {quoted(trained)} where a server sends {quoted(sent)}")


def _sequences(batch: Batch) -> Iterator[list[tuple[list[int], list[int], list[int]]]]:
    """Split each row of the batch where `position_ids` restarts. Yield the indices, tokens and labels of each part."""
    if "labels" not in batch or "input_ids" not in batch:
        raise CannotMeasure(f"the collator gives {', '.join(batch)}, and not both input_ids and labels")
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    for index, (ids, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)):
        attended = mask[index].tolist() if mask is not None and mask.dim() == 2 else [1] * len(ids)
        places = [at for at, label in enumerate(labels) if attended[at] or label != IGNORED]
        numbered = positions[index].tolist() if positions is not None and positions.dim() == 2 else None
        restarts = [n for n, at in enumerate(places) if n and numbered and numbered[at] == 0]
        stretches = [places[start:end] for start, end in pairwise([0, *restarts, len(places)])]
        yield [(some, [ids[at] for at in some], [labels[at] for at in some]) for some in stretches if some]


def _packing_leak(trainer: Any, batch: Batch, index: int, starts: list[int]) -> float:
    """Return how far the second packed row's hidden states move when the first row's tokens are changed.

    The trainer's own loss function runs both passes, so that they use the attention mask that training uses.
    """
    layers = [module for module in trainer.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise CannotMeasure("this architecture's layers are not recognised, so packed rows cannot be compared")
    states = []
    hooks = [
        layer.register_forward_hook(lambda _, __, out: states.append(out[0] if isinstance(out, tuple) else out))
        for layer in layers
    ]
    first, second = starts[:2]
    changed = batch["input_ids"].clone()
    changed[index, first + 1 : second] = (
        changed[index, first + 1 : second] + 1
    ) % trainer.model.get_input_embeddings().weight.shape[0]
    watched = []
    trainer.model.train()
    for ids in (batch["input_ids"], changed):
        torch.manual_seed(0)
        with torch.no_grad(), trainer.accelerator.autocast():
            trainer.compute_loss(trainer.model, trainer._prepare_inputs({**batch, "input_ids": ids}))
        watched.append(states[-1][index, second : starts[2] if len(starts) > 2 else second + 16].float())
        states.clear()
    for hook in hooks:
        hook.remove()
    return float(((watched[0] - watched[1]).norm(dim=-1) / watched[0].norm(dim=-1).clamp(min=1e-12)).max())


@torch.no_grad()
def _check_untrained_tokens(model: Any, tokens: Collection[int], tokenizer: Any, tally: Tally) -> None:
    """Record supervised tokens whose row in a frozen output head equals another token's row.

    This happens if the base was never trained on its chat tokens. No adapter below the head can separate their logits.
    """
    head = model.get_output_embeddings()
    if not tokens or head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    weight = head.weight
    if not weight.is_floating_point():
        return
    ordered = sorted(token for token in tokens if token < len(weight))
    near = _SAME_WEIGHTS * weight[:: max(1, len(weight) // 1000)].float().norm(dim=1).median()
    exact = "donot_use_mm_for_euclid_dist"
    matches = sum(
        (torch.cdist(weight[ordered].float(), part.float(), compute_mode=exact) < near).sum(dim=1)
        for part in weight.split(4096)
    )
    for token, others in zip(ordered, (torch.as_tensor(matches) - 1).tolist(), strict=True):
        if others > 0:
            name = excerpt(tokenizer.decode([token]))
            note = f"{name} has the same weights as {others:,} more, so its probability stays below 1/{others + 1}"
            tally.add("untrained_token", None, note)


class _FaultyCollator:
    """Runs the trainer's own collator, then plants a fault. It is a class so that loader processes can unpickle it."""

    def __init__(self, collate: Callable[..., Any], plant: str, stops: list[int]) -> None:
        self.collate, self.plant, self.stops = collate, plant, stops

    def __call__(self, rows: Any) -> Any:
        batch = self.collate(rows)
        ids = batch["input_ids"]
        if self.plant == "unmask":
            batch["labels"] = ids.clone()
        else:
            batch["labels"] = batch["labels"].masked_fill(torch.isin(ids, torch.tensor(self.stops)), IGNORED)
        return batch
