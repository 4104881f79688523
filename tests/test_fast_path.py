"""The fast path against plain `generate`: the same tokens in fp32."""

import random

import psutil
import pytest

from pytest_qlora.core.jobs.job import ModelSpec, Pinned
from tests.support.shapes import save_random_model

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}
OTHERS = ("gemma", "gpt2", "granite", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")


def engines(folder, architecture, quantization=NF4, lora=(), **changes):
    import torch
    from peft import LoraConfig, get_peft_model

    from pytest_qlora.worker.engine import Engine
    from pytest_qlora.worker.load import load_base

    base = Pinned(path=save_random_model(architecture, folder / "base", **changes), digest="")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = ModelSpec(folder=base, device=device, dtype="float32", quantization=quantization)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **dict(lora))
    get_peft_model(load_base(spec), config).save_pretrained(folder / "adapter")
    return Engine(spec, folder / "adapter"), Engine(spec, folder / "adapter", fast=True)


def assert_alike(plain, fast):
    """On rows of mixed lengths that share a prefix, two of them equal, some of which stop early."""
    numbers = random.Random(0)
    prompts = [[5, 6, 7, *numbers.choices(range(3, 35), k=numbers.randrange(9))] for _ in range(24)]
    prompts.append(prompts[0])
    first = plain.generate(prompts, 12)
    for engine in (plain, fast):
        engine.stop_tokens = engine.model.generation_config.eos_token_id = [g.tokens[:5][-1] for g in first[:3]]
    expected = plain.extend(prompts, 12)
    outputs = [tokens for tokens, _ in expected]
    assert len(set(map(len, outputs))) > 1
    assert fast.extend(prompts, 12) == expected
    assert fast.extend(prompts[:1], 12) == expected[:1]
    assert fast.log_likelihoods(prompts, outputs) == pytest.approx(plain.log_likelihoods(prompts, outputs), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_every_listed_architecture(tmp_path, architecture):
    from pytest_qlora.worker.fast.support import ARCHITECTURES

    assert {"llama", *OTHERS} == set(ARCHITECTURES)
    plain, fast = engines(tmp_path, architecture)
    assert_alike(plain, fast)
    assert fast.path_for(24) == "fast, dequantized"


def test_a_batch_that_takes_several_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_qlora.worker.fast.runner._CPU_PASS_TOKENS", 20)
    assert_alike(*engines(tmp_path, "qwen2"))


def test_the_attention_of_a_gpu_and_of_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_qlora.worker.fast.attention.takes_bags", lambda _: False)
    assert_alike(*engines(tmp_path, "llama"))


@pytest.mark.parametrize(("used", "group", "scale"), [(3, 3, None), (11, 1, 0.5), (16, 7, None)])
def test_attention_by_bags_is_attention_and_keeps_a_nan_in_its_row(used, group, scale):
    import torch

    from pytest_qlora.worker.fast.bags import attend_by_bags

    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, group, 8), torch.randn(3, 2, 8, 16).mT, torch.randn(3, 2, 16, 8)
    mask = torch.zeros(3, 1, 1, used)
    mask[0, ..., 2:] = -torch.inf
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries, keys[:, :, :used], values[:, :, :used], attn_mask=mask, scale=scale
    )
    keys[1, :, 0] = torch.nan
    found = attend_by_bags(queries, keys, values, mask, scale)
    assert found[1].isnan().all()
    torch.testing.assert_close(found[::2], expected[::2])


def test_a_host_gets_batches_that_fit_it(tmp_path):
    plain, fast = engines(tmp_path, "llama")
    if fast.model.device.type != "cpu":
        pytest.skip("a GPU says when it is full")
    cache_bytes = 2 * 2 * 32 * 4 * 10_000  # Keys and values, layers, their width, fp32, tokens.
    assert fast.rows_that_fit(10_000) == psutil.virtual_memory().total // 5 // cache_bytes
    assert 1 == fast.rows_that_fit(10**12) < plain.rows_that_fit(10_000) < fast.rows_that_fit(10_000)


def test_forced_answers_are_batched_to_fit_a_host_too(tmp_path, monkeypatch):
    from pytest_qlora.worker.forced import _log_probabilities

    _, engine = engines(tmp_path, "llama")
    if engine.model.device.type != "cpu":
        pytest.skip("a GPU says when it is full")
    three_rows = 3.5 * 2 * 2 * 32 * 4 * 20
    monkeypatch.setattr("pytest_qlora.worker.engine._HOST_SHARE", three_rows / psutil.virtual_memory().total)
    sizes, forward = [], engine.answer_logits
    engine.answer_logits = lambda prompts, answers: sizes.append(len(prompts)) or forward(prompts, answers)
    assert len(list(_log_probabilities(engine, [([5] * 19, [6])] * 7, batch_size=128))) == 7
    assert sizes == [3, 3, 1]


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, NF4])
def test_weights_that_stay_as_they_are(tmp_path, monkeypatch, quantization):
    monkeypatch.setattr("pytest_qlora.worker.fast.linear._DENSE_SHARE", 0)
    plain, fast = engines(tmp_path, "llama", quantization, {"use_rslora": True, "modules_to_save": ["norm"]})
    assert_alike(plain, fast)
    assert fast.path_for(24) == "fast"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options", "why"),
    [
        ("gemma2", {}, "the gemma2 architecture"),
        ("llama", {"lora": {"use_dora": True}}, "other than plain LoRA"),
        ("mistral", {"sliding_window": 4}, "sliding window"),
    ],
)
def test_what_it_cannot_take_goes_to_generate_and_says_so(tmp_path, architecture, options, why):
    plain, fast = engines(tmp_path, architecture, **options)
    assert_alike(plain, fast)
    assert fast.path_for(24).startswith("generate")
    assert why in fast.path_for(24)
