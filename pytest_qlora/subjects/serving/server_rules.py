"""What each server refuses or misreads in an adapter. Each server's function names the source of its rules."""

import math
import re
from collections.abc import Callable, Iterator

from pytest_qlora.core.checking import check
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.data.adapter_files import base_changing_init, lora_rank, lora_scaling
from pytest_qlora.subjects.serving.evidence import Servable

__all__ = ["server_accepts"]

Rules = Iterator[tuple[str, str]]
"""The code and the message of each broken rule. The message follows the server's name."""

_EMBEDDING_AND_HEAD = ("embed_tokens", "lm_head")
_ALORA_KEY = "alora_invocation_tokens"
_LORA_VARIANT_KEYS = (_ALORA_KEY, "layer_replication", "use_bdlora", "use_qalora")
_PROMPT_METHODS = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING", "CPT")
_VLLM_WITHOUT_LORA = re.compile(
    r"GPT2LMHeadModel|DiffusionGemmaForBlockDiffusion"
    r"|(Bloom|Cohere2Moe|Dory|Dots3Note|Ergo|Falcon|Flint|Gemma3n|HrmText|KimiLinear|Mamba2|MiMoV2Flash|Zamba2|Zaya)"
    r"ForCausalLM"
    r"|(Cohere2Vision|Cosmos3Edge|Gemma3n|HYV4VL|LlavaOnevision|MiniMaxM3Sparse|MossTranscribeDiarize|Step3p7)"
    r"ForConditionalGeneration"
)
"""The transformers classes whose counterpart in vLLM's registry lacks SupportsLoRA."""
_VLLM_RETIRED = re.compile(
    r"(Bamba|Dbrx|Dots1|FalconMamba|Fuyu|Jamba|Mamba|MiniMax|Mpt|Persimmon|Phi4Multimodal)ForCausalLM"
    r"|(AyaVision|Chameleon|Mllama)ForConditionalGeneration"
)


@check
def server_accepts(servable: Servable) -> Verdict:
    """Check that the recipe's server would load the whole adapter and scale it as PEFT does. No server is run."""
    name = f"{servable.server} {servable.version}"
    found = [*_misstated_ranks(servable), *_RULES[servable.server](servable)]
    rank = max(servable.ranks.values(), default=0)
    verdict = Verdict(
        f"{name} accepts this adapter: {count(len(servable.ranks), 'module')} of rank up to {rank}",
        [Violation(code=f"serving.{code}", message=f"{name} {message}") for code, message in found],
        figures={"server": servable.server, "version": servable.version, "rank": rank},
    )
    if found and not servable.config.get(_ALORA_KEY) and not _VLLM_RETIRED.fullmatch(servable.architecture or ""):
        verdict.details.append("a merged model has none of these limits: serve that, with serving.merged = true")
    if not (servable.ranks or servable.other_tensors):
        verdict.doubt = Violation(code="evidence.empty", message="the adapter has no tensors")
    return verdict


def _plain_modules(adapter: Servable) -> dict[str, int]:
    """Return each module's rank. Fused experts are left out, because their tensors stack the ranks of all experts."""
    fused = bool(adapter.config.get("target_parameters"))
    return {name: rank for name, rank in adapter.ranks.items() if not (fused and ".experts" in name)}


def _misstated_ranks(adapter: Servable) -> Rules:
    stated = {name: lora_rank(adapter.config, name) for name in adapter.ranks}
    plain = _plain_modules(adapter)
    wrong = [
        name
        for name, rank in adapter.ranks.items()
        if (rank != stated[name] if name in plain else not adapter.config.get("rank_pattern") and rank % stated[name])
    ]
    if wrong and adapter.config.get("peft_type") == "LORA":
        sizes = f"{wrong[0]} has rank {adapter.ranks[wrong[0]]} where the config says {stated[wrong[0]]}"
        yield "scale", f"cannot scale {count(len(wrong), 'module')} as the config intends: {sizes}"


def _only_plain_lora(adapter: Servable, verb: str, keeps: Callable[[str], bool], *, activates: bool = False) -> Rules:
    """Yield the rules that vLLM and llama.cpp share, since both support only plain LoRA.

    `verb` says what the server does with an unsupported setting. `keeps` says whether it accepts a tensor that is not
    an A or a B, and `activates` whether it supports aLoRA.
    """
    config = adapter.config
    if config.get("peft_type") != "LORA":
        yield "unsupported", f"loads only LoRA, not {config.get('peft_type')}"
        return
    if config.get("use_dora"):
        yield "dora", "refuses DoRA"
    if (init := base_changing_init(config)) is not None:
        yield (
            "residual_base",
            f'{verb} init_lora_weights = "{init}", which needs a changed base; convert it to plain LoRA',
        )
    if used := [key for key in _LORA_VARIANT_KEYS if config.get(key) and not (activates and key == _ALORA_KEY)]:
        yield "unsupported", f"{verb} {some_of(used)}"
    whole = [key for key in adapter.other_tensors if "lora_magnitude_vector" not in key and not keeps(key)]
    if whole:
        yield "saved_modules", f"refuses saved modules, biases and trainable tokens: {some_of(whole, 2)}"
    if adapter.resized_vocabulary:
        yield "vocabulary", "cannot resize the base's vocabulary"


def _class_mismatch(adapter: Servable) -> Rules:
    """Report keys that were saved from the text-only class of a multimodal base.

    https://github.com/vllm-project/vllm/issues/34186
    """
    if adapter.classes:
        fitting, own = adapter.classes
        fix = "train on that class, or rename the keys to have language_model in them as that class does"
        yield "unbound", f"loads the base as {own}, where keys that were saved from a {fitting} bind to nothing; {fix}"


def _vllm(adapter: Servable) -> Rules:
    """Rules from vllm/lora/{peft_helper,lora_model,utils}.py, config/lora.py and model_executor/models/registry.py."""
    config, architecture = adapter.config, adapter.architecture or ""
    if _VLLM_WITHOUT_LORA.fullmatch(architecture):
        yield "architecture", f"has no LoRA for a {architecture}"
    elif _VLLM_RETIRED.fullmatch(architecture):
        yield "architecture", f"no longer runs a {architecture}"
    yield from _class_mismatch(adapter)
    ignored = tuple(f"{end}.base_layer.weight" for end in _EMBEDDING_AND_HEAD)
    yield from _only_plain_lora(
        adapter, "refuses", lambda key: key.endswith(ignored) or key.split(".")[0] in ("score", "classifier")
    )
    if config.get("bias", "none") != "none":
        yield "unsupported", f'refuses bias = "{config["bias"]}"'
    if (rank := max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()])) > adapter.max_lora_rank:
        fix = "raise --max-lora-rank on the server, and serving.max_lora_rank here"
        yield "rank", f"refuses rank {rank}, above max_lora_rank = {adapter.max_lora_rank}; {fix}"
    ends = [name for name in adapter.ranks if name.endswith(_EMBEDDING_AND_HEAD)]
    if ends and not adapter.enable_embedding_modules:
        yield "lm_head", f"skips the update to {some_of(ends)} unless enable_embedding_modules is set"


def _llama_cpp(adapter: Servable) -> Rules:
    """Rules from convert_lora_to_gguf.py and src/llama-adapter.h.

    The converter stores only `lora_alpha`, and the server divides that by the rank.
    """
    config = adapter.config
    yield from _only_plain_lora(
        adapter, "ignores", lambda key: key.endswith(".base_layer.weight"), activates=adapter.rules > 1
    )
    if adapter.tied_embeddings and any(name.endswith("lm_head") for name in adapter.ranks):
        yield "lm_head", "cannot convert an update to an lm_head that is tied to the embedding"
    if config.get("target_parameters"):
        yield "unsupported", "cannot convert updates to fused parameters (target_parameters)"
    alpha = config.get("lora_alpha", 8)
    for name, rank in _plain_modules(adapter).items():
        if rank == lora_rank(config, name) and not math.isclose(alpha / rank, meant := lora_scaling(config, name)):
            yield "scale", f"ignores rsLoRA and alpha_pattern: it scales {name} by {alpha / rank:.3g}, not {meant:.3g}"
            return


def _transformers(adapter: Servable) -> Rules:
    """Rules from transformers/cli/serving and transformers/integrations/peft.py, which lets PEFT build the layers."""
    yield from _class_mismatch(adapter)
    if (method := adapter.config.get("peft_type")) in _PROMPT_METHODS:
        yield "unsupported", f"cannot inject {method}"
    if adapter.config.get(_ALORA_KEY) and adapter.rules > 1:  # Only PeftModel searches for the invocation tokens.
        yield "unsupported", "never activates an aLoRA, and answers as the base; load it with PeftModel instead"
    if adapter.config.get("use_dora"):  # transformers does not map the name under which PEFT saves the magnitudes.
        yield "dora", "loads DoRA without its magnitudes and raises no error; load it with PeftModel instead"
    if adapter.resized_vocabulary:
        yield "vocabulary", "cannot resize the base's vocabulary"


_RULES: dict[str, Callable[[Servable], Rules]] = {
    "peft": lambda adapter: iter(()),  # PEFT defines the format, so it accepts everything.
    "vllm": _vllm,
    "llama.cpp": _llama_cpp,
    "transformers": _transformers,
}
