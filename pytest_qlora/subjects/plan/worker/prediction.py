"""The prediction: every layer is traced."""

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
from pytest_qlora.subjects.plan.evidence import PlannedRun, PredictedPeak, Prediction, PredictJob, fit_of, highest
from pytest_qlora.subjects.plan.worker.checkpoint import checkpoint_layout, layer_and_part, staged
from pytest_qlora.subjects.plan.worker.record import Window, record
from pytest_qlora.subjects.plan.worker.refusals import refusing_failures
from pytest_qlora.subjects.plan.worker.replay import by_phase, replay
from pytest_qlora.subjects.plan.worker.tensors import large_tensors, saved_by_layers
from pytest_qlora.subjects.plan.worker.trace import Trace
from pytest_qlora.subjects.plan.worker.windows import run_data, run_lengths

_MOST_ROWS = 2000
_LENGTH_SAMPLE = 1000
_LORA_MATRIX = re.compile(r"\.lora_(embedding_)?[AB]\.default(\.weight)?$")


def predict(job: PredictJob) -> Prediction:
    gc.freeze()  # Trainer collects garbage, and would otherwise walk the whole training stack each time.
    run = job.run
    with refusing_failures(run), staged(run.model) as base:
        config, layout = load_config(base), checkpoint_layout(base)
        if job.adapter_bytes:
            run = _with_adapter_of(job.adapter_bytes, run, base)
    window, notes = _window(job, config)
    trace = record(run, window)
    peaks = by_phase(replay(trace, expandable=run.expandable_segments).peaks)
    squeezed = {capacity: _squeezed(trace, run, highest(peaks), capacity) for capacity in job.capacities}
    expanded = None
    if not run.expandable_segments and fit_of(highest(peaks).used_bytes, job.capacities[0]) != "fits":
        expanded = highest(replay(trace, expandable=True).peaks).used_bytes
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
        saved_by_layers_bytes=saved_by_layers(trace, config.get_text_config()),
        trainable_parameters=trace.trainable_parameters,
        cache_bytes_per_token=cache_bytes_per_token(config.get_text_config()),
        tensors=large_tensors(trace, config.get_text_config()),
        notes=notes,
    )


def sampled_rows(run: PlannedRun, pinned: PinnedRows | None, most: int = _LENGTH_SAMPLE) -> list[Encoded]:
    """Evenly spaced rows. Only their lengths and what is supervised are kept, which takes far less room."""
    if pinned is None:
        return []
    rows, tokenizer = pinned.read(), training_tokenizer(run.model, run.trainer)
    encoded = (encode_rows([row], tokenizer, run.trainer)[0] for row in rows[:: math.ceil(len(rows) / most)])
    labels = ([IGNORED if label == IGNORED else 3 for label in row["labels"]] for row in encoded)
    return [Encoded(input_ids=[3] * len(row), labels=row) for row in labels]


def cache_bytes_per_token(config: Any) -> int | None:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    own = kinds[: len(kinds) - (getattr(config, "num_kv_shared_layers", None) or 0)]
    attending = [at for at, kind in enumerate(own) if "attention" in kind and "linear" not in kind]
    return sum(2 * _cached_values(config.per_layer_config[at]) for at in attending) or None


def _cached_values(layer: Any) -> int:
    """The keys and values that one layer keeps of a token. Gemma 4's layers differ in the width of their heads."""
    if not (heads := getattr(layer, "num_attention_heads", None)):
        return 0
    if latent := getattr(layer, "kv_lora_rank", None):
        return int(latent + layer.qk_rope_head_dim)
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(2 * (getattr(layer, "num_key_value_heads", None) or heads) * width)


def _with_adapter_of(size_bytes: int, run: PlannedRun, base: ModelSpec) -> PlannedRun:
    """The run at the lowest rank whose matrices take `size_bytes` in 16 bits. They are counted without the tracer."""
    # Initializations such as PiSSA's decompose the base's weights, and so allow no rank above their width.
    run = run.changed({"lora.r": 1, "lora.rank_pattern": {}, "lora.init_lora_weights": True, "lora.loftq_config": {}})
    parameters = weightless_adapted_model(base, copy.deepcopy(run.trainer.lora)).named_parameters()
    bytes_per_rank = 2 * sum(tensor.numel() for name, tensor in parameters if _LORA_MATRIX.search(name))
    return run.changed({"lora.r": math.ceil(size_bytes / bytes_per_rank)})


def _window(job: PredictJob, config: Any) -> tuple[Window, list[str]]:
    limit = job.run.trainer.training["max_length"]
    if job.lengths:
        cut = sum(length > limit for length in job.lengths)
        notes = [f"training.max_length cuts {count(cut, 'row')} to {limit:,} tokens."] if cut else []
        return functools.partial(run_lengths, lengths=job.lengths), notes
    if job.in_their_order and job.rows:
        rows = sampled_rows(job.run, job.rows, _MOST_ROWS)
        whole = len(rows) == len(job.rows.read())
        notes = [] if whole else [f"The data is a sample of {len(rows):,} rows, so its order is not the real run's."]
        return functools.partial(run_data, rows=rows), notes
    lengths = [len(row["input_ids"]) for row in sampled_rows(job.run, job.rows)]
    schedule = standard_schedule(job.run.trainer, worst_shape(job.run.trainer, config), lengths)
    return lambda spec, model, tokenizer, observer: run_window(spec, model, tokenizer, schedule, observer), []


def _squeezed(trace: Trace, run: PlannedRun, roomy: PredictedPeak, capacity: int) -> list[PredictedPeak] | None:
    cap = capacity - roomy.outside_bytes
    if not 0.98 * roomy.allocated_bytes <= cap < roomy.reserved_bytes:  # Otherwise the outcome is plain.
        return None
    capped = replay(trace, expandable=run.expandable_segments, cap=cap)
    return None if capped.refused_bytes else by_phase(capped.peaks)
