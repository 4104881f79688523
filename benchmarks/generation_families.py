"""Run benchmarks/generation.py on each model family, with random weights of the same size.

    python benchmarks/generation_families.py [--families a,b] [--width 1024] [--layers 8] [options of generation.py]

The families are those of tests/support/families.py, plus SmolLM3. A mixture-of-experts model has 16 experts.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import generation
from tests.support.families import FAMILIES, Family
from tests.support.shapes import save_random_family

FAMILIES["smollm3"] = Family("SmolLM3ForCausalLM", "", "")
USUAL = "llama,qwen3,smollm3,olmo3,gemma3,gemma4,mistral3,phi3,qwen3_moe,glm4_moe,gpt_oss,lfm2,qwen3_5"


def sizes_of(family, width, layers):
    own = FAMILIES[family].text
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64, "head_dim": 64}
    sizes |= {"intermediate_size": width * (1 if "num_local_experts" in own else 3), "initializer_range": 0.02}
    sizes |= {"vocab_size": 32 * width}
    others = {"global_head_dim": 64, "moe_intermediate_size": width, "vocab_size_per_layer_input": 32 * width}
    others |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16)
    others |= {"layer_types": own.get("layer_types", []) * (layers // 2)}
    return sizes | {key: value for key, value in others.items() if key in own}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", default=USUAL)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    args, options = parser.parse_known_args()
    for family in args.families.split(","):
        with tempfile.TemporaryDirectory() as folder:
            print(f"\n{family}", flush=True)
            save_random_family(family, folder, **sizes_of(family, args.width, args.layers))
            generation.main([folder, *options])


if __name__ == "__main__":
    main()
