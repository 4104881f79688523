"""What evidence depends on besides its job: the libraries, this package's source, the hardware and the allocator."""

import functools
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from pytest_qlora.core.files import file_digest, json_digest
from pytest_qlora.lab.gpus import installed_gpus

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "trl", "accelerate", "datasets", "tokenizers")
_OPTIONAL = ("safetensors", "numpy", "jinja2", "triton", "kernels", "flash-attn", "liger-kernel", "pytest-qlora")
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
CARD_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
"""The environment variables that choose the card."""
_MEASURED_VARIABLES = (*_ALLOCATOR_VARIABLES, "CUBLAS_WORKSPACE_CONFIG", *CARD_VARIABLES, "USE_HUB_KERNELS")


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*_LIBRARIES, *_OPTIONAL):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@functools.cache
def worker_source_digest() -> str:
    """The digest of every module of the package, so that no moved or added file is left out of a cache key."""
    package = Path(__file__).parents[1]
    files = sorted(package.rglob("*.py"))
    return json_digest([file_digest(file) for file in files])


def worker_environment(*, expandable_segments: bool | None, hub_kernels: bool) -> dict[str, str]:
    """Build a worker's environment variables. If `expandable_segments` is None, the user's allocator settings stay."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {
        # A worker sees only one GPU, because Trainer would spread the batch over several.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        # Otherwise transformers and bitsandbytes would download and run kernels of an unpinned version.
        "USE_HUB_KERNELS": "YES" if hub_kernels else "NO",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }
    # Threads that spin while they wait make a step ten times slower as soon as anything else wants a core.
    environment.setdefault("GOMP_SPINCOUNT", "2000")
    if not hub_kernels:
        environment["HF_HUB_OFFLINE"] = "1"  # Whatever a worker needs has been downloaded for it.
    if expandable_segments is not None:
        given = ",".join(environment.pop(name, "") for name in _ALLOCATOR_VARIABLES).split(",")
        kept = [option for option in given if option.strip() and "expandable_segments" not in option]
        environment["PYTORCH_CUDA_ALLOC_CONF"] = ",".join([*kept, f"expandable_segments:{expandable_segments}"])
    return environment


def measured_settings(environment: dict[str, str]) -> dict[str, str]:
    """Return the environment variables that affect measurements."""
    return {name: environment[name] for name in _MEASURED_VARIABLES if name in environment}


def environment_digest(environment: dict[str, str]) -> str:
    """Return the part of every cache key that covers the libraries, this package, the hardware and the settings."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = sorted({line for line in lines if line.startswith(("model name", "flags"))})
    hardware = [installed_gpus(), platform.machine(), processor, host_memory()]
    return json_digest([library_versions(), worker_source_digest(), hardware, measured_settings(environment)])


def host_memory(root: Path = Path("/")) -> int:
    """Return the host's memory in bytes, or a lower limit from a control group, as in a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            if not controllers or "memory" in controllers.split(","):
                mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
                limits += [
                    _read_limit(root / "sys/fs/cgroup" / mount / above / file) for above in (group, *group.parents)
                ]
    return min(filter(None, limits))


def _read_limit(file: Path) -> int:
    """Read a control group's memory limit. Return 0 if it has none."""
    try:
        return int(file.read_text())
    except (OSError, ValueError):
        return 0
