"""Tiny models of real architectures."""

from tests.support import families, tiny

_SIZE = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": None,
    "initializer_range": 0.1,
}
_LLAMA_LIKE = {"intermediate_size": 128, "num_key_value_heads": 2}
_EXTRA = {
    "gpt2": {},
    "gemma": _LLAMA_LIKE | {"head_dim": 16},
    "gemma2": _LLAMA_LIKE | {"head_dim": 16},
    "qwen3": _LLAMA_LIKE | {"head_dim": 16},
    "qwen3_moe": _LLAMA_LIKE
    | {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def _random_model(architecture, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **_SIZE | _EXTRA.get(architecture, _LLAMA_LIKE) | changes)
    return AutoModelForCausalLM.from_config(config)


def save_random_model(architecture, folder, **changes):
    _random_model(architecture, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def save_taught_model(architecture, folder):
    """Save a model of this architecture that is trained on the same skills as the model of tiny.py."""
    tiny.teach(_random_model(architecture, initializer_range=0.02, tie_word_embeddings=False), folder)
    return folder


def save_random_family(name, folder, **sizes):
    """Save a random model of the family's class, with any vision tower. `sizes` override the text model's config."""
    import torch
    import transformers

    torch.manual_seed(0)
    family = families.FAMILIES[name]
    kind, text = getattr(transformers, family.architecture), families._TEXT | family.text | sizes
    text |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    settings = {"text_config": text, "vision_config": family.vision, **family.whole} if family.vision else text
    kind(kind.config_class(**settings)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
