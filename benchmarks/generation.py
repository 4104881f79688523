"""Paired generation: our engine against PEFT's `generate` at its best batch size, base and adapter, in one run.

    python benchmarks/generation.py MODEL_FOLDER [--rows 256] [--prompt 128] [--new 64] [--batches 64,128,256]

Loading is left out on both sides. Our time includes dequantizing and capturing graphs; each side is warmed up once.
In the mixed job, prompts have 1/8 to twice the given length, and a random 1/24 of the vocabulary stops an answer.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

from pytest_qlora.core.jobs.job import ModelSpec, Pinned
from pytest_qlora.worker.engine import Engine
from pytest_qlora.worker.load import load_base

CUDA = torch.cuda.is_available()


def timed(work, *arguments):
    """Seconds on the clock on a GPU; CPU seconds otherwise, so run it with OMP_NUM_THREADS=1 there."""
    clock = time.perf_counter if CUDA else time.process_time
    start = clock()
    result = work(*arguments)
    if CUDA:
        torch.cuda.synchronize()
    return clock() - start, result


def run(engine, prompts, stops, new, batch):
    engine.stop_tokens, engine.model.generation_config.eos_token_id = set(stops), stops or None
    ordered = sorted(prompts, key=len, reverse=True)
    return [g.tokens for at in range(0, len(ordered), batch) for g in engine.generate(ordered[at : at + batch], new)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    for name, default in (("rows", 256), ("prompt", 128), ("new", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--batches", default="64,128,256")
    args = parser.parse_args()
    batches = [int(size) for size in args.batches.split(",")]
    dtype = "bfloat16" if CUDA else "float32"
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    spec = ModelSpec(
        folder=Pinned(path=args.model, digest=""),
        device="cuda" if CUDA else "cpu",
        dtype=dtype,
        quantization=nf4 | {"bnb_4bit_compute_dtype": dtype},
    )
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a plan per shape, which one warm-up does not cover.
    tuned = get_peft_model(load_base(spec), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.002)
    with tempfile.TemporaryDirectory() as adapter:
        tuned.save_pretrained(adapter)
        del tuned
        arms = [Engine(spec, None), Engine(spec, Path(adapter))]

    numbers, vocabulary = random.Random(0), range(3, arms[0].model.config.vocab_size)
    mixed_lengths = [numbers.randint(args.prompt // 8, args.prompt * 2) for _ in range(args.rows)]
    jobs = {
        "uniform": ([numbers.choices(vocabulary, k=args.prompt) for _ in range(args.rows)], []),
        "mixed": (
            [numbers.choices(vocabulary, k=length) for length in mixed_lengths],
            numbers.sample(vocabulary, len(vocabulary) // 24),
        ),
    }

    def both(job, batch, new=args.new):
        return [tokens for engine in arms for tokens in run(engine, *jobs[job], new, batch)]

    print(torch.cuda.get_device_name() if CUDA else "CPU", dtype)
    both("uniform", max(batches), 2)
    plain = {job: {batch: timed(both, job, batch) for batch in batches} for job in jobs}
    preparing, _ = timed(lambda: [engine.speed_up() for engine in arms])
    both("uniform", max(batches), 2)
    for job, runs in plain.items():
        seconds, tokens = timed(both, job, max(batches))
        seconds += preparing
        best, expected = min(runs.values())
        print(f"{job}: generate " + ", ".join(f"{runs[batch][0]:.2f} s at batch {batch}" for batch in batches))
        print(f"{job}: ours ({arms[1].path}) {seconds:.2f} s, {best / seconds:.2f} times as fast")
        others = {"ours": tokens} | {
            f"generate at {b}": found for b, (_, found) in runs.items() if found is not expected
        }
        for name, found in others.items():
            same = sum(a == b for a, b in zip(found, expected, strict=True))
            print(f"{job}: {name} repeats {same} of the {len(expected)} answers of the best `generate`")


if __name__ == "__main__":
    main()
