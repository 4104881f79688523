"""Packaging the candidate with all that it takes to serve it as it was judged."""

import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.core.evidence.cohorts import Completions
from pytest_qlora.core.evidence.memory import MemoryTrace
from pytest_qlora.core.evidence.package import MANIFEST, Manifest, Quality
from pytest_qlora.core.files import building, discard, file_digest, json_digest, text_digest
from pytest_qlora.core.integrity import changed_meanwhile, differing
from pytest_qlora.core.jobs.completions import JudgedAnswer
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, Adapter
from pytest_qlora.data.base_files import NAMED_TEMPLATES, has_tokenizer, tokenizer_files
from pytest_qlora.data.model_folder import multimodal_class, read_settings
from pytest_qlora.faults import Fault, WrongWeights, ZeroedAdapter
from pytest_qlora.measure.answers import base_completions, tuned_completions
from pytest_qlora.measure.candidate import candidate
from pytest_qlora.measure.cohorts import Cohorts
from pytest_qlora.measure.environment import library_versions
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.locks import locked
from pytest_qlora.measure.memory import memory_ledger
from pytest_qlora.measure.samples import Sample, gate_sample

_LORA_KEYS = ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules", "rank_pattern", "alpha_pattern")
_SLOW_TO_REPEAT = 512
"""Tokens. Plain `generate` takes as long for a batch as for its longest reply."""
_REPEATED_ROWS = 24
"""Over all cohorts, for the clean load. Plain `generate` takes them as one batch."""


@dataclass(frozen=True)
class Package:
    path: Path
    files: dict[str, str]
    """SHA-256 of each file as it was packaged, the manifest included."""
    answers: list[JudgedAnswer]
    """A few held-out rows of each cohort, with the answers that were judged."""


def build_package(lab: Lab, fault: Fault | None = None) -> Package:
    of_the_judged = None if isinstance(fault, WrongWeights) else fault
    adapter, cohorts = candidate(lab, of_the_judged), Cohorts(lab, of_the_judged)
    names = list(lab.recipe.row_cohorts)
    cohorts.measure(names)
    samples = [gate_sample(lab, name).through(1) for name in names]
    judged = tuned_completions(lab, samples, adapter, "the candidate")
    if isinstance(fault, WrongWeights):
        adapter = candidate(lab, ZeroedAdapter())
    texts = _written_files(lab, adapter, judged)
    copies = {WEIGHTS: adapter.path / WEIGHTS} | _tokenizer_files(lab, adapter)
    # The weights' hash is the one taken when they were judged, so a file changed since cannot pass for them.
    files = {name: adapter.files.get(name) or file_digest(path) for name, path in copies.items()}
    files |= {name: text_digest(text) for name, text in texts.items()}
    rank = adapter.config.get("r", 8)
    manifest = Manifest(
        files=dict(sorted(files.items())),
        base=lab.base,
        model_class=lab.model.model_class or multimodal_class(lab.base_folder),
        chat_template_kwargs=lab.mode.chat_template_kwargs if lab.mode else {},
        dtype=lab.dtype,
        quantization=lab.model.quantization,
        lora={key: adapter.config.get(key) for key in _LORA_KEYS}
        | {"scaling": adapter.config.get("lora_alpha", 8) / (rank**0.5 if adapter.config.get("use_rslora") else rank)},
        libraries=library_versions(),
        memory=_memory(lab),
        quality={
            name: Quality(scorer=c.scorer, rows=len(c.held_out), base_score=c.base_score, adapter_score=c.adapter_score)
            for name in names
            for c in [cohorts[name]]
        },
    )
    texts[MANIFEST] = manifest.model_dump_json(indent=2)
    files[MANIFEST] = text_digest(texts[MANIFEST])

    home = lab.output / "packages" if fault is None else lab.workers.cache / "folders"
    folder = home / json_digest(files)[:16]
    with locked(lab.workers.cache / "locks" / folder.name):
        if not _holds_exactly(folder, files):
            discard(folder)
            with building(folder) as part:
                for name, path in copies.items():
                    (part / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, part / name)
                for name, text in texts.items():
                    (part / name).write_bytes(text.encode())
                if changed := differing(part, files):
                    raise changed_meanwhile(copies[changed[0]])
    if fault is None:
        lab.subjects |= {f"packages/{folder.name}/{name}": digest for name, digest in files.items()}
    most = math.ceil(_REPEATED_ROWS / max(1, len(samples)))
    cohort_answers = zip(samples, base_completions(lab, samples), judged, strict=True)
    return Package(folder, files, [answer for each in cohort_answers for answer in _telling_answers(lab, *each, most)])


def _holds_exactly(folder: Path, files: dict[str, str]) -> bool:
    there = {path.relative_to(folder).as_posix() for path in folder.rglob("*")} - {NAMED_TEMPLATES}
    return there == files.keys() and not differing(folder, files)


def _tokenizer_files(lab: Lab, adapter: Adapter) -> dict[str, Path]:
    source = adapter.path if has_tokenizer(adapter.path) else lab.base_folder
    return {name: source / name for name in tokenizer_files(source)}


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
        template = read_settings(tokenizer["tokenizer_config.json"]).get("chat_template")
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


def _telling_answers(lab: Lab, sample: Sample, base: Completions, judged: Completions, most: int) -> list[JudgedAnswer]:
    """Those that differ from the base's come first, since a package without the tune would repeat the others."""

    def rank(index: int) -> tuple[bool, bool]:
        reply = judged.generations[index]
        return reply == base.generations.get(index), len(reply.tokens) > _SLOW_TO_REPEAT

    order = sorted(judged.generations, key=rank)
    return [
        JudgedAnswer(
            cohort=sample.name,
            row=lab.in_mode(sample.rows[index]).model_copy(update={"columns": {}}),
            generation=judged.generations[index],
        )
        for index in order[:most]
    ]
