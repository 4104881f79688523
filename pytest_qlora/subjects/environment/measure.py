"""Examines the machine, its libraries and a lock file, with or without a recipe."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import pynvml

from pytest_qlora.core import limits
from pytest_qlora.core.decoding import decode_text
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import Recipe
from pytest_qlora.lab.environment import library_versions, measured_settings
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.gpus import installed_gpus
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.environment.evidence import Installation, StackJob
from pytest_qlora.subjects.environment.faults import OtherLock


def examine(workers: Workers, recipe: Recipe | None, lock: Path | None, fault: Fault | None = None) -> Installation:
    """Try the training libraries on this machine, and read the lock file. Without a recipe, assume a 4-bit base."""
    base, installed = recipe and recipe.base, library_versions()
    quantization = (recipe.quantization or {}) if recipe else {"load_in_4bit": True}
    job = StackJob(label="trying the stack", dtype=base and base.dtype, attention=base and base.attn_implementation)
    stack = workers.measure(job)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(fault, OtherLock):
            lock = Path(scratch, "requirements.txt")
            lock.write_text("peft==0.1.0\n")
        locked = read_lock(lock) if lock else {}
    with workers.device():  # Holding the device keeps our own workers from being counted as other processes.
        others = _other_processes(workers.machine.uuid)
    return Installation(
        stack=stack,
        driver=next((gpu.driver for gpu in installed_gpus()), None),
        wants_4bit=bool(quantization.get("load_in_4bit")),
        wants_int8=bool(quantization.get("load_in_8bit")),
        wants_gpu=bool(recipe and recipe.target.gpu),
        variables=measured_settings(workers.environment),
        hub_kernels=bool(base and base.use_kernels),
        other_processes=others,
        installed=installed,
        lock=lock.name if lock else None,
        locked={name: versions for name, versions in locked.items() if name in installed},
    )


def read_lock(file: Path) -> dict[str, list[str]]:
    """Return each package's versions, from pinned requirements, uv.lock, poetry.lock, pdm.lock or pylock.toml."""
    try:
        text = decode_text(limits.read_bytes(file, limits.GENERATED))
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"cannot read the lock {file.name}: {getattr(error, 'strerror', error)}") from None
    try:
        tables = limits.parse_toml(text)
        pins = [
            (str(p["name"]), str(p["version"]))
            for p in tables.get("package", tables.get("packages", []))
            if "version" in p
        ]
    except (ValueError, KeyError, TypeError):
        pins = re.findall(r"(?m)^[ \t]*([\w.-]+)(?:\[[^\]\n]*\])?[ \t]*===?[ \t]*([\w.+!-]+)", text)
    if not pins:
        raise BadInput(f"the lock {file.name} pins no version")
    versions: dict[str, list[str]] = {}
    for name, version in pins:  # A lock for several platforms can name a package more than once.
        versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), []).append(version)
    return versions


def _other_processes(uuid: str | None) -> dict[int, int]:
    with contextlib.suppress(pynvml.NVMLError):
        if uuid and installed_gpus():
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
            return {process.pid: process.usedGpuMemory or 0 for process in listed if process.pid != os.getpid()}
    return {}
