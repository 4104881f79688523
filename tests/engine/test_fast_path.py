"""In float32, the fast path generates the same tokens as plain `generate`."""

import random

import psutil
import pytest

from pytest_qlora.core.integrity import Pinned
from pytest_qlora.lab.jobs import ModelSpec
from tests.support.shapes import save_random_family, save_random_model

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}
WINDOWS = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PER_LAYER = {"global_head_dim": 16, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 64}
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOWS["layer_types"] * 2}
ARCHITECTURES = {
    **{name: {} for name in ("llama", "gemma", "gpt2", "granite", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")},
    "mistral": {"sliding_window": 4},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS | PER_LAYER | SHARED_KEYS,
    "olmo3": WINDOWS,
    "gpt_oss": WINDOWS | EXPERTS,
    "mixtral": EXPERTS,
    "qwen3_moe": {},
    "bitnet": {},  # Its SwiGLU block has Llama's names, and a norm inside.
}
HYBRID = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}


def engines(folder, architecture, quantization=NF4, lora=(), **changes):
    return engines_on(save_random_model(architecture, folder / "base", **changes), folder, quantization, lora)


def engines_on(base, folder, quantization=NF4, lora=()):
    import torch
    from peft import LoraConfig, get_peft_model

    from pytest_qlora.engine.worker.engine import Engine
    from pytest_qlora.lab.worker.load import load_base

    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = ModelSpec(folder=Pinned(path=base, digest=""), device=device, dtype="float32", quantization=quantization)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **dict(lora))
    get_peft_model(load_base(spec), config).save_pretrained(folder / "adapter")
    return Engine(spec, folder / "adapter"), Engine(spec, folder / "adapter", fast=True)


def assert_alike(plain, fast):
    """Compare the engines on rows of mixed lengths with a common prefix. Two are equal, and some stop early."""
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


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_on_the_fast_path(tmp_path, architecture):
    plain, fast = engines(tmp_path, architecture, **ARCHITECTURES[architecture])
    assert_alike(plain, fast)
    assert fast.path_for(24) == "fast, dequantized"


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3"])
def test_the_text_side_of_a_multimodal_class(tmp_path, family):
    plain, fast = engines_on(save_random_family(family, tmp_path / "base"), tmp_path)
    assert type(fast.model.get_base_model()).__name__.endswith("ForConditionalGeneration")
    assert_alike(plain, fast)
    assert fast.path_for(24) == "fast, dequantized"


@pytest.mark.parametrize("lora", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_dora_and_lora_bias_run_on_the_fast_path(tmp_path, lora):
    plain, fast = engines(tmp_path, "llama", lora=lora, attention_bias=True, mlp_bias=True)
    assert_alike(plain, fast)
    assert fast.path_for(24) == "fast, dequantized"


def test_a_layer_that_mixes_tokens_is_found_whatever_the_config_says(tmp_path):
    from pytest_qlora.engine.worker.fast.support import obstacle_in_the_base

    base = engines(tmp_path, "lfm2", **HYBRID)[0].model.get_base_model()
    assert obstacle_in_the_base(base) == "its conv layers"
    base.config.layer_types = ["full_attention"] * 2
    assert obstacle_in_the_base(base) == "layers that mix tokens outside attention"


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [(lambda logits: logits + 5, None), (lambda logits: logits.roll(1, -1), "logits that differ on the fast path")],
    ids=["all alike", "in another order"],
)
def test_the_trial_ignores_differences_that_change_no_probability(tmp_path, change, obstacle):
    from pytest_qlora.engine.worker.fast.support import obstacle_in_the_base

    base = engines(tmp_path, "llama")[0].model.get_base_model()
    base.lm_head.register_forward_hook(
        lambda _, __, logits: change(logits) if base.config._attn_implementation == "qlora" else logits
    )
    assert obstacle_in_the_base(base) == obstacle


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_plain_generate_skips_finished_rows(tmp_path, family):
    plain, fast = engines_on(save_random_family(family, tmp_path / "base"), tmp_path)
    rows = []
    fast.model.get_input_embeddings().register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    assert_alike(plain, fast)
    assert fast.path_for(24).startswith("generate, because of its")
    assert rows[0] == 25 > rows[11]


def test_a_fused_norm_is_taken_only_where_it_agrees():
    import torch
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    from pytest_qlora.engine.worker.fast.pointwise import fused_norm

    class CentredRMSNorm(LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x - x.mean(dim=-1, keepdim=True))

    torch.manual_seed(0)
    for kind in (LlamaRMSNorm, Gemma3RMSNorm):
        norm, x = kind(64), torch.randn(3, 64)
        norm.weight.data.normal_()
        torch.testing.assert_close(fused_norm(norm)(x), norm(x))
    assert fused_norm(CentredRMSNorm(64)) is None


def test_the_faster_bucketize_matches_torch():
    import torch

    from pytest_qlora.lab.worker.patches.torch import bucketize

    torch.manual_seed(0)
    bounds = torch.randn(15).sort().values
    values = torch.cat([torch.randn(70_000), bounds, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    assert torch.equal(bucketize(values, bounds, out_int32=True), torch.bucketize(values, bounds, out_int32=True))


def test_training_on_copies_gives_the_same_loss_and_gradients(tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model

    from pytest_qlora.lab.worker.cpu import can_pack, dequantize_once
    from pytest_qlora.lab.worker.load import load_base

    base = Pinned(path=save_random_model("llama", tmp_path, intermediate_size=1024, mlp_bias=True), digest="")
    spec = ModelSpec(folder=base, device="cpu", dtype="float32", quantization=NF4)
    model = get_peft_model(
        load_base(spec), LoraConfig(target_modules="all-linear", init_lora_weights=False, bias="all")
    )
    tokens, trained = torch.arange(3, 27).view(2, -1), [p for p in model.parameters() if p.requires_grad]

    def step():
        loss = model(input_ids=tokens, labels=tokens).loss
        return [loss, *torch.autograd.grad(loss, trained)]

    expected = step()
    dequantize_once(model)
    assert sum("forward" in vars(module) for module in model.modules()) == 6 * can_pack(torch.empty(0))
    torch.testing.assert_close(step(), expected, atol=1e-4, rtol=1e-3)


def test_a_batch_that_takes_several_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_qlora.engine.worker.fast.runner._CPU_PASS_TOKENS", 20)
    assert_alike(*engines(tmp_path, "qwen2"))


def test_attention_without_embedding_bag_as_on_a_gpu_or_in_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_qlora.engine.worker.fast.attention.uses_embedding_bag", lambda _: False)
    assert_alike(*engines(tmp_path, "llama"))


@pytest.mark.parametrize(("used", "group", "scale"), [(3, 3, None), (11, 1, 0.5), (16, 7, None)])
def test_attention_with_embedding_bag_matches_torch_and_keeps_a_nan_in_its_row(used, group, scale):
    import torch

    from pytest_qlora.engine.worker.fast.attention import attend_with_embedding_bag

    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, group, 8), torch.randn(3, 2, 8, 16).mT, torch.randn(3, 2, 16, 8)
    mask = torch.zeros(3, 1, 1, used)
    mask[0, ..., 2:] = -torch.inf
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries, keys[:, :, :used], values[:, :, :used], attn_mask=mask, scale=scale
    )
    keys[1, :, 0] = torch.nan
    found = attend_with_embedding_bag(queries, keys, values, mask, scale)
    assert found[1].isnan().all()
    torch.testing.assert_close(found[::2], expected[::2])


def test_batches_on_a_cpu_fit_the_hosts_memory(tmp_path):
    plain, fast = engines(tmp_path, "llama")
    if fast.model.device.type != "cpu":
        pytest.skip("a GPU says when it is full")
    cache_bytes = 2 * 2 * 32 * 4 * 10_000  # Keys and values, layers, their width, fp32, tokens.
    assert fast.rows_that_fit(10_000) == psutil.virtual_memory().total // 5 // cache_bytes
    assert 1 == fast.rows_that_fit(10**12) < plain.rows_that_fit(10_000) < fast.rows_that_fit(10_000)


def test_forced_answers_are_batched_to_fit_a_host_too(tmp_path, monkeypatch):
    from pytest_qlora.engine.worker.likelihoods import _log_probabilities

    _, engine = engines(tmp_path, "llama")
    if engine.model.device.type != "cpu":
        pytest.skip("a GPU says when it is full")
    three_rows = 3.5 * 2 * 2 * 32 * 4 * 20
    monkeypatch.setattr("pytest_qlora.engine.worker.engine._HOST_SHARE", three_rows / psutil.virtual_memory().total)
    sizes, forward = [], engine.answer_logits
    engine.answer_logits = lambda prompts, answers: sizes.append(len(prompts)) or forward(prompts, answers)
    assert len(list(_log_probabilities(engine, [([5] * 19, [6])] * 7, batch_size=128))) == 7
    assert sizes == [3, 3, 1]


@pytest.mark.parametrize("quantization", [None, NF4])
def test_the_fast_path_without_room_for_copies_of_the_weights(tmp_path, monkeypatch, quantization):
    monkeypatch.setattr("pytest_qlora.engine.worker.fast.shortcuts._DENSE_SHARE", 0)
    plain, fast = engines(tmp_path, "llama", quantization, {"use_rslora": True, "modules_to_save": ["norm"]})
    assert_alike(plain, fast)
    assert fast.path_for(24) == "fast"


def test_rows_past_the_length_at_which_rotary_positions_change_go_to_generate(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    _, fast = engines(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=20)
    assert fast.path_for(20) == "fast, dequantized"
    assert fast.path_for(21) == "generate for rows so long that their rotary positions change"
