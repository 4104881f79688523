"""Run the memory contracts on random weights of a published architecture. Needs a GPU.

    python benchmarks/memory_contracts.py CONFIG_FOLDER WORK_FOLDER [--set TABLE.KEY=VALUE ...] [-- PYTEST_ARGUMENTS]

The recipe uses NF4 with double quantization, rank 16 on all linear layers, and 2 accumulation steps of 1 x 2048 tokens.
The rows and the tokenizer are the example's. The weights are saved once, in WORK_FOLDER/base.
Fused experts need `--set lora.lora_dropout=0`: PEFT has no dropout for them.
"""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomlkit

from pytest_qlora.cli.sweep import parse_values
from pytest_qlora.core.files import building
from pytest_qlora.core.recipe import read_tables
from pytest_qlora.data.base_files import find_base, tokenizer_files

ROOT = Path(__file__).absolute().parents[1]
CONTRACTS = "environment,preflight,memory-ledger,quantized-base,activation-shapes,paging"


def save_random_weights(config, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    example = read_tables(ROOT / "qlora.toml")["base"]
    tokenizer = find_base(example["model"], example["revision"], ROOT, weights=False)
    with building(folder) as part, torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config), dtype=torch.bfloat16)
        model.save_pretrained(part, max_shard_size="4GB")
        for name in tokenizer_files(tokenizer):
            shutil.copyfile(tokenizer / name, part / name)


def recipe_for(base, contracts, settings):
    recipe = {
        "base": {"model": str(base), "dtype": "bfloat16", "attn_implementation": "sdpa"},
        "quantization": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        "lora": {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"},
        "training": {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": 2,
            "max_length": 2048,
            "optim": "adamw_torch",
            "max_grad_norm": 0.3,
        },
        "trainer": {"build": f"{ROOT}/training/sft.py:build_trainer"},
        "data": {"train": f"{ROOT}/fixtures/train.jsonl"},
        "gate": {"require": contracts},
    }
    for setting in settings:
        path, _, value = setting.partition("=")
        table, _, key = path.partition(".")
        recipe.setdefault(table, {})[key] = parse_values(value)[0]
    return recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("pytest", nargs="*")
    parser.add_argument("--contracts", default=CONTRACTS)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_intermixed_args()
    base, contracts = args.work.absolute() / "base", args.contracts.split(",")
    if not base.is_dir():  # A separate process saves the weights, so that its CUDA context is freed when it exits.
        saver = multiprocessing.Process(target=save_random_weights, args=(args.config, base))
        saver.start()
        saver.join()
    project = Path(tempfile.mkdtemp(dir=args.work))
    (project / "qlora.toml").write_text(tomlkit.dumps(recipe_for(base, contracts, args.set)))
    for name in contracts:
        shutil.copy(ROOT / "contracts" / f"test_{name.replace('-', '_')}.py", project)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest", "-v", *args.pytest], cwd=project, check=False)
    print(f"{time.perf_counter() - start:.0f} s")
    receipt = json.loads((project / "qlora-out/receipt.json").read_text())
    for evidence in receipt["predicate"]["evidence"].values():
        if evidence["kind"] == "MemoryTrace" and "save" in (peak["phase"] for peak in evidence["data"]["peaks"]):
            print("peak allocated bytes:", max(peak["allocated_bytes"] for peak in evidence["data"]["peaks"]))


if __name__ == "__main__":
    main()
