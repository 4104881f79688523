"""Real PEFT adapters of every supported kind, on tiny random models of several architectures."""

import json
import warnings

from tests.support import tiny

_SHAPE = {"vocab_size": 35, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_LLAMA = _SHAPE | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Each value holds the config's settings, the names of two linear layers, and the name of the input embedding.
ARCHITECTURES = {
    "llama": (_LLAMA, "q_proj", "v_proj", "embed_tokens"),
    "qwen3": (_LLAMA | {"tie_word_embeddings": True, "head_dim": 16}, "q_proj", "v_proj", "embed_tokens"),
    "phi3": (_LLAMA, "qkv_proj", "o_proj", "embed_tokens"),
    "gpt2": (_SHAPE | {"n_embd": 64, "n_layer": 2, "n_head": 4}, "c_attn", "c_fc", "wte"),
    "qwen3_moe": (
        _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
        "q_proj",
        "v_proj",
        "embed_tokens",
    ),
}


def settings_of(architecture):
    """Return the LoraConfig settings of each kind of adapter, by the kind's name."""
    _, first, second, embedding = ARCHITECTURES[architecture]
    return {
        "plain": {},
        "all-linear": {"target_modules": "all-linear"},
        "dora": {"use_dora": True},
        "rslora": {"use_rslora": True},
        "patterns": {"rank_pattern": {first: 2}, "alpha_pattern": {second: 32}},
        "regex": {"target_modules": rf".*\.({first}|{second})"},
        "layers": {"layers_to_transform": [1]},
        "saved": {"modules_to_save": ["lm_head", embedding]},
        "tokens": {"trainable_token_indices": [3, 4]},
        "head": {"target_modules": [first, "lm_head"]},
        "embedding": {"target_modules": [first, embedding]},
        "pissa": {"init_lora_weights": "pissa"},
        "loftq": {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
    }


KINDS = list(settings_of("llama"))


def save_base(architecture, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **ARCHITECTURES[architecture][0])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def tuned(base, architecture="llama", *, grow=0, size=0.05, **settings):
    """Return the base with an adapter whose trainable weights all have noise added, as if it had been trained.

    `grow` adds that many tokens to the vocabulary, and `size` is the standard deviation of the noise.
    """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow, mean_resizing=False)
    defaults = {
        "r": 4,
        "lora_alpha": 8,
        "task_type": "CAUSAL_LM",
        "target_modules": list(ARCHITECTURES[architecture][1:3]),
    }
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**defaults | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
    return model.eval()


def save(model, folder, tokenizer=None, **options):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder, **options)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_config(folder, **changes):
    edit_json(folder / "adapter_config.json", **changes)


def edit_tensors(folder, change, name="adapter_model.safetensors"):
    from safetensors.torch import load_file, save_file

    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    save_file(change(tensors), folder / name, metadata={"format": "pt"})
