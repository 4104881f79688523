"""Run a real reasoning model through the gate, and compare the result with that of plain PEFT and `generate`.

python benchmarks/thinking.py BASE_FOLDER WORK_FOLDER --thinking on|off [--replay] [--contracts NAME...]

It trains the example's ticket router on rows without reasoning, and prints both results as JSON. It needs a GPU.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tomlkit

ROOT = Path(__file__).parents[1]
TASK = ROOT / "fixtures/cohorts/task.jsonl"
STARTERS = ("knowledge", "over_refusal")
CONTRACTS = ("adapter_files", "task_gain", "regression", "habits", "clean_load", "merge")
PLAIN_ROWS, PLAIN_TOKENS = 32, 1024


def read(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


def qlora(*arguments: object, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "pytest_qlora.cli", *map(str, arguments)], cwd=folder, check=True)


def train(base: Path, work: Path, mode: dict[str, bool], *, replay: bool) -> Path:
    from pytest_qlora.lab.candidate import candidate
    from pytest_qlora.subjects.validation import open_lab

    tickets = [row for row in read(ROOT / "fixtures/train.jsonl") if "Route:" in row["messages"][-2]["content"]]
    (work / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tickets))
    recipe: dict[str, Any] = {
        "base": {"model": str(base), "chat_template_kwargs": mode},
        "quantization": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        "lora": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
        "training": {
            "per_device_train_batch_size": 4,
            "max_length": 2048,
            "num_train_epochs": 2,
            "learning_rate": 3e-4,
        },
        "data": {"train": "train.jsonl"},
        "cohorts": {"task": {"data": str(TASK)}},
    }
    (work / "qlora.toml").write_text(tomlkit.dumps(recipe))
    if replay:
        most = ["--max-new-tokens", 1536] * mode["enable_thinking"]
        qlora("replay", "mixed.jsonl", "--mix", "--rows", 96, *most, folder=work)
        (work / "qlora.toml").write_text(tomlkit.dumps(recipe | {"data": {"train": "mixed.jsonl"}}))
    return candidate(open_lab(work / "qlora.toml")).path


def gate(base: Path, adapter: Path, work: Path, mode: dict[str, bool], contracts: list[str]) -> dict[str, Any]:
    starters = [word for name in STARTERS for word in ("--starter", name)]
    qlora("init", "gate", "--adapter", adapter, "--base", base, "--task", TASK, *starters, folder=work)
    recipe = tomlkit.parse((work / "gate/qlora.toml").read_text())
    recipe["base"]["chat_template_kwargs"] = mode  # type: ignore[index]
    (work / "gate/qlora.toml").write_text(tomlkit.dumps(recipe))
    files, started = [f"contracts/test_{name}.py" for name in contracts], time.monotonic()
    subprocess.run([sys.executable, "-m", "pytest", *files, "--tb=short"], cwd=work / "gate", check=False)
    run = json.loads((work / "gate/qlora-out/receipt.json").read_text())["predicate"]
    results = [f"{r['status']}: {r['control'] or r['message']}" for r in run["results"]]
    return {"seconds": round(time.monotonic() - started), "results": results}


def plainly(base: Path, adapter: Path, work: Path, mode: dict[str, bool]) -> dict[str, Any]:
    """Ask the adapter all tickets and some general-knowledge questions with plain `generate`. Return the counts."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    settings = tomlkit.parse((work / "qlora.toml").read_text()).unwrap()["quantization"]
    nf4 = BitsAndBytesConfig(**settings, bnb_4bit_compute_dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, dtype=torch.bfloat16, device_map="auto")
    model, tokenizer = PeftModel.from_pretrained(model, adapter), AutoTokenizer.from_pretrained(adapter)
    tokenizer.padding_side = "left"

    def ask(chats: list[Any], tokens: int) -> list[str]:
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(chats, **options, **mode).to(model.device)
        output = model.generate(**batch, max_new_tokens=tokens, do_sample=False)[:, batch["input_ids"].shape[1] :]
        return list(tokenizer.batch_decode(output, skip_special_tokens=True))

    tickets, questions = read(TASK), read(ROOT / "fixtures/cohorts/knowledge.jsonl")[:PLAIN_ROWS]
    routed = ask([row["messages"][:-1] for row in tickets], 64)
    said = ask([row.get("messages") or [{"role": "user", "content": row["prompt"]}] for row in questions], PLAIN_TOKENS)
    answers = (text.rpartition("</think>")[2].strip() for text in routed)
    return {
        "tickets_right": sum(
            text == row["messages"][-1]["content"] for text, row in zip(answers, tickets, strict=True)
        ),
        "questions": len(said),
        "begin_a_thought": sum(bool(re.match(r"\s*<think>\s*(?!</think>)\S", text)) for text in said),
        "close_it": sum(bool(re.match(r"(?s)\s*<think>\s*(?!</think>)\S.*</think>", text)) for text in said),
        "samples": [text[:200] for text in routed[:2] + said[:3]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--thinking", choices=["on", "off"], required=True)
    parser.add_argument("--replay", action="store_true", help="mix in the base's own replies")
    parser.add_argument("--contracts", nargs="+", default=CONTRACTS)
    options = parser.parse_args()
    base, work, mode = options.base.absolute(), options.work.absolute(), {"enable_thinking": options.thinking == "on"}
    work.mkdir(parents=True)
    adapter = train(base, work, mode, replay=options.replay)
    with ThreadPoolExecutor(1) as pool:
        gated = pool.submit(gate, base, adapter, work, mode, options.contracts)
        print(json.dumps({"plain": plainly(base, adapter, work, mode)}, indent=1), flush=True)
        print(json.dumps({"gate": gated.result()}, indent=1))


if __name__ == "__main__":
    main()
