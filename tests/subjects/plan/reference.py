"""Runs that were measured on a GPU, and recipes with which `qlora plan` predicts them. The benchmarks use these too."""

import json
from pathlib import Path

import tomlkit

from pytest_qlora.core.cards import CONTEXT_BYTES

REPOSITORY = Path(__file__).parents[3]
SHARED = REPOSITORY.parent / "shared" / "reference"

QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}


def own_rows(card="h200"):
    """Return the runs that benchmarks/plan_measure.py measured on this card."""
    return [json.loads(line) for line in Path(__file__).with_name(f"{card}-rows.jsonl").read_text().splitlines()]


def shared_rows():
    if not SHARED.is_dir():
        return []
    rows = [json.loads(line) for line in (SHARED / "h200-memory.jsonl").read_text().splitlines()]
    return [
        row | {"config": json.loads((SHARED / "models" / row["model"] / "config.json").read_text())} for row in rows
    ]


def write_base(folder, config):
    (folder / "base").mkdir(exist_ok=True)
    (folder / "base" / "config.json").write_text(json.dumps(config))
    return folder / "base"


def write_recipe(folder, row):
    target = {"gpu": f"{row.get('processes', 1)}x{card_of(row)}"} | (
        {"expandable_segments": True} if row["expandable_segments"] else {}
    )
    # The measured cap limited only the allocator, but a capacity also includes the CUDA context.
    if row["allocator_cap_bytes"]:
        target["capacity"] = f"{row['allocator_cap_bytes'] + CONTEXT_BYTES} B"
    tables = row["recipe"] | {
        "base": row["recipe"]["base"] | {"model": str(write_base(folder, row["config"]))},
        "trainer": {"build": f"{REPOSITORY}/training/{row['trainer']}.py:build_trainer"},
        "target": target,
    }
    (folder / "qlora.toml").write_text(tomlkit.dumps(tables))
    return folder / "qlora.toml"


def card_of(row):
    return "H100" if "H100" in row["measured"].get("device", "") else "H200"


def lengths_of(row):
    return ",".join(map(str, row["lengths"]))


def measured_peak(row, kind):
    return max(peak[kind] for peak in row["measured"]["peaks"].values())
