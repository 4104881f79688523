"""Runs a small 4-bit matmul and a tiny model, to find out whether the training libraries work on this machine."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_qlora.lab.evidence import MachineJob
from pytest_qlora.lab.worker import private_names
from pytest_qlora.lab.worker.describe import machine
from pytest_qlora.subjects.environment.evidence import Stack, StackJob, Trial

_NF4_ERROR = 0.15
"""The largest relative error that is accepted. NF4 gives about 9%, and a wrong binary gives zeros or noise."""


def try_the_stack(job: StackJob) -> Stack:
    here = machine(MachineJob())
    cuda = here.kind == "cuda"
    dtype = getattr(torch, job.dtype or ("float32" if not cuda else "bfloat16" if here.bf16 else "float16"))
    attention = job.attention or "sdpa"
    built_for = torch.cuda.get_arch_list() if cuda else []
    return Stack(
        device=here.name,
        cuda=torch.version.cuda,
        capability=torch.cuda.get_device_capability() if cuda else None,
        bf16=here.bf16 and cuda,
        matmul=_trial("4-bit matmul", lambda: _try_matmul(here.kind, dtype)),
        attention=_trial(attention, lambda: _try_attention(attention, here.kind, dtype)),
        sdpa_backends=_sdpa_backends(here.kind, dtype),
        oldest_capability=min((divmod(int(n), 10) for n in re.findall(r"\d+", " ".join(built_for))), default=None),
        missing_names=private_names.missing(),
    )


def _trial(name: str, action: Callable[[], None]) -> Trial:
    try:
        action()
    except Exception as error:
        return Trial(name=name, error=" ".join(f"{type(error).__name__}: {error}".split())[:300])
    return Trial(name=name)


def _try_matmul(device: str, dtype: Any) -> None:
    import bitsandbytes

    torch.manual_seed(0)
    weight, inputs = torch.randn(256, 256, device=device, dtype=dtype), torch.randn(8, 256, device=device, dtype=dtype)
    packed, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    exact = (inputs @ weight.T).float()
    error = (bitsandbytes.matmul_4bit(inputs, packed.t(), quant_state=state).float() - exact).norm() / exact.norm()
    if not error < _NF4_ERROR:
        raise ArithmeticError(f"the product is {error:.0%} off")


def _try_attention(implementation: str, device: str, dtype: Any) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=dtype).to(device)
    tokens = torch.arange(16, device=device)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()


def _sdpa_backends(device: str, dtype: Any) -> list[str]:
    """Return the names of the SDPA back ends that run on this device."""
    heads, working = torch.ones(1, 2, 16, 64, device=device, dtype=dtype), []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            working.append(backend.name.removesuffix("_ATTENTION").lower())
    return [*working, "math"]
