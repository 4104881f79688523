"""The base class of all jobs, and the inputs that many jobs share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import PlainSerializer

from pytest_qlora.core.defaults import DeviceKind
from pytest_qlora.core.files import building, json_digest
from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned, Place, changed_meanwhile, outside_the_key, seal
from pytest_qlora.core.recipe import Dtype
from pytest_qlora.core.rows import Row

EvidenceT = TypeVar("EvidenceT", bound=Frozen)
PartT = TypeVar("PartT", bound=Frozen)


Stack = Literal["training", "plain"]
"""The libraries that a worker starts with. "plain" has no trainer, like a program that only serves an adapter."""


class Job(Frozen, Generic[EvidenceT]):
    """One measurement for a worker process to make. Its fields, other than `label`, form the cache key."""

    runs: ClassVar[str]
    """The function that the worker calls, as `module:function`. It takes the job and returns the evidence."""
    evidence: ClassVar[type[Frozen]]
    stack: ClassVar[Stack | None] = "training"
    """The libraries that the worker has imported before the job starts. None starts a fresh interpreter."""
    uses_device: ClassVar[bool] = True
    beside_engine: ClassVar[bool] = False
    """Whether the job may run in the worker that keeps a model loaded.

    Only a job that measures no memory and runs none of the user's code may do so.
    """

    label: Annotated[str, PlainSerializer(outside_the_key)] = ""
    """The job's name in progress lines and errors."""

    def digest(self) -> str:
        return json_digest([self.runs, self.model_dump(mode="json", context="key")])

    def parts(self, kind: type[PartT]) -> list[PartT]:
        """Return every value of type `kind` in the job's fields, including those of nested models."""
        found, pending = [], [value for _, value in self]
        while pending:
            if isinstance(value := pending.pop(0), kind):
                found.append(value)
            elif isinstance(value, Frozen) and not isinstance(value, Row):
                pending += [item for _, item in value]
        return found

    def require_unchanged_files(self) -> None:
        """Raise if an input file has changed, since the evidence is cached under the digest of the old bytes."""
        for file in (file for part in self.parts(Pinned) if part.watch for file in part.watch.changed()):
            raise changed_meanwhile(file)


class PinnedRows(Pinned):
    """A JSON Lines file of rows, identified by its digest."""

    def stream(self) -> Iterator[Row]:
        with self.path.open(encoding="utf-8", newline="\n") as file:
            yield from map(Row.model_validate_json, file)

    def read(self) -> list[Row]:
        return list(self.stream())


class UserFunction(Frozen):
    """A function of the user's project: its `file.py:name`, the project's folder and the digest of its code."""

    reference: str
    root: Place
    digest: str


class ModelSpec(Frozen):
    """How to load the base."""

    folder: Pinned
    device: DeviceKind
    dtype: Dtype
    quantization: dict[str, Any] | None = None
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    use_kernels: bool = False
    plain_generate: bool = False
    model_class: str | None = sparse(None)
    """The transformers class that the adapter's keys fit. None means the class that the base's config names."""
    template_date: str | None = sparse(None)
    only_on_a_server: bool = sparse(False)
    """Whether the folder has only the config and the tokenizer, because the weights are on a server."""


class TrainerSpec(Frozen):
    """How to build the user's trainer."""

    build: UserFunction
    lora: dict[str, Any]
    training: dict[str, Any]
    chat_template: str | None = None
    """The text of the file that `[training] chat_template_path` names."""

    def with_training(self, **changes: Any) -> "TrainerSpec":
        return self.model_copy(update={"training": self.training | changes})


class FolderJob(Job[EvidenceT]):
    """A job that writes a folder in addition to its evidence."""

    output: Place = Path()
    """Where the folder goes. If it is left unset, the folder goes into the cache."""

    @contextmanager
    def building(self) -> Iterator[Path]:
        """Yield a temporary folder to fill. It is sealed and renamed to `output` only if the block succeeds."""
        with building(self.output) as folder:
            yield folder
            self.require_unchanged_files()
            seal(folder)
