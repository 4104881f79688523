"""Widen a small real Llama and its adapter to about seven billion weights, without changing their answers.

    python benchmarks/widen.py SMALL_BASE SMALL_ADAPTER FOLDER

This gives a large model on which to time the gate. A model with random weights would not do: it never stops and fails
every starter, so the gate skips much of its work.

The residual stream, the attention heads and the hidden units are repeated, and each layer takes the mean of its
repeated inputs. Blocks of 64 weights stay whole, so NF4 rounds them as it does in the small model.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

STREAM, KEY_HEADS, UNITS = 6, 3, 13
"""How many times the residual stream, key heads and hidden units are repeated. Query heads follow the stream."""
SIDES = {
    "q_proj": ("heads", "stream"),
    "k_proj": ("key heads", "stream"),
    "v_proj": ("key heads", "stream"),
    "o_proj": ("stream", "heads"),
    "gate_proj": ("units", "stream"),
    "up_proj": ("units", "stream"),
    "down_proj": ("stream", "units"),
}
TIMES = {"stream": STREAM, "heads": STREAM, "key heads": KEY_HEADS, "units": UNITS}


def repeated(rows, side, head_size):
    if "heads" in side:
        return rows.unflatten(0, (-1, head_size)).repeat_interleave(TIMES[side], dim=0).flatten(end_dim=1)
    return torch.cat([rows] * TIMES[side])


def widened(name, small, head_size):
    wide = small.to("cuda" if torch.cuda.is_available() else "cpu").float()
    out, into = next((sides for layer, sides in SIDES.items() if layer in name), (None, "stream"))
    if wide.dim() == 1:
        wide = repeated(wide, "stream", head_size)
    else:
        if out and "lora_A" not in name:
            wide = repeated(wide, out, head_size)
        if "lora_B" not in name:
            wide = repeated(wide.T, into, head_size).T / (1 if "embed" in name else TIMES[into])
    return wide.to(small.dtype).contiguous()


def main(base, adapter, folder):
    config = json.loads((base / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for source, name in ((base, "base"), (adapter, "adapter")):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors", ".*", "qlora*"))
    times = {"hidden_size": STREAM, "num_attention_heads": STREAM, "num_key_value_heads": KEY_HEADS}
    config |= {key: config[key] * factor for key, factor in (times | {"intermediate_size": UNITS}).items()}
    (folder / "base" / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    weights = load_file(base / "model.safetensors")
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    weights = {name: widened(name, tensor, head_size) for name, tensor in weights.items()}
    save_torch_state_dict(weights, folder / "base", max_shard_size="4GB")
    lora = load_file(adapter / "adapter_model.safetensors")
    lora = {name: widened(name, tensor, head_size) for name, tensor in lora.items()}
    save_file(lora, folder / "adapter" / "adapter_model.safetensors", {"format": "pt"})
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings |= {"base_model_name_or_path": str(folder.absolute() / "base"), "revision": None}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    print(f"{sum(tensor.numel() for tensor in weights.values()) / 1e9:.2f} billion weights")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
