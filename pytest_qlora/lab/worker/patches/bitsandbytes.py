"""Patches of bitsandbytes. This module must not import it, because `qlora check` runs without it."""

from typing import Any


def disable_cpu_repacking(model: Any) -> None:
    """Keep the model's 4-bit layers from repacking their weights, for as long as the model lives.

    On a CPU with AVX512-BF16, the first evaluation would repack them in place, and later training or merging would read
    wrong values: https://github.com/bitsandbytes-foundation/bitsandbytes/issues/2078
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
