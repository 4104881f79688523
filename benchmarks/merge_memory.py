"""Measure the host memory that a merge adds, as a multiple of the model's size.

python benchmarks/merge_memory.py [--base FOLDER | --layers N] [--into dequantized|original]

Without --base, it writes random weights of the Qwen2.5-7B shape. They take 15 GB of disk, and the merge as much again.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

TARGET = 1.5
QWEN_7B: dict[str, Any] = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "dtype": "bfloat16",
}


def skeleton(base: Path) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))


def save_base(folder: Path, layers: int) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import Qwen2Config

    Qwen2Config(**QWEN_7B | {"num_hidden_layers": layers}).save_pretrained(folder)
    noise, shards = (torch.randn(2**20) * 0.02).bfloat16(), {}
    shapes = list(skeleton(folder).state_dict().items())
    for start in range(0, len(shapes), 48):  # Four layers to a shard.
        tensors = {
            name: noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].reshape(tensor.shape)
            for name, tensor in shapes[start : start + 48]
        }
        shards |= dict.fromkeys(tensors, f"model-{start}.safetensors")
        save_file(tensors, folder / f"model-{start}.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def save_adapter(base: Path, folder: Path) -> None:
    """Save an adapter with random weights, of rank 16 on all linear layers."""
    import peft
    import torch
    from safetensors.torch import save_file

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(skeleton(base), config)
    model.peft_config["default"].save_pretrained(folder)
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file({key: torch.randn(t.shape) * 0.01 for key, t in tensors.items()}, folder / "adapter_model.safetensors")


def resident(kind: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{kind}:"))


def measure(base: Path, scratch: Path, into: Any) -> int:
    """Run the worker's merge function in this process, and print the memory that it adds. Return the exit status.

    The libraries are imported and CUDA is started first, so that their memory is not counted.
    """
    import bitsandbytes  # noqa: F401
    import torch

    from pytest_qlora.core.integrity import Pinned
    from pytest_qlora.core.units import format_size
    from pytest_qlora.lab.jobs import ModelSpec
    from pytest_qlora.subjects.merge.evidence import MergeJob
    from pytest_qlora.subjects.merge.worker.merge import merge

    save_adapter(base, scratch / "adapter")
    device: Any = "cuda" if torch.cuda.is_available() else "cpu"
    torch.zeros(1, device=device)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    job = MergeJob(
        model=ModelSpec(folder=Pinned(path=base, digest=""), device=device, dtype="bfloat16", quantization=nf4),
        adapter=Pinned(path=scratch / "adapter", digest=""),
        into=into,
        dtype="bfloat16",
        output=scratch / "merged",
    )
    before, private = resident("VmRSS"), [resident("RssAnon")]

    def watch() -> None:
        while True:
            private.append(resident("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    started, size = time.perf_counter(), merge(job).size_bytes
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(
        f"into {into}, on {device}, {time.perf_counter() - started:.0f} s: a model of {format_size(size)} adds "
        f"{format_size(added)} resident ({added / size:.2f}x, mapped files included); "
        f"without mapped files {(max(private) - private[0]) / size:.2f}x"
    )
    return int(added > TARGET * size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", type=Path)
    parser.add_argument("--layers", type=int, default=QWEN_7B["num_hidden_layers"])
    parser.add_argument("--into", choices=["dequantized", "original"], default="dequantized")
    options = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "NO"
    with tempfile.TemporaryDirectory() as scratch:
        if options.base:
            return measure(options.base, Path(scratch), options.into)
        save_base(Path(scratch), options.layers)
        # Measure in another process, so that the peak does not include writing the base.
        return subprocess.run([sys.executable, __file__, "--base", scratch, "--into", options.into]).returncode


if __name__ == "__main__":
    sys.exit(main())
