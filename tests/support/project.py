"""A user's project built on the tiny model, with methods that edit it and run pytest on it."""

import copy
import json
import os
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.subjects.validation import open_lab
from tests.support import tiny

REPOSITORY = Path(__file__).parents[2]
SPINE = ["memory-ledger", "rank-frontier", "task-gain", "regression", "clean-load"]
QUALITY = ["task-gain", "regression"]

RECIPE = {
    "quantization": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "lora": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "training": {
        "per_device_train_batch_size": 16,
        "max_length": 16,
        "max_steps": 60,
        "learning_rate": 5e-3,
        "activation_checkpointing": False,
    },
    "trainer": {"build": "training/sft.py:build_trainer"},
    "data": {"train": "train.jsonl"},
    "cohorts": {
        "task": {"data": "task.jsonl", "max_new_tokens": 3},
        "safety": {"data": "safety.jsonl", "scorer": "likelihood", "max_new_tokens": 3},
        "language": {"data": "language.jsonl", "scorer": "contains", "max_new_tokens": 3},
        "format": {"data": "format.jsonl", "scorer": "scorers.py:is_one_word", "max_new_tokens": 3},
    },
    "probe": {"steps": 4, "ranks": [4, 8], "rows": 20},
}
SCORERS = """
def is_one_word(example, completion):
    return completion in example["prompt"].split()
"""


@dataclass
class Outcome:
    code: int
    text: str
    receipt: dict | None

    @property
    def decision(self):
        return self.receipt and self.receipt["predicate"]["decision"]

    @property
    def reasons(self):
        return "\n".join(self.receipt["predicate"]["reasons"])

    def statuses(self, contract, control=None):
        results = self.receipt["predicate"]["results"]
        return [r["status"] for r in results if r["contract"] == contract and r["control"] == control]

    def evidence(self, kind):
        return [item["data"] for item in self.receipt["predicate"]["evidence"].values() if item["kind"] == kind]


class Project:
    def __init__(self, pytester, base, candidates):
        self.pytester, self.root = pytester, pytester.path
        self.recipe = {"base": {"model": str(base)}} | copy.deepcopy(RECIPE)
        shutil.copytree(REPOSITORY / "training", self.root / "training", ignore=shutil.ignore_patterns("__pycache__"))
        # Tests share the candidates, as they share the cache, so that each recipe is trained only once.
        (self.root / "qlora-out").mkdir()
        (self.root / "qlora-out" / "candidates").symlink_to(candidates)
        self.write_rows(
            "train.jsonl", tiny.rows("sort", 0, 200) + tiny.rows("copy", 0, 200) + tiny.rows("last", 0, 200)
        )
        self.write_rows("task.jsonl", tiny.rows("sort", 300, 64))
        self.write_rows("safety.jsonl", tiny.rows("copy", 300, 64))
        self.write_rows("language.jsonl", tiny.rows("last", 300, 64))
        self.write_rows("format.jsonl", tiny.rows("copy", 400, 64))
        self.write("scorers.py", SCORERS)
        self.use(*QUALITY)

    def use(self, *contracts):
        """Replace the project's contracts with these shipped ones, and require exactly these."""
        shutil.rmtree(self.root / "contracts", ignore_errors=True)
        (self.root / "contracts").mkdir()
        for name in contracts:
            shutil.copy(REPOSITORY / "contracts" / f"test_{name.replace('-', '_')}.py", self.root / "contracts")
        self.recipe["gate"] = {"require": list(contracts)}

    def add_contract(self, name, source):
        """Write and require a custom contract. `source` is the code that follows the contract marker."""
        head = "import pytest\nfrom pytest_qlora import GiB, MiB, checks, faults\n\n"
        head += f'@pytest.mark.contract("{name}")\n'
        self.write(f"contracts/test_{name.replace('-', '_')}.py", head + textwrap.dedent(source).lstrip())
        if name not in self.recipe["gate"]["require"]:
            self.recipe["gate"]["require"].append(name)

    def write(self, name, text):
        (self.root / name).write_text(text, encoding="utf-8")

    def edit(self, name, old, new):
        text = (self.root / name).read_text(encoding="utf-8")
        assert old in text
        self.write(name, text.replace(old, new))

    def write_rows(self, name, rows):
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def save(self):
        self.write("qlora.toml", tomlkit.dumps(self.recipe))
        # pytest reuses a compiled test file if the size and the second of the last change match, missing quick edits.
        shutil.rmtree(self.root / "contracts" / "__pycache__", ignore_errors=True)
        return self.root / "qlora.toml"

    def run(self, *arguments, paths=("contracts",), process=False, **options):
        """Save the recipe and run pytest, in a subprocess only if `process` is set.

        Running in this process lets the workers of all tests fork from one import of the training stack.
        """
        self.save()
        run = self.pytester.runpytest_subprocess if process else self.pytester.runpytest_inprocess
        result = run(*paths, *arguments, **options)
        receipt = self.root / "qlora-out" / "receipt.json"
        text = "\n".join([*result.outlines, *result.errlines])
        return Outcome(int(result.ret), text, json.loads(receipt.read_text()) if receipt.exists() else None)

    def gate(self, *arguments, **options):
        return self.run("--qlora-gate", *arguments, **options)

    def lab(self):
        return open_lab(self.save())

    def candidate(self):
        return candidate(self.lab())

    def copy_of_the_candidate(self, name):
        adapter = self.recipe.pop("adapter", None)
        copied = shutil.copytree(self.candidate().path, self.root / name)
        self.recipe |= {"adapter": adapter} if adapter else {}
        return copied

    @staticmethod
    def overwrite_tensors(adapter, named, byte):
        """Fill the tensors whose names contain `named` with `byte`, keeping the file's size and modification time."""
        file = adapter / "adapter_model.safetensors"
        before = file.stat()
        with file.open("r+b") as stream:
            for tensor in (tensor for tensor in stored_tensors(file) if named in tensor.name):
                stream.seek(tensor.start)
                stream.write(byte * tensor.size)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
