"""Time `qlora data`, and compare it with only templating and tokenizing the same rows.

    python benchmarks/data_audit.py [--base MODEL] [--rows 50000] [--times 10] [--words 60]

Each side runs in its own process on one thread, and its start-up is counted. The figures are CPU seconds, because other
programs on the machine disturb those less than wall time.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_qlora.data.base_files import find_base

BASELINE = """
import itertools, json, sys
sys.modules["torch"] = None  # The audit does not import torch either. Importing it here would flatter the ratio.
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
with open(sys.argv[2]) as file:
    while batch := [json.loads(line)["messages"] for line in itertools.islice(file, 1000)]:
        tokenizer.apply_chat_template(batch, tokenize=True, return_dict=False)
"""


def write_rows(file: Path, vocabulary: list[str], rows: int, words: int) -> None:
    """Write rows of random words whose frequencies follow Zipf's law.

    One row in 50 nearly repeats the one before, and one in 100 holds personal data.
    """
    generator = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    prompt = answer = ""
    with file.open("w") as stream:
        for row in range(rows):
            if row % 50 == 49:
                prompt += " please"
            else:
                sizes = (generator.randint(words // 4, 3 * words // 4) for _ in range(2))
                prompt, answer = (" ".join(generator.choices(vocabulary, cum_weights=weights, k=k)) for k in sizes)
                prompt += f" user{row}@example.org, 415-555-0132" * (row % 100 == 0)
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            stream.write(json.dumps({"messages": turns}) + "\n")


def cost(*arguments: str) -> tuple[float, float]:
    """Run Python with these arguments. Return its CPU seconds, and its peak resident memory in GB."""
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
    process = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--times", type=int, default=10, help="how many times larger the second file is; 0 for none")
    parser.add_argument("--words", type=int, default=60, help="in a row, on average")
    options = parser.parse_args()
    base = find_base(options.base, None, Path(), weights=False)
    tokens = json.loads((base / "tokenizer.json").read_bytes())["model"]["vocab"]
    vocabulary = [token[1:] for token in tokens if token[0] in "Ġ▁" and token[1:].isascii() and token[1:].isalpha()]

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        audit = ("-m", "pytest_qlora.cli", "data", str(file), "--base", str(base), "--max-length", "1024")
        write_rows(file, vocabulary, options.rows, options.words)
        (plain, _), (small, memory) = cost("-c", BASELINE, str(base), str(file)), cost(*audit)
        print(
            f"{options.rows:,} rows: templating and tokenizing {plain:.1f} s, audit {small:.1f} s and {memory:.2f} GB"
        )
        print(f"  {small / plain:.2f} times the baseline (target: 3)", flush=True)
        if options.times:
            write_rows(file, vocabulary, options.rows * options.times, options.words)
            large, memory = cost(*audit)
            print(f"{options.rows * options.times:,} rows: audit {large:.1f} s and {memory:.2f} GB (target: 2)")
            print(f"  {large / small:.2f} times the smaller audit (target: 12 for ten times the rows)")


if __name__ == "__main__":
    main()
