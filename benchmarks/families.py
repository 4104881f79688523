"""Produce the table of model families in docs/models.md.

python benchmarks/families.py [NAME...] [--write]

Each model of tests/support/families.py goes through `qlora init --adapter` and the gate, with no edit to the project.
The whole table takes about half an hour on two cores.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.support import families  # noqa: E402

VARIANTS = ["qwen3+thinks", "qwen3+knows", "qwen3_thinking+thinks", "r1_distill+thinks", "qwen3_5+text"]
VARIANTS += [f"{name}+tools" for name in ("llama", "qwen3", "qwen3_5", "gemma4", "mistral3", "gpt_oss", "glm4_moe")]
CONTRACTS = ("task-gain", "clean-load", "merge")
HEAD = "| Family | Class | Template | Mode chosen | Right by `generate` | By the gate | Gain | Clean load | Merge |"
PAGE = ROOT / "docs" / "models.md"


def run(*command: object, folder: Path, check: bool = True) -> None:
    settings = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *map(str, command)], cwd=folder, env=settings, check=check, capture_output=True)


def row(name: str) -> str:
    """Run one family through the gate, and return its line of the table."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run(families.__file__, folder, name, folder=folder)
        run("-m", "pytest_qlora.cli", "init", "gate", "--adapter", "adapter", "--task", "task.jsonl", folder=folder)
        files = [f"contracts/test_{contract.replace('-', '_')}.py" for contract in CONTRACTS]
        run("-m", "pytest", *files, folder=folder / "gate", check=False)
        truth = json.loads((folder / "truth.json").read_text())
        receipt = json.loads((folder / "gate/qlora-out/receipt.json").read_text())["predicate"]
    own = {result["contract"]: result for result in receipt["results"] if not result["control"]}
    judgement = own["task-gain"]["judgements"][0]
    mode = (receipt["evidence"][judgement["evidence"]]["data"].get("mode") or {}).get("chat_template_kwargs")
    family = families.FAMILIES[name.split("+")[0]]
    cells = [
        f"`{name}`",
        family.architecture,
        family.template,
        ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in (mode or {}).items()) or "default",
        f"{truth['base']}, {truth['adapter']}",
        ", ".join(f"{judgement['figures'][side] * truth['rows']:.0f}" for side in ("base", "adapter")),
        *(own[contract]["status"] for contract in CONTRACTS),
    ]
    print(line := f"| {' | '.join(cells)} |", flush=True)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*families.FAMILIES, *VARIANTS])
    parser.add_argument("--write", action="store_true", help="replace the table in docs/models.md")
    options = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        table = "\n".join([HEAD, "|---" * 9 + "|", *pool.map(row, options.names), ""])
    if options.write:
        PAGE.write_text(re.sub(r"(?m)^\| Family \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
