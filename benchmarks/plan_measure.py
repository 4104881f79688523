"""Measure the memory of a training run on a CUDA GPU, as a reference row for `qlora plan`.

    python benchmarks/plan_measure.py ROWS.jsonl INDEX >> MEASURED.jsonl

A row has `config`, `trainer`, `recipe`, `lengths`, `expandable_segments` and `allocator_cap_bytes`. It is printed again
with `measured` filled in. Use one process for each row, since the allocator's state outlives a model. The weights are
random and are loaded from host memory through `from_pretrained`, so no weights file is needed.

Three more keys are optional. `weight_deviation` sets the spread of the weights, which matters only to int8, where it
decides how many features are outliers. `sdpa` restricts the attention kernels to those that an older card would have.
`processes` makes that many processes train together under DDP over NCCL, all on the first card, and the figures of the
first process are printed.
"""

import contextlib
import json
import math
import os
import socket
import sys
import tempfile
from pathlib import Path

import pynvml
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_qlora.core import defaults
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.lab.jobs import ModelSpec, TrainerSpec, UserFunction
from pytest_qlora.lab.worker.load import stand_in_tokenizer
from pytest_qlora.subjects.plan.worker.weightless_base import load_without_files, weights_layout
from pytest_qlora.subjects.plan.worker.windows import run_lengths

ROOT = Path(__file__).parents[1]


class Peaks:
    def __init__(self):
        self.phase, self.peaks = "load", {}

    def enter(self, phase, step=None, shape=None):
        now = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        before = self.peaks.get(self.phase, now)
        self.peaks[self.phase] = {key: max(now[key], before[key]) for key in now}
        torch.cuda.reset_peak_memory_stats()
        self.phase = phase


def random_weights(layout, deviation):
    """Return a function that makes a weight of a given shape and dtype.

    Its random matrices are all views of one buffer, so that a large model costs little time or host memory.
    """
    most = max(math.prod(shape) for shape, _ in layout.values())
    noise = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * deviation).bfloat16()
    noise = noise.repeat(most // len(noise) + 1)
    return lambda shape, dtype: (
        noise[: math.prod(shape)].view(shape).to(dtype) if len(shape) > 1 else torch.ones(shape, dtype=dtype)
    )


def specs(row, folder, device):
    (folder / "config.json").write_text(json.dumps(row["config"]))
    recipe = parse_recipe(row["recipe"] | {"base": row["recipe"]["base"] | {"model": str(folder)}}, folder / "q.toml")
    dtype = defaults.model_dtype(recipe, device, bf16=True)
    model = ModelSpec(
        folder=Pinned(path=folder, digest=""),
        device=device,
        dtype=dtype,
        quantization=defaults.quantization_settings(recipe, dtype),
        attn_implementation=recipe.base.attn_implementation,
    )
    trainer = TrainerSpec(
        build=UserFunction(reference=f"training/{row['trainer']}.py:build_trainer", root=ROOT, digest=""),
        lora=defaults.lora_settings(recipe),
        training=defaults.training_settings(recipe, device, dtype),
    )
    return model, trainer


def outside_the_allocator():
    """Return the bytes of this process's CUDA context, kernels and NCCL buffers, which PyTorch does not count.

    Return None if the driver does not list the process.
    """
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return next((p.usedGpuMemory - torch.cuda.memory_reserved() for p in processes if p.pid == os.getpid()), None)


def measure(row):
    if row["allocator_cap_bytes"]:
        torch.cuda.set_per_process_memory_fraction(row["allocator_cap_bytes"] / torch.cuda.mem_get_info()[1])
    peaks, measured = Peaks(), {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    kernels = [getattr(SDPBackend, name) for name in row.get("sdpa", [])]
    with tempfile.TemporaryDirectory() as folder:
        base, trainer = specs(row, Path(folder), "cuda")
        layout = weights_layout(base)
        try:
            model = load_without_files(base, layout, random_weights(layout, row.get("weight_deviation", 0.02)))
            with sdpa_kernel(kernels) if kernels else contextlib.nullcontext():
                run_lengths(trainer, model, stand_in_tokenizer(), peaks, row["lengths"])
            peaks.enter("save")
            measured["outside"] = outside_the_allocator()
            measured |= {"outcome": "fits", "trainable": sum(p.numel() for p in model.parameters() if p.requires_grad)}
        except torch.OutOfMemoryError as error:
            measured |= {"outcome": "out of memory", "message": str(error)}
    return measured | {"peaks": peaks.peaks}


def as_process(rank, row, port):
    """Measure the row as one DDP process.

    Each process gets its own host id, because NCCL refuses two processes of one host on the same card.
    """
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(row["processes"]), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    report(row, silent=rank > 0)
    torch.distributed.destroy_process_group()


def report(row, silent=False):
    with contextlib.redirect_stdout(sys.stderr):
        result = measure(row)
    if not silent:
        print(json.dumps(row | {"measured": result}), flush=True)


if __name__ == "__main__":
    wanted = json.loads(Path(sys.argv[1]).read_text().splitlines()[int(sys.argv[2])])
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{wanted['expandable_segments']}"
    if "processes" in wanted:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torch.multiprocessing.spawn(as_process, (wanted, port), nprocs=wanted["processes"])
    else:
        report(wanted)
