"""Reading an adapter's tensors against its base's architecture."""

from pytest_qlora.core.evidence.adapter_files import Contents
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, PinnedRows, TrainerSpec


class AdapterAuditJob(Job[Contents]):
    runs = "pytest_qlora.worker.audit:audit"
    evidence = Contents
    uses_device = False
    beside_engine = True

    adapter: Pinned
    base: Pinned | None
    trust_remote_code: bool = False


class LoneAuditJob(AdapterAuditJob):
    """For a command with no other job, which need not wait for a fork server to import the trainers."""

    runs = "pytest_qlora.worker.audit_alone:audit_alone"
    stack = None
    beside_engine = False


class Unsaved(Frozen):
    names: list[str]


class UnsavedJob(Job[Unsaved]):
    runs = "pytest_qlora.worker.unsaved:unsaved"
    evidence = Unsaved

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows


class FittingClass(Frozen):
    name: str | None
    """None for the checkpoint's own."""


class ClassJob(Job[FittingClass]):
    """The class of a multimodal base that an adapter's keys fit."""

    runs = "pytest_qlora.worker.audit:fitting_class"
    evidence = FittingClass
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
