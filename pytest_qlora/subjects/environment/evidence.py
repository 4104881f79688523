"""What the environment contract measures: the machine and its libraries."""

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.lab.jobs import Job


class Trial(Frozen):
    """Something that was really run."""

    name: str
    error: str | None = None


class Stack(Frozen):
    device: str
    cuda: str | None
    """The CUDA version that torch was built for."""
    capability: tuple[int, int] | None
    bf16: bool
    matmul: Trial
    attention: Trial
    sdpa_backends: list[str]
    oldest_capability: tuple[int, int] | None = sparse(None)
    """The lowest that this torch has kernels for."""
    missing_names: list[str] = sparse([])
    """Private names of the training stack that we use, and that these versions lack."""


class Installation(Frozen):
    stack: Stack
    driver: str | None
    """None where NVML finds no card."""
    wants_4bit: bool
    wants_int8: bool
    wants_gpu: bool
    variables: dict[str, str]
    hub_kernels: bool
    other_processes: dict[int, int]
    """Bytes on the card, by process id."""
    installed: dict[str, str]
    lock: str | None
    locked: dict[str, list[str]]
    """The versions that the lock allows for each library of the training stack."""


class StackJob(Job[Stack]):
    runs = "pytest_qlora.subjects.environment.worker:try_the_stack"
    evidence = Stack

    dtype: str | None = None
    attention: str | None = None
