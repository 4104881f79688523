"""The evidence of the environment contract, and the job that measures it."""

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.lab.jobs import Job


class Trial(Frozen):
    """The result of running one operation. `error` is None if it worked."""

    name: str
    error: str | None = None


class Stack(Frozen):
    """What torch and the training libraries can do on this machine's device."""

    device: str
    cuda: str | None
    """The CUDA version that torch was built for."""
    capability: tuple[int, int] | None
    bf16: bool
    matmul: Trial
    attention: Trial
    sdpa_backends: list[str]
    oldest_capability: tuple[int, int] | None = sparse(None)
    """The lowest compute capability that this build of torch has kernels for."""
    missing_names: list[str] = sparse([])
    """The private names of the training libraries that we use, but that the installed versions lack."""


class Installation(Frozen):
    """This machine's device and libraries, together with what the recipe and its lock file require of them."""

    stack: Stack
    driver: str | None
    """The NVIDIA driver's version, or None if NVML finds no card."""
    wants_4bit: bool
    wants_int8: bool
    wants_gpu: bool
    variables: dict[str, str]
    hub_kernels: bool
    other_processes: dict[int, int]
    """The bytes that each other process holds on the card, by process id."""
    installed: dict[str, str]
    lock: str | None
    locked: dict[str, list[str]]
    """The versions that the lock file allows for each training library."""


class StackJob(Job[Stack]):
    runs = "pytest_qlora.subjects.environment.worker:try_the_stack"
    evidence = Stack

    dtype: str | None = None
    attention: str | None = None
