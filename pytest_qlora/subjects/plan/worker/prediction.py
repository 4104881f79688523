"""The job that predicts a run's memory, by tracing every layer of the base."""

import copy
import functools
import gc
import math
import re
from typing import Any

from pytest_qlora.core.text import count
from pytest_qlora.data.encoding import IGNORED, Encoded
from pytest_qlora.lab.jobs import ModelSpec, PinnedRows
from pytest_qlora.lab.worker.load import load_config, weightless_adapted_model
from pytest_qlora.lab.worker.trainer import encode_rows, training_tokenizer
from pytest_qlora.subjects.memory.worker.window import run_window, standard_schedule, worst_shape
from pytest_qlora.subjects.plan.evidence import PlannedRun, PredictedPeak, Prediction, PredictJob, fit_of, highest_peak
from pytest_qlora.subjects.plan.worker.large_tensors import large_tensors, saved_activation_bytes
from pytest_qlora.subjects.plan.worker.record import Window, record
from pytest_qlora.subjects.plan.worker.replay import by_phase, replay
from pytest_qlora.subjects.plan.worker.trace import Trace
from pytest_qlora.subjects.plan.worker.untraceable import explaining_failures
from pytest_qlora.subjects.plan.worker.weightless_base import config_only_base, layer_and_part, weights_layout
from pytest_qlora.subjects.plan.worker.windows import run_data, run_lengths

_MAX_TRACED_ROWS = 2000
_LENGTH_SAMPLE = 1000
_LORA_MATRIX = re.compile(r"\.lora_(embedding_)?[AB]\.default(\.weight)?$")


def predict(job: PredictJob) -> Prediction:
    gc.freeze()  # Trainer runs the garbage collector, which would otherwise scan all the libraries' objects each time.
    run = job.run
    with explaining_failures(run), config_only_base(run.model) as base:
        config, layout = load_config(base), weights_layout(base)
        if job.adapter_bytes:
            run = _with_adapter_of(job.adapter_bytes, run, base)
    window, notes = _window_and_notes(job, config)
    trace = record(run, window)
    peaks = by_phase(replay(trace, expandable=run.expandable_segments).peaks)
    squeezed = {capacity: _peaks_under_cap(trace, run, highest_peak(peaks), capacity) for capacity in job.capacities}
    expanded = None
    if not run.expandable_segments and fit_of(highest_peak(peaks).used_bytes, job.capacities[0]) != "fits":
        expanded = highest_peak(replay(trace, expandable=True).peaks).used_bytes
    if (run.model.quantization or {}).get("load_in_8bit"):
        notes.append("An int8 layer keeps its outlier features in 16 bits; more than the 0.1% assumed will cost more.")
    return Prediction(
        peaks=peaks,
        squeezed={capacity: found for capacity, found in squeezed.items() if found},
        with_expandable_segments_bytes=expanded,
        worst_shape=worst_shape(run.trainer, config),
        parameters=sum(math.prod(shape) for shape, _ in layout.values()),
        layers=config.get_text_config().num_hidden_layers,
        outer_parameters=sum(math.prod(shape) for name, (shape, _) in layout.items() if not layer_and_part(name)),
        saved_by_layers_bytes=saved_activation_bytes(trace, config.get_text_config()),
        trainable_parameters=trace.trainable_parameters,
        cache_bytes_per_token=cache_bytes_per_token(config.get_text_config()),
        tensors=large_tensors(trace, config.get_text_config()),
        notes=notes,
    )


def sampled_rows(run: PlannedRun, pinned: PinnedRows | None, most: int = _LENGTH_SAMPLE) -> list[Encoded]:
    """Encode up to `most` evenly spaced rows.

    To save memory, keep only their lengths and which tokens are supervised.
    """
    if pinned is None:
        return []
    rows, tokenizer = pinned.read(), training_tokenizer(run.model, run.trainer)
    encoded = (encode_rows([row], tokenizer, run.trainer)[0] for row in rows[:: math.ceil(len(rows) / most)])
    labels = ([IGNORED if label == IGNORED else 3 for label in row["labels"]] for row in encoded)
    return [Encoded(input_ids=[3] * len(row), labels=row) for row in labels]


def cache_bytes_per_token(config: Any) -> int | None:
    """Return the bytes of 16-bit KV cache that one token takes, or None if the config does not say."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    own = kinds[: len(kinds) - (getattr(config, "num_kv_shared_layers", None) or 0)]
    attending = [at for at, kind in enumerate(own) if "attention" in kind and "linear" not in kind]
    return sum(2 * _cached_values(config.per_layer_config[at]) for at in attending) or None


def _cached_values(layer: Any) -> int:
    """Count the key and value elements that one layer caches per token. Gemma 4's layers differ in head width."""
    if not (heads := getattr(layer, "num_attention_heads", None)):
        return 0
    if latent := getattr(layer, "kv_lora_rank", None):
        return int(latent + layer.qk_rope_head_dim)
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(2 * (getattr(layer, "num_key_value_heads", None) or heads) * width)


def _with_adapter_of(size_bytes: int, run: PlannedRun, base: ModelSpec) -> PlannedRun:
    """Return the run at the lowest rank whose matrices take `size_bytes` in 16 bits, counted without the tracer."""
    # Initializations such as PiSSA decompose the base's weights, so they allow no rank above the weights' width.
    run = run.changed({"lora.r": 1, "lora.rank_pattern": {}, "lora.init_lora_weights": True, "lora.loftq_config": {}})
    parameters = weightless_adapted_model(base, copy.deepcopy(run.trainer.lora)).named_parameters()
    bytes_per_rank = 2 * sum(tensor.numel() for name, tensor in parameters if _LORA_MATRIX.search(name))
    return run.changed({"lora.r": math.ceil(size_bytes / bytes_per_rank)})


def _window_and_notes(job: PredictJob, config: Any) -> tuple[Window, list[str]]:
    """Choose the short run that the job asks for, and return it with any notes for the user."""
    limit = job.run.trainer.training["max_length"]
    if job.lengths:
        cut = sum(length > limit for length in job.lengths)
        notes = [f"training.max_length cuts {count(cut, 'row')} to {limit:,} tokens."] if cut else []
        return functools.partial(run_lengths, lengths=job.lengths), notes
    if job.in_their_order and job.rows:
        rows = sampled_rows(job.run, job.rows, _MAX_TRACED_ROWS)
        whole = len(rows) == len(job.rows.read())
        notes = [] if whole else [f"The data is a sample of {len(rows):,} rows, so its order is not the real run's."]
        return functools.partial(run_data, rows=rows), notes
    lengths = [len(row["input_ids"]) for row in sampled_rows(job.run, job.rows)]
    schedule = standard_schedule(job.run.trainer, worst_shape(job.run.trainer, config), lengths)
    return lambda spec, model, tokenizer, observer: run_window(spec, model, tokenizer, schedule, observer), []


def _peaks_under_cap(
    trace: Trace, run: PlannedRun, uncapped: PredictedPeak, capacity: int
) -> list[PredictedPeak] | None:
    """Return the peaks on a card so full that the allocator must release cached blocks and retry.

    Return None if the card has room without that, or if the run does not fit even then.
    """
    cap = capacity - uncapped.outside_bytes
    # Outside this range the run clearly fits, or clearly does not.
    if not 0.98 * uncapped.allocated_bytes <= cap < uncapped.reserved_bytes:
        return None
    capped = replay(trace, expandable=run.expandable_segments, cap=cap)
    return None if capped.refused_bytes else by_phase(capped.peaks)
