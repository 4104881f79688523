"""Time our engine against PEFT's `generate` at its best batch size, generating with both base and adapter.

    python benchmarks/generation.py MODEL_FOLDER [--rows 256] [--prompt 128] [--new 64] [--batches 64,128,256]

Both sides are timed in the same run, after one warm-up and without loading. Our time includes dequantizing, switching
from base to adapter, and capturing CUDA graphs. In the mixed job, prompts have 1/8 to twice the given length, and a
random 1/24 of the vocabulary counts as stop tokens.

cuDNN's attention compiles a plan for every new length, so it is off. `--cudnn` also times `generate` with it on, at the
best batch size, after an untimed run of the whole job has compiled every plan. The ratio then uses the faster of the
two `generate` timings.

`--in-4-bits` also times our engine with 4-bit weights, as on a card that has no room for a dequantized copy.
`--continuous` also times transformers' continuous batching, where that runs.

`--lm-eval` also times lm-eval's Hugging Face back end (`pip install lm-eval`) on the same models and prompts: at its
default batch of 1, scaled up from a few prompts, and at the batch that was best for the `generate` that it calls.
"""

import argparse
import logging
import random
import re
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend
from transformers import ContinuousBatchingConfig, GenerationConfig

from pytest_qlora.core.integrity import Pinned
from pytest_qlora.engine.worker.engine import Engine
from pytest_qlora.engine.worker.fast import shortcuts
from pytest_qlora.engine.worker.fast.runner import ATTENTION_KERNELS
from pytest_qlora.engine.worker.shared import engine_for, unload
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker.load import load_base

CUDA = torch.cuda.is_available()
SAMPLED = 4


def timed(work, *arguments):
    """Return the seconds that `work` took, and its result.

    On a CPU with OMP_NUM_THREADS=1 these are the process's CPU seconds, so other programs may run at the same time.
    Otherwise they are wall time.
    """
    clock = time.perf_counter if CUDA or torch.get_num_threads() > 1 else time.process_time
    start = clock()
    result = work(*arguments)
    if CUDA:
        torch.cuda.synchronize()
    return clock() - start, result


def stop_at(engine, stops):
    engine.stop_tokens, engine.model.generation_config.eos_token_id = set(stops), stops or None


def run(engine, prompts, stops, new, batch):
    stop_at(engine, stops)
    ordered = sorted(prompts, key=len, reverse=True)
    return [g.tokens for at in range(0, len(ordered), batch) for g in engine.generate(ordered[at : at + batch], new)]


def lm_eval_seconds(engine, prompts, stops, new, batch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    stop_at(engine, stops)
    torch.backends.cuda.enable_cudnn_sdp(False)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    harness = HFLM(engine.model, backend="causal", tokenizer=engine.tokenizer, batch_size=batch)
    texts = [engine.tokenizer.decode(prompt) for prompt in prompts]
    if [harness.tok_encode(text, add_special_tokens=False) for text in texts] != prompts:
        raise SystemExit("--lm-eval needs the model's real tokenizer, to be given the same prompts as text")
    options = {"until": [], "max_gen_toks": new, "do_sample": False}
    requests = [Instance("generate_until", {}, (text, options), at) for at, text in enumerate(texts)]
    return timed(harness.generate_until, requests, True)[0]


def continuous_seconds(engine, prompts, stops, new):
    settings = GenerationConfig(do_sample=False, max_new_tokens=new, eos_token_id=stops or -1)
    torch.backends.cuda.enable_cudnn_sdp(False)
    limits = ContinuousBatchingConfig(num_blocks=4 * len(prompts), max_batch_tokens=8192 if CUDA else 1024)
    seconds, done = timed(lambda: engine.model.generate_batch(prompts, settings, limits, progress_bar=False))
    if sum(bool(reply.generated_tokens) for reply in done.values()) < len(prompts):
        raise RuntimeError("it did not answer every prompt")
    return seconds


def whole_words(tokenizer):
    """Return the tokens of whole words. Any sequence of these decodes to a text that encodes to the same tokens."""
    words = sorted(index for token, index in tokenizer.get_vocab().items() if re.fullmatch("[Ġ▁][a-z]+", token))
    return [word for word in words if tokenizer.encode(tokenizer.decode([word]), add_special_tokens=False) == [word]]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    for name, default in (("rows", 256), ("prompt", 128), ("new", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--batches", default="64,128,256")
    parser.add_argument("--jobs", nargs="+", choices=["uniform", "mixed"], default=["uniform", "mixed"])
    parser.add_argument("--cudnn", action="store_true")
    parser.add_argument("--lm-eval", action="store_true")
    parser.add_argument("--continuous", action="store_true")
    parser.add_argument("--in-4-bits", action="store_true")
    args = parser.parse_args(arguments)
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
    tuned = get_peft_model(load_base(spec), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.002)
    scratch = tempfile.TemporaryDirectory()
    tuned.save_pretrained(adapter := Path(scratch.name))
    del tuned
    arms = [Engine(spec, None), Engine(spec, adapter)]

    numbers, vocabulary = random.Random(0), range(3, arms[0].model.config.get_text_config().vocab_size)
    words = whole_words(arms[0].tokenizer) or vocabulary
    mixed_lengths = [numbers.randint(args.prompt // 8, args.prompt * 2) for _ in range(args.rows)]
    jobs = {
        "uniform": ([numbers.choices(words, k=args.prompt) for _ in range(args.rows)], []),
        "mixed": (
            [numbers.choices(words, k=length) for length in mixed_lengths],
            numbers.sample(vocabulary, len(vocabulary) // 24),
        ),
    }

    def both(job, batch):
        return [tokens for engine in arms for tokens in run(engine, *jobs[job], args.new, batch)]

    def warm_up(engine):
        run(engine, jobs["uniform"][0][: max(batches) if CUDA else 2], [], 8 if CUDA else 2, max(batches))

    print(torch.cuda.get_device_name() if CUDA else "CPU", dtype)
    for engine in arms:
        warm_up(engine)
    plain = {job: {f"batch {batch}": timed(both, job, batch) for batch in batches} for job in args.jobs}
    best_batch = {job: min(batches, key=lambda size: runs[f"batch {size}"][0]) for job, runs in plain.items()}
    for job in args.jobs if args.cudnn else ():
        ATTENTION_KERNELS.append(SDPBackend.CUDNN_ATTENTION)
        cold, _ = timed(run, arms[0], *jobs[job], args.new, best_batch[job])
        print(f"{job}: the base's first run with cuDNN took {cold:.2f} s", flush=True)
        plain[job][f"batch {best_batch[job]} with cuDNN warm"] = timed(both, job, best_batch[job])
        ATTENTION_KERNELS.pop()
    for job in args.jobs if args.lm_eval else ():
        prompts, stops = jobs[job]
        sample = sorted(prompts, key=len)[args.rows // SAMPLED // 2 :: args.rows // SAMPLED]
        for batch, asked in ((1, sample), (best_batch[job], prompts)):
            seconds = sum(lm_eval_seconds(engine, asked, stops, args.new, batch) for engine in arms)
            print(f"{job}: lm-eval {seconds * len(prompts) / len(asked):.2f} s at batch {batch}", flush=True)
    for job, runs in plain.items():
        print(
            f"{job}: generate " + ", ".join(f"{taken:.2f} s at {way}" for way, (taken, _) in runs.items()), flush=True
        )

    def ours():
        unload()
        warm_up(engine := engine_for(spec, pinned))
        # The engine copied its weights while loading, which is not timed. Make the copies again to count that cost.
        preparing, _ = timed(lambda: shortcuts.Shortcuts(engine.model.get_base_model()).adapt())
        batch = int(min(max(batches), engine.rows_that_fit(longest)))

        def paired(job):
            return [
                tokens for side in (None, pinned) for tokens in run(engine_for(spec, side), *jobs[job], args.new, batch)
            ]

        for job, runs in plain.items():
            seconds, tokens = timed(paired, job)
            seconds += preparing
            best, expected = min(runs.values())
            print(f"{job}: ours ({engine.path_for(longest)}) {seconds:.2f} s, {best / seconds:.2f} times as fast")
            others = {f"generate at {way}": found for way, (_, found) in runs.items() if found is not expected}
            for name, found in ({"ours": tokens} | others).items():
                same = sum(a == b for a, b in zip(found, expected, strict=True))
                print(f"{job}: {name} repeats {same} of the {len(expected)} answers of the best `generate`", flush=True)

    longest, pinned = 2 * args.prompt + args.new, Pinned(path=adapter, digest="adapter")
    ours()
    if args.in_4_bits:
        shortcuts._DENSE_SHARE = 0
        ours()
    for job in args.jobs if args.continuous else ():
        try:
            seconds = sum(continuous_seconds(engine, *jobs[job], args.new) for engine in arms)
            print(f"{job}: continuous batching {seconds:.2f} s", flush=True)
        except Exception as error:
            print(f"{job}: continuous batching does not run: {type(error).__name__}: {str(error)[:200]}")


if __name__ == "__main__":
    main()
