"""What an adapter's files hold, beside what its config and its base's architecture call for."""

from typing import Any

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.verdict import Violation
from pytest_qlora.lab.evidence import Layout
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec


class Tokens(Frozen):
    """The tokenizer that would serve the adapter: its own, or else the base's."""

    own: bool
    size: int
    """The highest id, plus one."""
    base_size: int | None
    """None where the base's tokenizer is not at hand, as for `moved` and `template`."""
    moved: list[str]
    """Tokens that have another id in the base's tokenizer."""
    template: str | None
    """How its chat template stands to the base's: "same", "changed" or "dropped"."""
    unstopped: dict[str, int]
    """The end token, and the template's, at which a reloaded model would not stop."""
    inherited: bool
    """The base's own tokenizer has the same `unstopped`."""
    added: list[str] = sparse([])
    """Tokens that the base's tokenizer lacks, apart from a pad token."""
    reads_otherwise: str | None = sparse(None)
    """How it splits or writes some ordinary text otherwise than the base's."""
    other_parts: list[str] = sparse([])
    """The steps and special tokens in which it differs from the base's."""


class Contents(Frozen):
    tensors: int = 0
    parameters: int = 0
    unreadable: str | None = None
    not_finite: list[str] = []
    dead: list[str] = []
    """Modules whose B times A is zero."""
    modules: int = 0
    differs_from_pickle: bool = False
    unknown_keys: dict[str, Any] = {}
    refused: str | None = None
    """Why PEFT cannot build this config on this base."""
    layout: Layout | None = None
    tokens: Tokens | None = None
    tokenizer_error: str | None = None
    already_in_base: bool | None = None
    """The base's weights contain the update. None where they are not at hand."""


class BaseReference(Frozen):
    recorded: str | None
    """`base_model_name_or_path`."""
    is_path: bool
    recorded_revision: str | None
    declared: bool
    """The user named the base, with `--base` or in a recipe."""
    declared_id: str | None = None
    declared_revision: str | None = None
    stored_quantized: bool = False
    unresolved: str | None = None
    """Why the base could not be found."""


class AdapterFiles(Frozen):
    problems: list[Violation]
    """What is wrong with the files as files."""
    config: dict[str, Any] = {}
    packaged_lora: dict[str, Any] = {}
    """The settings that a package's manifest records as judged."""
    base: BaseReference | None = None
    contents: Contents | None = None
    unsaved: list[str] | None = None
    """Parameters that its trainer trains and PEFT does not save. None for an adapter from elsewhere."""
    will_be_packaged: bool = False
    """The recipe trained it, so it ships as a package, with a generation config."""


class AdapterAuditJob(Job[Contents]):
    runs = "pytest_qlora.subjects.adapter_files.worker:audit"
    evidence = Contents
    uses_device = False
    beside_engine = True

    adapter: Pinned
    base: Pinned | None
    trust_remote_code: bool = False


class LoneAuditJob(AdapterAuditJob):
    """For a command with no other job, which need not wait for a fork server to import the trainers."""

    runs = "pytest_qlora.subjects.adapter_files.worker_alone:audit_alone"
    stack = None
    beside_engine = False


class Unsaved(Frozen):
    names: list[str]


class UnsavedJob(Job[Unsaved]):
    runs = "pytest_qlora.subjects.adapter_files.worker:unsaved"
    evidence = Unsaved

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
