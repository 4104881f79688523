"""The machine and its libraries, with or without a recipe."""

import contextlib
import os
import tempfile
from pathlib import Path

import pynvml

from pytest_qlora.core.evidence.environment import Installation
from pytest_qlora.core.jobs.explain import StackJob
from pytest_qlora.core.recipe import Recipe
from pytest_qlora.data.lock_file import read_lock
from pytest_qlora.faults import Fault, OtherLock
from pytest_qlora.measure.environment import library_versions, measured_settings
from pytest_qlora.measure.gpus import installed_gpus
from pytest_qlora.measure.workers import Workers


def examine(workers: Workers, recipe: Recipe | None, lock: Path | None, fault: Fault | None = None) -> Installation:
    base, installed = recipe and recipe.base, library_versions()
    quantization = (recipe.quantization or {}) if recipe else {"load_in_4bit": True}
    job = StackJob(label="trying the stack", dtype=base and base.dtype, attention=base and base.attn_implementation)
    stack = workers.measure(job)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(fault, OtherLock):
            lock = Path(scratch, "requirements.txt")
            lock.write_text("peft==0.1.0\n")
        locked = read_lock(lock) if lock else {}
    with workers.device():  # So that our own workers are not taken for strangers.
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


def _other_processes(uuid: str | None) -> dict[int, int]:
    with contextlib.suppress(pynvml.NVMLError):
        if uuid and installed_gpus():
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
            return {process.pid: process.usedGpuMemory or 0 for process in listed if process.pid != os.getpid()}
    return {}
