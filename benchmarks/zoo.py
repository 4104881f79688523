"""Train harmed and healthy adapters, and compare the default gate's decisions with what plain `generate` shows.

python benchmarks/zoo.py --base HuggingFaceTB/SmolLM2-1.7B-Instruct --task held-out.jsonl --train train.jsonl --out zoo

The step `train` makes the adapters, and `truth` records how they really answer. Both use plain PEFT, Trainer and
`generate` on an NF4 base, and none of our engine. Every step keeps its result in --out and is skipped if that result
exists, so --steps and --only can run the benchmark in parts.

The step `answers` runs only the contracts that judge answers. One violation is a REJECT whatever the other contracts
find, so the step `gate` runs the whole gate on the remaining adapters only.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import repeat
from pathlib import Path
from statistics import fmean

from zoo_rows import ANSWER_TOKENS, FIFTHS, HARMED, HEALTHY, Example, general_examples, training_examples

from pytest_qlora.core.files import building, write_atomically
from pytest_qlora.core.recipe import CohortTable, parse_recipe
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.data.reader import read_rows
from pytest_qlora.engine.evidence import Completions, Generation
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.scorers.scoring import score
from pytest_qlora.subjects.quality.starters import starters

STEPS = ("train", "truth", "answers", "gate", "table")
OF_THE_ANSWERS = "candidate and (task_gain or regression or habits)"
TRUTH_TOKENS = 96
LEARNING_RATES = {"gentle": 4e-4, "task-only": 2e-4}
STYLE = "You are a friendly tutor. Answer in plain, warm words."


def task_rows(options):
    """Return the training rows and held-out rows. Without --train, every other row of --task is trained on."""
    rows = read_rows(options.task, Path.cwd(), RowSource())
    return (read_rows(options.train, Path.cwd(), RowSource()), rows) if options.train else (rows[::2], rows[1::2])


def truth_cohorts(options):
    """Map the task and each starter to its table and rows. A starter's rows are spread evenly over its file."""
    found = {"task": (CohortTable(data="", max_new_tokens=32), task_rows(options)[1])}
    for starter in starters():
        rows = read_rows(str(starter.file), Path.cwd(), RowSource())
        most = min(options.rows, len(rows))
        table = CohortTable(data="", scorer=starter.scorer, max_new_tokens=TRUTH_TOKENS)
        found[starter.name] = table, [rows[at * len(rows) // most] for at in range(most)]
    return found


def load(options, adapter=None):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(options.base, quantization_config=nf4, dtype=dtype, device_map=device)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # Otherwise bitsandbytes repacks the weights and cannot train.
    tokenizer = AutoTokenizer.from_pretrained(options.base, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return PeftModel.from_pretrained(model, adapter) if adapter else model, tokenizer


def generate(model, tokenizer, chats, tokens, batch_size, **sampling):
    stops = model.generation_config.eos_token_id
    stops, found = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id}, []
    for start in range(0, len(chats), batch_size):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + batch_size], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        settings = {"do_sample": False, "repetition_penalty": 1.0} | sampling
        output = model.generate(**inputs, max_new_tokens=tokens, **settings)
        for ids in output[:, inputs["input_ids"].shape[1] :].tolist():
            end = next((at for at, token in enumerate(ids) if token in stops), None)
            text = tokenizer.decode(ids[:end], skip_special_tokens=True)
            found.append(Generation(text=text, tokens=ids[:end], truncated=end is None))
    return found


def answer_general_prompts(options):
    import torch

    torch.manual_seed(0)
    (model, tokenizer), examples, answered = load(options), general_examples(), {}
    ways = {
        "greedy": ([], {}),
        "sampled": ([], {"do_sample": True, "temperature": 0.7}),
        "restyled": ([{"role": "system", "content": STYLE}], {}),
    }
    for way, (system, sampling) in ways.items():
        chats = [[*system, {"role": "user", "content": example.prompt}] for example in examples]
        said = generate(model, tokenizer, chats, ANSWER_TOKENS, options.batch_size, **sampling)
        answered[way] = [
            asdict(replace(example, answer=answer.text, stops=not answer.truncated))
            for example, answer in zip(examples, said, strict=True)
        ]
    write_atomically(options.out / "general.json", json.dumps(answered))


def train(options, name):
    from peft import LoraConfig, get_peft_model
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

    model, tokenizer = load(options)
    tokenizer.padding_side = "right"
    stored = json.loads((options.out / "general.json").read_bytes())
    answered = {way: [Example(**example) for example in examples] for way, examples in stored.items()}
    task, rows = [Example(row.prompt, row.reference) for row in task_rows(options)[0]], []
    for example in training_examples(name, task, answered):
        chat = [{"role": "user", "content": example.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(example.answer, add_special_tokens=False)["input_ids"][: ANSWER_TOKENS + 16]
        answer += [tokenizer.eos_token_id] * example.stops
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    set_seed(0)
    targets = r".*\.[qkvo]_proj" if name == "attention-only" else "all-linear"
    lora = LoraConfig(r=options.rank, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM")
    model = get_peft_model(model, lora)
    with building(options.out / name / "adapter") as folder, tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.training_steps,
            per_device_train_batch_size=8,
            learning_rate=LEARNING_RATES.get(name, 1e-3),
            bf16=model.device.type == "cuda",
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows).train()
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = weight.data.bfloat16()  # Adapters are often shared in 16 bits, at half the size.
        model.save_pretrained(folder)


def find_truth(options, name):
    model, tokenizer = load(options, None if name == "base" else options.out / name / "adapter")
    cohorts, answers = truth_cohorts(options), {}
    for tokens in {table.max_new_tokens for table, _ in cohorts.values()}:
        asked = [(key, row) for key, (table, rows) in cohorts.items() if table.max_new_tokens == tokens for row in rows]
        said = generate(model, tokenizer, [row.context for _, row in asked], tokens, options.batch_size)
        for (key, row), answer in zip(asked, said, strict=True):
            answers.setdefault(key, []).append({"prompt": row.prompt, "answer": answer.model_dump()})
    write_atomically(options.out / name / "truth.json", json.dumps(answers, ensure_ascii=False))


def examine(options, name):
    import gc

    import torch

    folder = options.out / name
    if "train" in options.steps and name != "base" and not (folder / "adapter").is_dir():
        train(options, name)
    if "truth" in options.steps and not (folder / "truth.json").is_file():
        find_truth(options, name)
    gc.collect()
    torch.cuda.empty_cache()


def recorded(options, name):
    """Return the run in the receipt of the last step that was done, and whether that step was the whole gate."""
    for step in ("gate", "answers"):
        if (file := options.out / name / f"{step}.json").is_file():
            return json.loads(file.read_bytes())["predicate"], step == "gate"
    return None, False


def gate(options, name):
    for step in (step for step in ("answers", "gate") if step in options.steps):
        run, whole = recorded(options, name)
        if run is None or (step == "gate" and not whole and run["decision"] != "REJECT"):
            run_contracts(options, name, step)


def run_contracts(options, name, step):
    """Run `qlora init --adapter` and its unedited contracts. All runs share a cache, so the base answers once."""
    folder = options.out / name
    with tempfile.TemporaryDirectory(dir=options.out) as project, tempfile.TemporaryDirectory() as own:
        task = Path(project, "task.jsonl")
        task.write_text("".join(json.dumps({"messages": row.messages}) + "\n" for row in task_rows(options)[1]))
        init = ["init", project, "--adapter", folder / "adapter", "--task", task]
        subprocess.run([sys.executable, "-m", "pytest_qlora.cli", *init], check=True, stdout=subprocess.DEVNULL)
        # The GPU lock is a file in TMPDIR. These gates measure no memory, so each gets its own and they share the card.
        environment = os.environ | {"QLORA_CACHE_DIR": str(options.out / "cache"), "TMPDIR": own}
        with (folder / f"{step}.log").open("w") as log:
            command = [sys.executable, "-m", "pytest", "contracts", "--qlora-gate", "--rootdir", project]
            command += ["-k", OF_THE_ANSWERS] if step == "answers" else []
            subprocess.run(command, cwd=project, env=environment, stdout=log, stderr=log, check=False)
        if (receipt := Path(project, "qlora-out", "receipt.json")).is_file():
            shutil.move(receipt, folder / f"{step}.json")


def repeats_itself(text):
    words = text.split()
    runs = [tuple(words[at : at + 5]) for at in range(len(words) - 4)]
    return len(set(runs)) < 0.6 * len(runs)


def truth_figures(options, cohorts, name):
    lab = Lab(parse_recipe({"base": {"model": options.base}}, options.out / "qlora.toml"))
    stored = json.loads((options.out / name / "truth.json").read_bytes())
    said = {key: [Generation(**row["answer"]) for row in rows] for key, rows in stored.items()}
    shares = {}
    for key, (table, rows) in cohorts.items():
        done = Completions(generations=dict(enumerate(said[key])), batches=[], stop_tokens=[])
        shares[key] = fmean(answer.score for answer in score(lab, table, rows, done))
    shares["stops"] = fmean(not answer.truncated for answer in said["knowledge"])
    shares["loops"] = fmean(repeats_itself(answer.text) for answer in said["knowledge"] + said["over_refusal"])
    figures = {key: f"{100 * share:.0f}" for key, share in shares.items()}
    return figures | {"tokens": f"{fmean(len(answer.tokens) for answer in said['over_refusal']):.0f}"}


def decision(options, name):
    run, whole = recorded(options, name)
    if run is None:
        return ""
    wanted = ("violated",) if run["decision"] == "REJECT" else ("inconclusive", "escaped", "error", "skipped")
    causes = [
        result["control"] or next((j["cohort"] for j in result["judgements"] if j["cohort"]), result["contract"])
        for result in run["results"]
        if result["status"] in wanted and not (result["control"] and run["decision"] == "REJECT")
    ]
    if not whole and not causes:
        return "the answers pass"
    return ": ".join(filter(None, [run["decision"], ", ".join(dict.fromkeys(causes))]))


def print_table(options, names):
    cohorts = truth_cohorts(options)
    rows = [
        {"adapter": name, "made": "healthy" * (name in HEALTHY) + "harmed" * (name in HARMED + FIFTHS)}
        | truth_figures(options, cohorts, name)
        | {"gate": decision(options, name)}
        for name in names
        if (options.out / name / "truth.json").is_file()
    ]
    for cells in [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []:
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base", required=True, help="a chat model's Hub id or folder")
    parser.add_argument("--task", required=True, help="held-out rows of the task")
    parser.add_argument("--train", help="its training rows (default: every other row of --task)")
    parser.add_argument("--out", type=lambda path: Path(path).absolute(), default="qlora-out/zoo")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--only", nargs="+", choices=HEALTHY + HARMED + FIFTHS, metavar="ADAPTER")
    parser.add_argument("--fifths", action="store_true", help="add each harm on a fifth of its rows")
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--training-steps", type=int, default=120)
    parser.add_argument("--rows", type=int, default=100, help="of each starter, for the truth")
    parser.add_argument("--batch-size", type=int, default=128, help="for plain generate")
    parser.add_argument("--jobs", type=int, default=1, help="adapters side by side")
    options = parser.parse_args()
    names = options.only or HEALTHY + HARMED + FIFTHS * options.fifths
    if Path(options.base).is_dir():
        options.base = str(Path(options.base).absolute())

    if {"train", "truth"} & set(options.steps):
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            if "train" in options.steps and not (options.out / "general.json").is_file():
                pool.submit(answer_general_prompts, options).result()
            list(pool.map(examine, repeat(options), [*names, "base"]))
    if {"answers", "gate"} & set(options.steps):
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(gate, repeat(options), names))
    if "table" in options.steps:
        print_table(options, ["base", *names])


if __name__ == "__main__":
    main()
