"""Package the candidate, and load the package in a fresh interpreter."""

import json
import math
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import CannotMeasure, QloraError
from pytest_qlora.core.files import building, discard, file_digest, folder_digests, json_digest, text_digest
from pytest_qlora.core.integrity import Pinned, Watch, changed_meanwhile, differing
from pytest_qlora.data.adapter_files import CONFIG, MANIFEST, WEIGHTS, Adapter
from pytest_qlora.data.base_files import NAMED_TEMPLATES, has_tokenizer, tokenizer_files, weight_files
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import multimodal_class, read_settings
from pytest_qlora.engine.evidence import Completions
from pytest_qlora.lab.cache import locked
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.environment import library_versions
from pytest_qlora.lab.faults import Fault, ZeroedAdapter
from pytest_qlora.lab.lab import Lab, measure_together
from pytest_qlora.subjects.memory.evidence import MemoryTrace
from pytest_qlora.subjects.memory.measure import memory_ledger
from pytest_qlora.subjects.package.evidence import CleanLoad, CleanLoadJob, JudgedAnswer, Manifest, Quality
from pytest_qlora.subjects.package.faults import ChangedByte, OtherBase, WrongWeights
from pytest_qlora.subjects.quality.measure.answers import base_completions, tuned_completions
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.measure.samples import Sample, gate_sample

_LORA_KEYS = ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules", "rank_pattern", "alpha_pattern")
_LONG_REPLY_TOKENS = 512
"""Replies with more tokens are picked last, because a batch takes as long as its longest reply."""
_REPEATED_ROWS = 24
"""How many answers the clean load repeats, over all cohorts together. Plain `generate` takes them as one batch."""
_CONTROL_ROWS = 4
"""A control's batch size. It repeats the shortest answers first, and stops at the first that changed."""


@dataclass(frozen=True)
class Package:
    path: Path
    files: dict[str, str]
    """SHA-256 of each file as it was packaged, the manifest included."""
    answers: list[JudgedAnswer]
    """A few held-out rows of each cohort, with the answers that were judged."""


def build_package(lab: Lab, fault: Fault | None = None) -> Package:
    """Write the candidate's package, unless an identical one exists. A package with a fault goes into the cache."""
    judged_fault = None if isinstance(fault, WrongWeights) else fault
    adapter, cohorts = candidate(lab, judged_fault), Cohorts(lab, judged_fault)
    names = list(lab.recipe.row_cohorts)
    cohorts.measure(names)
    samples = [gate_sample(lab, name).through(1) for name in names]
    judged = tuned_completions(lab, samples, adapter, "the candidate")
    if isinstance(fault, WrongWeights):
        adapter = candidate(lab, ZeroedAdapter())
    texts = _generated_files(lab, adapter, judged)
    copies = {WEIGHTS: adapter.path / WEIGHTS} | _tokenizer_files(lab, adapter)
    # Use the hash that was taken when the weights were judged, so that a file changed since then is noticed.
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
    return Package(
        folder, files, [answer for each in cohort_answers for answer in _answers_to_repeat(lab, *each, most)]
    )


def clean_load(lab: Lab, fault: Fault | None = None, upcoming: Sequence[object] = ()) -> CleanLoad:
    """Load the package in a fresh interpreter. An `upcoming` WrongWeights control runs afterwards in the same one."""
    after_packaging = isinstance(fault, ChangedByte | OtherBase)
    job = _clean_load_job(lab, None if after_packaging else fault)
    if not after_packaging:
        others = []
        with suppress(QloraError):  # The control will hit the same error, and report it.
            others = [_clean_load_job(lab, WrongWeights())] if not fault and WrongWeights() in upcoming else []
        return measure_together(lab, job, others)

    with tempfile.TemporaryDirectory(dir=lab.workers.scratch) as scratch:
        source = job.model.folder if isinstance(fault, OtherBase) else job.package
        copy = Pinned(path=Path(scratch, source.path.name), digest=json_digest([source.digest, repr(fault)]))
        other_base = job.model.model_copy(update={"folder": copy})
        planted = job.model_copy(update={"model": other_base} if isinstance(fault, OtherBase) else {"package": copy})
        if cached := lab.workers.cached(planted):
            return cached
        (_other_base if isinstance(fault, OtherBase) else _change_a_byte)(source.path, copy.path)
        return lab.workers.measure(planted)


def _holds_exactly(folder: Path, files: dict[str, str]) -> bool:
    there = {path.relative_to(folder).as_posix() for path in folder.rglob("*")} - {NAMED_TEMPLATES}
    return there == files.keys() and not differing(folder, files)


def _tokenizer_files(lab: Lab, adapter: Adapter) -> dict[str, Path]:
    source = adapter.path if has_tokenizer(adapter.path) else lab.base_folder
    return {name: source / name for name in tokenizer_files(source)}


def _generated_files(lab: Lab, adapter: Adapter, judged: Sequence[Completions]) -> dict[str, str]:
    """Return the text of each file that is generated for the package, by its name."""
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
    """Return the memory ledger for the manifest, if the gate requires one and it can be measured here."""
    if lab.recipe.lora is None or "memory-ledger" not in lab.recipe.gate.require:
        return None
    try:
        return memory_ledger(lab)
    except CannotMeasure:
        return None


def _answers_to_repeat(
    lab: Lab, sample: Sample, base: Completions, judged: Completions, most: int
) -> list[JudgedAnswer]:
    """Pick the answers to repeat. Answers that differ from the base's come first: only they show a missing adapter."""

    def rank(index: int) -> tuple[bool, bool]:
        reply = judged.generations[index]
        return reply == base.generations.get(index), len(reply.tokens) > _LONG_REPLY_TOKENS

    order = sorted(judged.generations, key=rank)
    return [
        JudgedAnswer(
            cohort=sample.name,
            row=lab.in_mode(sample.rows[index]).model_copy(update={"columns": {}}),
            generation=judged.generations[index],
        )
        for index in order[:most]
    ]


def _clean_load_job(lab: Lab, fault: Fault | None) -> CleanLoadJob:
    package, control = build_package(lab, fault), isinstance(fault, WrongWeights)
    watch = Watch.start(package.path, ["**/*"])
    batch_size = min(map(lab.batch_size, lab.recipe.row_cohorts.values()), default=1)
    return CleanLoadJob(
        label="loading the package in a fresh interpreter",
        model=lab.model,
        package=Pinned(path=package.path, digest=json_digest(folder_digests(package.path)), watch=watch),
        expected_files=package.files,
        expected_base=lab.base.weights_fingerprint,
        answers=sorted(package.answers, key=lambda each: len(each.generation.tokens)) if control else package.answers,
        batch_size=min(batch_size, _CONTROL_ROWS) if control else batch_size,
        until_a_change=control,
    )


def _change_a_byte(package: Path, copy: Path) -> None:
    shutil.copytree(package, copy)
    with (copy / WEIGHTS).open("r+b") as file:
        file.seek(-2, 2)
        byte = file.read(1)[0]
        file.seek(-2, 2)
        file.write(bytes([byte ^ 1]))


def _other_base(base: Path, copy: Path) -> None:
    """Make a base with different weights: link its files, but copy the smallest shard and shift one matrix in it."""
    shard = min(weight_files(base), key=lambda file: file.stat().st_size)
    copy.mkdir()
    for file in base.iterdir():
        if file == shard:
            shutil.copyfile(file, copy / file.name)
        else:
            (copy / file.name).symlink_to(file.absolute())
    tensor = min(stored_tensors(shard), key=lambda tensor: (len(tensor.shape) < 2, tensor.size))
    with (copy / shard.name).open("r+b") as stream:
        stream.seek(tensor.start)
        data = stream.read(tensor.size)
        stream.seek(tensor.start)
        stream.write(bytes([data[8] ^ 1]) + data[9:] + data[:8])  # The flipped bit changes a constant matrix too.
