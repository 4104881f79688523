"""The lab: a recipe resolved on this machine into the base, the rows and the trainer that jobs take as inputs."""

import json
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from pytest_qlora.core import defaults
from pytest_qlora.core.errors import BadInput, NotApplicable, QloraError
from pytest_qlora.core.files import file_digest, json_digest, text_digest, write_atomically
from pytest_qlora.core.frozen import plain
from pytest_qlora.core.integrity import Pinned, Watch, current_digest
from pytest_qlora.core.limits import read_text
from pytest_qlora.core.paths import OUTPUT_FOLDER, template_folder
from pytest_qlora.core.recipe import CohortTable, Dtype, Recipe
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.core.usercode import code_digest
from pytest_qlora.data.adapter_files import Adapter, read_adapter
from pytest_qlora.data.base_files import INDEX, SETTINGS_FILES, find_base, is_hub_id, settings_digests, weight_files
from pytest_qlora.data.fingerprint import weights_fingerprint
from pytest_qlora.data.model_folder import multimodal_class
from pytest_qlora.data.reader import Reader
from pytest_qlora.lab.environment import worker_environment
from pytest_qlora.lab.evidence import BaseIdentity, ClassJob, Machine, Mode
from pytest_qlora.lab.exchange import read_entry, write_entry
from pytest_qlora.lab.jobs import EvidenceT, Job, ModelSpec, PinnedRows, TrainerSpec, UserFunction
from pytest_qlora.lab.mode import mode_of
from pytest_qlora.lab.progress import ProgressLine
from pytest_qlora.lab.workers import Workers, cache_folder

P = ParamSpec("P")
T = TypeVar("T")


def workers_for(
    recipe: Recipe, *, fresh_since: float = 0, progress: ProgressLine | None = None, cache: Path | None = None
) -> Workers:
    declared = "expandable_segments" in recipe.target.model_fields_set
    environment = worker_environment(
        expandable_segments=recipe.target.expandable_segments if declared else None, hub_kernels=recipe.base.use_kernels
    )
    return Workers(
        cache or cache_folder(recipe.root),
        environment=environment,
        fresh_since=fresh_since,
        stall_seconds=recipe.gate.stall_seconds,
        progress=progress,
    )


class Lab:
    """A recipe's inputs on this machine. Each is resolved on first use, and stays the same for the rest of the run."""

    def __init__(self, recipe: Recipe, workers: Workers | None = None) -> None:
        self.recipe = recipe
        self.workers = workers or workers_for(recipe)
        self.started = time.time()
        self.output = recipe.root / OUTPUT_FOLDER
        self.inputs: dict[str, str] = {}
        """SHA-256 of each of the project's files that was read, by the name that the recipe gives it."""
        self.subjects: dict[str, str] = {}
        """Digests of the files that are being judged, for the receipt."""
        self.unverified: list[str] = []
        """What the fixtures could not measure, for the receipt's "not verified" list."""
        self.readers: dict[str, Reader] = {}
        """By location, the reader of each data file that has been read, with its notes on that file."""
        self.watches: list[Watch] = []
        """Watches that detect changes to the folders that are being judged."""
        self._read_twice: set[str] = set()
        self.candidate: Adapter | None = None
        """The adapter being judged, once it has been read or trained. `lab.candidate.candidate` sets it."""
        self._rows: dict[tuple[str, str], list[Row]] = {}
        self._results: dict[Hashable, Any] = {}

    @property
    def machine(self) -> Machine:
        return self.workers.machine

    @cached_property
    def dtype(self) -> Dtype:
        card = self.recipe.target.card
        return defaults.model_dtype(self.recipe, self.machine.kind, bf16=self.machine.bf16 and (not card or card.bf16))

    @cached_property
    def only_on_a_server(self) -> bool:
        """Whether the recipe scores through a server and the base's weights are not here. They are not downloaded."""
        return bool(self.recipe.scoring) and not all(map(Path.is_file, weight_files(self.find_base(weights=False))))

    @cached_property
    def base_folder(self) -> Path:
        return self.find_base(weights=not self.only_on_a_server)

    def find_base(self, *, weights: bool) -> Path:
        base, root = self.recipe.base, self.recipe.root
        code = base.trust_remote_code
        return find_base(base.model, base.revision, root, subfolder=base.subfolder, weights=weights, code=code)

    @cached_property
    def _base_watch(self) -> Watch:
        return Watch.start(self.base_folder, (*SETTINGS_FILES, INDEX, "*.safetensors"))

    @cached_property
    def base_settings(self) -> dict[str, str]:
        """SHA-256 of the base's files other than its weights."""
        return settings_digests(self._base_watch.folder)

    @cached_property
    def hub_reference(self) -> tuple[str, str | None] | None:
        """The base's Hub id and revision, or None if the base is a local folder."""
        base = self.recipe.base
        return (base.model, base.revision) if is_hub_id(base.model, self.recipe.root) else None

    @cached_property
    def base(self) -> BaseIdentity:
        """The base's name, its revision and the fingerprint of its weights."""
        # Hashing 15 GB on every run would be slow, so the fingerprint is cached until the files change.
        signature = plain(self._base_watch)
        model = self.recipe.base.model
        name, revision = self.hub_reference or (Path(model).name if Path(model).is_absolute() else model, None)
        if self.only_on_a_server:
            self.unverified.append("the base's weights: they are not on this machine, so no fingerprint pins them")
            return BaseIdentity(model=name, revision=revision, weights_fingerprint="")
        entry = self.workers.cache / "bases" / json_digest([signature, name, revision])
        identity = None if self.workers.fresh_since else read_entry(entry, BaseIdentity)
        if identity is None:
            fingerprint = weights_fingerprint(self.base_folder)
            identity = BaseIdentity(model=name, revision=revision, weights_fingerprint=fingerprint)
            write_entry(entry, identity)
        return identity

    @cached_property
    def model(self) -> ModelSpec:
        """How to load the base: in the class that the given adapter's keys fit, or else the one its config names."""
        digest = json_digest([self.base.weights_fingerprint, self.base_settings])
        folder = Pinned(path=self.base_folder, digest=digest, watch=self._base_watch)
        spec = self._model_in(folder, self.machine.kind, self.dtype)
        spec = spec.model_copy(update={"only_on_a_server": self.only_on_a_server})
        if self.recipe.adapter is None or not multimodal_class(self.base_folder):
            return spec
        adapter = read_adapter(self.recipe.path(self.recipe.adapter.path))
        job = ClassJob(label="finding the class that the adapter fits", model=spec, adapter=adapter.pinned)
        return spec.model_copy(update={"model_class": self.workers.measure(job).name})

    @cached_property
    def mode(self) -> Mode | None:
        return mode_of(self)

    def in_mode(self, row: Row) -> Row:
        """Return the row with the recipe's mode applied to it."""
        return row.asked_with(self.mode.chat_template_kwargs) if self.mode else row

    @cached_property
    def trainer(self) -> TrainerSpec:
        return self.trainer_on(self.machine.kind, self.dtype)

    def without_weights(self, device: defaults.DeviceKind, dtype: Dtype) -> ModelSpec:
        """Return the base's spec for a job that reads only its config and tokenizer."""
        watch = Watch.start(self.find_base(weights=False), SETTINGS_FILES)
        folder = Pinned(path=watch.folder, digest=json_digest([None, settings_digests(watch.folder)]), watch=watch)
        return self._model_in(folder, device, dtype)

    def _model_in(self, folder: Pinned, device: defaults.DeviceKind, dtype: Dtype) -> ModelSpec:
        base = self.recipe.base
        return ModelSpec(
            folder=folder,
            device=device,
            dtype=dtype,
            quantization=defaults.quantization_settings(self.recipe, dtype),
            attn_implementation=base.attn_implementation,
            trust_remote_code=base.trust_remote_code,
            use_kernels=base.use_kernels,
            plain_generate=base.plain_generate,
            template_date=base.template_date,
        )

    def trainer_on(self, device: defaults.DeviceKind, dtype: Dtype) -> TrainerSpec:
        recipe = self.recipe
        if recipe.lora is None:
            raise BadInput(f"{recipe.file.name} has no [lora] table, which this measurement needs")
        training = defaults.training_settings(recipe, device, dtype)
        template = training.get("chat_template_path")
        if template and not recipe.path(template).is_file():
            raise BadInput(f"training.chat_template_path: no such file: {template}")
        return TrainerSpec(
            build=self.function(recipe.trainer.build) if recipe.trainer else default_trainer(),
            lora=defaults.lora_settings(recipe),
            training=training,
            chat_template=self.read_input(template) if template else None,
        )

    def batch_size(self, cohort: CohortTable) -> int:
        """Return the cohort's batch size. The default ignores free memory, so that a rerun forms the same batches."""
        return cohort.batch_size or (256 if self.machine.kind == "cuda" else 128)

    def function(self, reference: str) -> UserFunction:
        """Resolve the user's `file.py:name`, and record the file as an input."""
        self.note_input(reference.rpartition(":")[0])
        digest = code_digest(reference, self.recipe.root)
        return UserFunction(reference=reference, root=self.recipe.root, digest=digest)

    def rows(self, location: str, source: RowSource) -> list[Row]:
        key = (location, source.model_dump_json(include=set(RowSource.model_fields)))
        if key not in self._rows:
            reader = self.readers[location] = Reader(location, self.recipe.root, source)
            self.note_input(location.rpartition(":")[0] if reader.part else location)
            self._rows[key] = list(reader)
            if reader.unread_note and "text" not in reader.formats:
                self.unverified.append(reader.unread_note)
        return self._rows[key]

    @property
    def rows_read(self) -> list[Row]:
        """The rows of every file that has been read so far."""
        return [row for rows in self._rows.values() for row in rows]

    @property
    def training_rows(self) -> list[Row]:
        if self.recipe.data is None:
            raise BadInput(f"{self.recipe.file.name} has no [data] table, which this measurement needs")
        return self.rows(self.recipe.data.train, self.recipe.data)

    @cached_property
    def pinned_training_rows(self) -> PinnedRows:
        return self.pin(self.training_rows)

    @cached_property
    def pinned_validation_rows(self) -> PinnedRows | None:
        data = self.recipe.data
        return self.pin(self.rows(data.validation, data)) if data and data.validation else None

    def pin(self, rows: Sequence[Row]) -> PinnedRows:
        """Copy the rows into the cache for workers, so that a later edit cannot make them differ from the cache key."""
        dumped = (self.in_mode(row).model_dump(mode="json", exclude={"columns"}) for row in rows)
        text = "".join(json.dumps(row) + "\n" for row in dumped)
        digest = text_digest(text)
        path = self.workers.cache / "rows" / f"{digest}.jsonl"
        if not path.is_file() or file_digest(path) != digest:
            write_atomically(path, text)
        return PinnedRows(path=path, digest=digest)

    def nothing_to_judge(self, what: str, why: str) -> NotApplicable:
        """Return the error to raise when the recipe lacks what a contract needs, and note that for the receipt."""
        self.unverified.append(f"{what}: {why}")
        return NotApplicable(why)

    def note_input(self, location: str) -> None:
        """Record a file's digest for the receipt. Call this before reading the file, so that any later change shows."""
        if location not in self.inputs and (digest := current_digest(self.recipe.path(location))):
            self.inputs[location] = digest

    def read_input(self, location: str) -> str:
        self.note_input(location)
        return read_text(self.recipe.path(location))

    def note_read(self, digests: Mapping[str, str]) -> None:
        """Record the files that the user's code has read, in this process or in a worker."""
        known = {os.path.abspath(self.recipe.path(name)) for name in self.inputs}
        for name, digest in digests.items():
            if name in self.inputs and self.inputs[name] != digest:
                self._read_twice.add(name)
            elif os.path.abspath(self.recipe.path(name)) not in known:
                self.inputs[name] = digest

    def changed_files(self) -> list[str]:
        """List the files that have changed since this run read them."""
        inputs = [name for name, digest in self.inputs.items() if current_digest(self.recipe.path(name)) != digest]
        watched = [str(file) for watch in (self._base_watch, *self.watches) for file in watch.changed()]
        return sorted({*inputs, *watched, *self._read_twice})


def cached_on_the_lab(function: Callable[Concatenate[Lab, P], T]) -> Callable[Concatenate[Lab, P], T]:
    """Cache a function's results on the lab that is its first argument. Its other arguments must be hashable."""

    @wraps(function)
    def cached(lab: Lab, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, frozenset(kwargs.items()))
        if key not in lab._results:
            lab._results[key] = function(lab, *args, **kwargs)
        result: T = lab._results[key]
        return result

    return cached


def default_trainer() -> UserFunction:
    """Return the TRL trainer that ships with the package, for a recipe that names no trainer."""
    reference, root = "training/sft.py:build_trainer", template_folder()
    return UserFunction(reference=reference, root=root, digest=code_digest(reference, root))


def measure_together(lab: Lab, job: Job[EvidenceT], others: Iterable[Job[Any]]) -> EvidenceT:
    """Measure `job`. If it is not cached, run `others` in the same worker, so that they share its loaded model.

    A failure of one of the others is not raised here, but when that job's evidence is asked for.
    """
    if lab.workers.cached(job) is None:
        with suppress(QloraError):
            lab.workers.measure_all([job, *others])
    return lab.workers.measure(job)
