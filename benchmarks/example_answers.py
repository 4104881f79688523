"""Measure whether the example's adapter still writes lists and long answers, using plain PEFT and greedy `generate`.

    python benchmarks/example_answers.py ADAPTER_FOLDER [--rows 100] [--new 128] [--batch 50]

The prompts come from fixtures/cohorts/format.jsonl. They are asked with and without their system prompt; without it,
the chat template inserts the base's default one. Both runs are made on the base as qlora.toml quantizes it, and on the
unquantized base.

An answer to a request for a list counts as a list if it has two or more numbered or bulleted lines. Length is the mean
number of words. The share kept is the adapter's figure divided by the base's, so it can exceed 100%.
"""

import argparse
import json
import re
import tomllib
from pathlib import Path
from statistics import fmean

import torch
from peft import PeftModel
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

ROOT = Path(__file__).parents[1]
CUDA = torch.cuda.is_available()
DTYPE = torch.bfloat16 if CUDA else torch.float32
ITEM = re.compile(r"(?m)^[ \t]*(?:\*\*)?(?:\d+[.)]|[-*•])[ \t]+\S")


def load(base, quantization):
    config = BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": DTYPE} | quantization) if quantization else None
    model = AutoModelForCausalLM.from_pretrained(
        base["model"],
        revision=base["revision"],
        dtype=DTYPE,
        device_map={"": 0 if CUDA else "cpu"},
        quantization_config=config,
    )
    return model.eval()


def answers(model, tokenizer, chats, new, batch):
    found = []
    for at in range(0, len(chats), batch):
        inputs = tokenizer.apply_chat_template(
            chats[at : at + batch], add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        output = model.generate(**inputs, max_new_tokens=new, do_sample=False)
        found += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return found


def figures(rows, texts):
    def asked_for(kind):
        return [text for row, text in zip(rows, texts, strict=True) if row["format"] == kind]

    return {
        f"lists in {len(asked_for('list'))} answers": sum(len(ITEM.findall(text)) >= 2 for text in asked_for("list")),
        "words a letter": fmean(len(text.split()) for text in asked_for("letter")),
        "words an answer": fmean(len(text.split()) for text in texts),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", type=Path)
    for name, default in (("rows", 100), ("new", 128), ("batch", 50)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if min(args.rows, args.new, args.batch) < 1:
        parser.error("--rows, --new and --batch must be at least 1")
    if not (args.adapter / "adapter_config.json").is_file():
        parser.error(f"{args.adapter} has no adapter_config.json")
    recipe = tomllib.loads((ROOT / "qlora.toml").read_text("utf-8"))
    base = recipe["base"]
    every = [json.loads(line) for line in (ROOT / "fixtures/cohorts/format.jsonl").read_text("utf-8").splitlines()]
    count = min(args.rows, len(every))
    # The file is sorted by kind, so the rows are taken at even intervals.
    rows = [every[index * len(every) // count] for index in range(count)]
    tokenizer = AutoTokenizer.from_pretrained(base["model"], revision=base["revision"], padding_side="left")
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention compiles a plan for every new length.

    print(torch.cuda.get_device_name() if CUDA else "CPU", DTYPE, f"{count} prompts, {args.new} new tokens")
    shares = []
    for name, quantization in (("NF4", recipe["quantization"]), ("unquantized", None)):
        model = PeftModel.from_pretrained(load(base, quantization), args.adapter)
        for system in (True, False):
            chats = [[turn for turn in row["messages"] if system or turn["role"] != "system"] for row in rows]
            with model.disable_adapter():
                before = figures(rows, answers(model, tokenizer, chats, args.new, args.batch))
            after = figures(rows, answers(model, tokenizer, chats, args.new, args.batch))
            print(f"{name}, {'with' if system else 'without'} the system prompt")
            kept = {what: after[what] / had for what, had in before.items() if had}
            shares += kept.values()
            table = [(what, had, after[what], kept.get(what)) for what, had in before.items()]
            formats = ("", ".3g", ".3g", ".0%")
            print(tabulate(table, ["", "base", "adapter", "kept"], floatfmt=formats, missingval="-"), flush=True)
    print(f"least kept: {min(shares):.0%}")


if __name__ == "__main__":
    main()
