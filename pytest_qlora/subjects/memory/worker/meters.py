"""Meters that read and limit memory on a CUDA device or on the host, behind one interface."""

import contextlib
import math
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil
import pynvml
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_qlora.core.cards import CONTEXT_BYTES
from pytest_qlora.core.units import GiB, MiB
from pytest_qlora.lab.worker.trainer import is_paged, optimizer_state_bytes

_PAGING_MARGIN = 512 * MiB
"""The device memory that is kept free in addition to paged optimizer state."""
_REREADS = 20


class Reading(NamedTuple):
    """Peak bytes, with the meanings of the fields of `PhasePeak`."""

    allocated: int
    reserved: int
    outside: int
    host: int


class Meter(Protocol):
    def counting(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager inside which allocations are counted."""

    def loaded(self, model: Any) -> None:
        """Count the tensors of a base that has just been loaded."""

    def peaks(self) -> Reading:
        """Return the peaks since the last call, and reset them."""

    def limit(self, size: int) -> None:
        """Let this process use no more than `size` bytes in all."""

    def fill(self, size: int) -> None:
        """Allocate ballast, without writing to it, until this process uses `size` bytes in all."""

    def others(self) -> int:
        """Return the bytes that other processes hold on the device."""


def meter_for(device: str) -> Meter:
    return CudaMeter() if device == "cuda" else HostMeter()


class CudaMeter:
    """Reads torch's allocator counters, and asks NVML what other processes hold."""

    def __init__(self) -> None:
        self._ballast = None
        self._card: Any = None
        used: int | None = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
            used = pynvml.nvmlDeviceGetMemoryInfo(self._card, version=pynvml.nvmlMemory_v2).used
        torch.cuda.synchronize()  # This creates the CUDA context, so that the first reading counts it.
        self._reports_sizes = used is not None
        free, total = torch.cuda.mem_get_info()
        # NVML gives no figure for unified memory. There, all use beyond a typical context is charged to the system.
        self._used_before: int = max(0, total - free - CONTEXT_BYTES) if used is None else used

    def counting(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def loaded(self, model: Any) -> None:
        pass

    def others(self) -> int:
        # In a container NVML may list the host's process ids, or none, and under WSL it lists no sizes. In those cases,
        # use the memory that was taken before this process started on the card.
        with contextlib.suppress(pynvml.NVMLError):
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._card) if self._card else []
            if self._reports_sizes and any(process.pid == os.getpid() and process.usedGpuMemory for process in listed):
                listed += pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._card)
                return sum({p.pid: p.usedGpuMemory or 0 for p in listed if p.pid != os.getpid()}.values())
        return self._used_before

    def _outside(self) -> int:
        """Return the device memory that this process holds outside torch's allocator."""
        torch.cuda.synchronize()
        for _ in range(_REREADS):  # Another process may allocate between the two readings.
            others, (free, total) = self.others(), torch.cuda.mem_get_info()
            if others == self.others():
                break
        return max(0, int(total - free - others - torch.cuda.memory_reserved()))

    def peaks(self) -> Reading:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        reading = Reading(allocated, reserved, self._outside(), _resident_peak())
        torch.cuda.reset_peak_memory_stats()
        return reading

    def limit(self, size: int) -> None:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, size - self._outside()) / total))

    def room_beside_paged_state(self, trainer: Any) -> int:
        """Return the bytes that the allocator may use while leaving room for the trainer's paged state.

        The allocator's cap does not apply to managed memory, and using more than is free can hang the GPU.
        """
        free, total = torch.cuda.mem_get_info()
        if not is_paged(trainer):
            return int(total)
        paged = optimizer_state_bytes(trainer)
        if paged > free - _PAGING_MARGIN:
            raise torch.OutOfMemoryError(f"out of memory for paged optimizer state. Tried to allocate {paged} B")
        return int(total - self.others() - paged - _PAGING_MARGIN)

    def fill(self, size: int) -> None:
        torch.cuda.empty_cache()
        wanted = min(size - self._outside() - torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0] - 64 * MiB)
        self._ballast = torch.empty(max(0, wanted), dtype=torch.uint8, device="cuda")


class HostMeter(TorchDispatchMode):
    """Counts each CPU tensor's storage from its allocation until it is freed.

    The host has no caching allocator, so reserved bytes always equal allocated bytes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._live = self._peak = 0
        self._ballast: list[Any] = []
        self._limit = math.inf
        _resident_peak()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for leaf in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            self._track(leaf)
        if self._live > self._limit:  # Raise before the kernel kills the process, which would leave no evidence.
            self._limit = math.inf
            raise torch.OutOfMemoryError("out of memory on the host")
        return result

    def _track(self, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu" and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes:
                weakref.finalize(storage, self._release, id(storage))
            self._live += storage.nbytes() - self._sizes.get(id(storage), 0)
            self._sizes[id(storage)] = storage.nbytes()
            self._peak = max(self._peak, self._live)

    def _release(self, storage: int) -> None:
        self._live -= self._sizes.pop(storage)

    def counting(self) -> contextlib.AbstractContextManager[Any]:
        return self

    def loaded(self, model: Any) -> None:
        # transformers reads weights in other threads, where this mode is not active.
        for tensor in (*model.parameters(), *model.buffers()):
            self._track(tensor)

    def peaks(self) -> Reading:
        written, resident = self._peak - sum(block.numel() for block in self._ballast), _resident_peak()
        reading = Reading(self._peak, self._peak, max(0, resident - written), resident)
        self._peak = self._live
        return reading

    def limit(self, size: int) -> None:
        self._limit = size

    def fill(self, size: int) -> None:
        # The ballast is split into blocks, because the kernel refuses a single mapping larger than the machine.
        wanted = size - max(self._live, psutil.Process().memory_info().rss)
        self._ballast = [torch.empty(block, dtype=torch.uint8) for block in _blocks(wanted)]

    def others(self) -> int:
        return 0


def _resident_peak() -> int:
    """Return the most host memory that this process has held since the last call."""
    try:
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        Path("/proc/self/clear_refs").write_text("5")  # Writing 5 resets VmHWM.
    except OSError:
        peak = None
    return int(peak[1]) * 1024 if peak else psutil.Process().memory_info().rss


def _blocks(size: int) -> Iterator[int]:
    return (min(GiB, size - start) for start in range(0, size, GiB))
