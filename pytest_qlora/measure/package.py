"""Packaging the candidate with all that it takes to serve it as it was judged."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.core.evidence.cohorts import Completions
from pytest_qlora.core.evidence.memory import MemoryTrace
from pytest_qlora.core.evidence.package import MANIFEST, Manifest, Quality
from pytest_qlora.core.files import building, file_digest, json_digest, text_digest
from pytest_qlora.core.jobs.completions import JudgedBatch
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, Adapter
from pytest_qlora.data.base_files import TOKENIZER_FILES, has_tokenizer
from pytest_qlora.faults import Fault
from pytest_qlora.measure.candidate import candidate
from pytest_qlora.measure.cohorts import Cohorts, Sample, gate_sample, tuned_completions
from pytest_qlora.measure.environment import library_versions
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.locks import locked
from pytest_qlora.measure.memory import memory_ledger

_LORA_KEYS = ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class Package:
    path: Path
    files: dict[str, str]
    """SHA-256 of each file as it was packaged, the manifest included."""
    batches: list[JudgedBatch]
    """Held-out rows with the answers that were judged, batched as they were then."""


def build_package(lab: Lab, fault: Fault | None = None) -> Package:
    adapter, cohorts = candidate(lab, fault), Cohorts(lab, fault)
    cohorts.measure(list(cohorts))
    samples = [gate_sample(lab, name) for name in cohorts]
    judged = tuned_completions(lab, samples, adapter, "the candidate")
    texts = _written_files(lab, adapter, judged)
    copies = {WEIGHTS: adapter.path / WEIGHTS} | _tokenizer_files(lab, adapter)
    # The weights' hash is the one taken when they were judged, so a file changed since cannot pass for them.
    files = {name: adapter.files.get(name) or file_digest(path) for name, path in copies.items()}
    files |= {name: text_digest(text) for name, text in texts.items()}
    rank = adapter.config.get("r", 8)
    manifest = Manifest(
        files=dict(sorted(files.items())),
        base=lab.base,
        dtype=lab.dtype,
        quantization=lab.model.quantization,
        lora={key: adapter.config.get(key) for key in _LORA_KEYS}
        | {"scaling": adapter.config.get("lora_alpha", 8) / (rank**0.5 if adapter.config.get("use_rslora") else rank)},
        libraries=library_versions(),
        memory=_memory(lab),
        quality={
            name: Quality(scorer=c.scorer, rows=len(c.held_out), base_score=c.base_score, adapter_score=c.adapter_score)
            for name, c in cohorts.items()
        },
    )
    texts[MANIFEST] = manifest.model_dump_json(indent=2)
    files[MANIFEST] = text_digest(texts[MANIFEST])

    home = lab.output / "packages" if fault is None else lab.workers.cache / "folders"
    folder = home / json_digest(files)[:16]
    with locked(lab.workers.cache / "locks" / folder.name):
        if not folder.is_dir():
            with building(folder) as part:
                for name, path in copies.items():
                    shutil.copyfile(path, part / name)
                for name, text in texts.items():
                    (part / name).write_bytes(text.encode())
    if fault is None:
        lab.subjects |= {f"packages/{folder.name}/{name}": digest for name, digest in files.items()}
    return Package(folder, files, [_last_batch(sample, done) for sample, done in zip(samples, judged, strict=True)])


def _tokenizer_files(lab: Lab, adapter: Adapter) -> dict[str, Path]:
    source = adapter.path if has_tokenizer(adapter.path) else lab.base_folder
    return {name: source / name for name in TOKENIZER_FILES if (source / name).is_file()}


def _written_files(lab: Lab, adapter: Adapter, judged: Sequence[Completions]) -> dict[str, str]:
    config = dict(adapter.config)
    if lab.hub_reference:
        config["base_model_name_or_path"], config["revision"] = lab.hub_reference
    else:
        config["base_model_name_or_path"] = str(lab.base_folder)
    stop_tokens = sorted({token for done in judged for token in done.stop_tokens})
    texts = {
        CONFIG: json.dumps(config, indent=2, sort_keys=True),
        "generation_config.json": json.dumps({"do_sample": False, "eos_token_id": stop_tokens or None}, indent=2),
    }
    tokenizer = _tokenizer_files(lab, adapter)
    if "chat_template.jinja" not in tokenizer and "tokenizer_config.json" in tokenizer:
        template = json.loads(tokenizer["tokenizer_config.json"].read_bytes()).get("chat_template")
        if isinstance(template, str):
            texts["chat_template.jinja"] = template
    return texts


def _memory(lab: Lab) -> MemoryTrace | None:
    if lab.recipe.lora is None or "memory-ledger" not in lab.recipe.gate.require:
        return None
    try:
        return memory_ledger(lab)
    except CannotMeasure:
        return None


def _last_batch(sample: Sample, done: Completions) -> JudgedBatch:
    batch = done.batches[-1]
    return JudgedBatch(
        cohort=sample.name,
        rows=[sample.rows[index].model_copy(update={"columns": {}}) for index in batch],
        generations=[done.generations[index] for index in batch],
        max_new_tokens=sample.table.max_new_tokens,
    )
