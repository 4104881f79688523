"""The evidence on an adapter's files, compared with what its config and base require, and the jobs that read it."""

from typing import Any

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.verdict import Violation
from pytest_qlora.lab.evidence import Layout
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec


class Tokens(Frozen):
    """The tokenizer that would serve the adapter: its own, or else the base's."""

    own: bool
    """True if the adapter ships its own tokenizer."""
    size: int
    """The highest id, plus one."""
    base_size: int | None
    """The size of the base's tokenizer. If that is unavailable, this and `template` are None and `moved` is empty."""
    moved: list[str]
    """Tokens that have a different id in the base's tokenizer."""
    template: str | None
    """Its chat template compared with the base's: "same", "changed" or "dropped"."""
    unstopped: dict[str, int]
    """The tokens that end an answer in training but would not stop a reloaded model, with their ids."""
    inherited: bool
    """True if the base's tokenizer has the same `unstopped` tokens."""
    added: list[str] = sparse([])
    """Tokens that the base's tokenizer lacks, apart from a pad token."""
    reads_otherwise: str | None = sparse(None)
    """A description of some text that it encodes or decodes differently from the base's tokenizer."""
    other_parts: list[str] = sparse([])
    """The names of the processing steps and special tokens in which it differs from the base's tokenizer."""


class Contents(Frozen):
    """What a worker found in the adapter's weight file, config and tokenizer."""

    tensors: int = 0
    parameters: int = 0
    unreadable: str | None = None
    not_finite: list[str] = []
    dead: list[str] = []
    """The modules whose update, B times A, is zero."""
    modules: int = 0
    differs_from_pickle: bool = False
    unknown_keys: dict[str, Any] = {}
    refused: str | None = None
    """Why PEFT cannot build this config on this base."""
    layout: Layout | None = None
    tokens: Tokens | None = None
    tokenizer_error: str | None = None
    already_in_base: bool | None = None
    """True if the base's weights already contain the update. None if that could not be tested."""


class BaseReference(Frozen):
    """The base that the adapter's config records, and the base that the user declared."""

    recorded: str | None
    """The config's `base_model_name_or_path`."""
    is_path: bool
    recorded_revision: str | None
    declared: bool
    """True if the user named the base, with `--base` or in a recipe."""
    declared_id: str | None = None
    declared_revision: str | None = None
    stored_quantized: bool = False
    unresolved: str | None = None
    """Why the base could not be found."""


class AdapterFiles(Frozen):
    problems: list[Violation]
    """Problems with the files themselves, found without reading any tensor."""
    config: dict[str, Any] = {}
    packaged_lora: dict[str, Any] = {}
    """The LoRA settings that were judged, according to the manifest. Empty if the adapter is not a package."""
    base: BaseReference | None = None
    contents: Contents | None = None
    unsaved: list[str] | None = None
    """The parameters that the trainer trains but PEFT does not save. None for an adapter that was trained elsewhere."""
    will_be_packaged: bool = False
    """True if the recipe trained the adapter. It then ships as a package, which has a generation config."""


class AdapterAuditJob(Job[Contents]):
    runs = "pytest_qlora.subjects.adapter_files.worker.audit:audit"
    evidence = Contents
    uses_device = False
    beside_engine = True

    adapter: Pinned
    base: Pinned | None
    trust_remote_code: bool = False


class StandaloneAuditJob(AdapterAuditJob):
    """The audit for a command that runs no other job.

    It skips the fork server, which is slow to import the trainers.
    """

    runs = "pytest_qlora.subjects.adapter_files.worker.standalone:audit_standalone"
    stack = None
    beside_engine = False


class Unsaved(Frozen):
    names: list[str]


class UnsavedJob(Job[Unsaved]):
    runs = "pytest_qlora.subjects.adapter_files.worker.unsaved:list_unsaved"
    evidence = Unsaved

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
