"""The base of all jobs, and the parts that many share."""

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
"""The plain one has no trainer in it, like a program that only serves an adapter."""


class Job(Frozen, Generic[EvidenceT]):
    runs: ClassVar[str]
    """The worker's `module:function`, which takes the job and returns its evidence."""
    evidence: ClassVar[type[Frozen]]
    stack: ClassVar[Stack | None] = "training"
    """What its process has imported beforehand."""
    uses_device: ClassVar[bool] = True
    beside_engine: ClassVar[bool] = False
    """Whether it may run in a worker that keeps a model loaded: it measures no memory and runs no user's code."""

    label: Annotated[str, PlainSerializer(outside_the_key)] = ""
    """What progress lines and errors call it."""

    def digest(self) -> str:
        return json_digest([self.runs, self.model_dump(mode="json", context="key")])

    def parts(self, kind: type[PartT]) -> list[PartT]:
        """Every value of this kind in the job, however deep."""
        found, pending = [], [value for _, value in self]
        while pending:
            if isinstance(value := pending.pop(0), kind):
                found.append(value)
            elif isinstance(value, Frozen) and not isinstance(value, Row):
                pending += [item for _, item in value]
        return found

    def require_unchanged_files(self) -> None:
        """Evidence is stored under the digests of its files, so it must not come from other bytes."""
        for file in (file for part in self.parts(Pinned) if part.watch for file in part.watch.changed()):
            raise changed_meanwhile(file)


class PinnedRows(Pinned):
    def stream(self) -> Iterator[Row]:
        with self.path.open(encoding="utf-8", newline="\n") as file:
            yield from map(Row.model_validate_json, file)

    def read(self) -> list[Row]:
        return list(self.stream())


class UserFunction(Frozen):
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
    """The class of transformers that the adapter's keys fit, where that is not the checkpoint's own."""
    template_date: str | None = sparse(None)
    only_on_a_server: bool = sparse(False)
    """The folder has the config and the tokenizer, and no weights."""


class TrainerSpec(Frozen):
    """How to build the user's trainer."""

    build: UserFunction
    lora: dict[str, Any]
    training: dict[str, Any]
    chat_template: str | None = None
    """The text of `[training] chat_template_path`."""

    def with_training(self, **changes: Any) -> "TrainerSpec":
        return self.model_copy(update={"training": self.training | changes})


class FolderJob(Job[EvidenceT]):
    """A job that also leaves a folder, which the worker builds atomically."""

    output: Place = Path()
    """Left unset, it is a folder in the cache."""

    @contextmanager
    def building(self) -> Iterator[Path]:
        with building(self.output) as folder:
            yield folder
            self.require_unchanged_files()
            seal(folder)
