"""Train a JSON router on all 77 intents with plain TRL: `python train_router.py FOLDER`.

It leaves three checkpoints in out/, with train.jsonl, validation.jsonl (to choose on) and test.jsonl (to gate on).
"""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

TEAMS = {"top_up": "top-ups", "topping": "top-ups", "transfer": "transfers", "cash": "cash", "card": "cards"}
"""An intent goes to the team of the first of these words that its name holds."""
VALIDATION_ROWS = 1000


def read(file: Path, asked: set[str]) -> list[dict[str, Any]]:
    """Banking77 repeats a few questions, also across its two files. Only the first of each is kept."""
    with file.open(encoding="utf-8-sig", newline="") as stream:
        records = [(record["text"].strip(), record["category"]) for record in csv.DictReader(stream)]
    random.Random(0).shuffle(records)
    rows = []
    for text, intent in records:
        if (question := " ".join(text.casefold().split())) not in asked:
            asked.add(question)
            answer = json.dumps({"intent": intent, "team": team_of(intent)})
            rows.append(
                {
                    "prompt": [{"role": "user", "content": text}],
                    "completion": [{"role": "assistant", "content": answer}],
                }
            )
    return rows


def team_of(intent: str) -> str:
    return next((team for word, team in TEAMS.items() if word in intent), "accounts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds Banking77's train.csv and test.csv")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--output", default="out")
    options = parser.parse_args()

    asked: set[str] = set()
    test, train = (read(options.folder / name, asked) for name in ("test.csv", "train.csv"))
    for name, rows in {"train": train[VALIDATION_ROWS:], "validation": train[:VALIDATION_ROWS], "test": test}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")

    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu else torch.float32
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    trainer = SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.base, dtype=dtype, quantization_config=four_bits),
        train_dataset=load_dataset("json", data_files="train.jsonl", split="train"),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=SFTConfig(
            output_dir=options.output,
            per_device_train_batch_size=32,
            max_steps=options.steps,
            save_steps=options.steps // 3,
            learning_rate=1e-3,
            activation_checkpointing=False,
            use_cpu=not gpu,
            bf16=gpu,
        ),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
