"""The check on the quantized base."""

from pytest_qlora.checks.recording import check, refuse_negative
from pytest_qlora.core.evidence.inventory import Inventory
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.units import format_size
from pytest_qlora.core.verdict import Verdict, Violation

_ROWS = 12


@check
def explains_its_bytes(
    base: Inventory, *, within: float, quantized_share: float, upcast_at_most: int | None = None
) -> Verdict:
    """The walk of the live base explains its measured bytes, and it is quantized as the recipe declares.

    `quantized_share` is the least share of the weight matrices, embeddings apart, that must really be quantized.
    A trainer's upcasts only warn, unless `upcast_at_most` gives them a limit in bytes.
    """
    refuse_negative(within=within, quantized_share=quantized_share)
    explained, measured = sum(held.size_bytes for held in base.holdings), base.measured_bytes
    if measured <= 0:
        return Verdict(
            "nothing was measured", doubt=Violation(code="evidence.empty", message="the base holds no bytes")
        )
    error = (explained - measured) / measured
    account = f"{format_size(explained)} explain the {format_size(measured)} measured ({error:+.2%})"
    verdict = Verdict(account, details=_table(base), figures={"explained_bytes": explained, "measured_bytes": measured})

    def violate(code: str, message: str) -> None:
        verdict.violations.append(Violation(code=code, message=message))

    if abs(error) > within:
        violate("base.unexplained", f"only {account}; the limit is {within:.2%}")
    for key, declared in base.declared.items():
        if base.live.get(key, [declared]) != [declared]:
            violate(
                "base.not_as_declared", f"{key} is declared as {declared} and is {some_of(map(str, base.live[key]))}"
            )
    if base.quantized_parameters:
        verdict.summary += f"; {base.bits_per_quantized_parameter:.3f} bits a quantized parameter"
        left = sorted((held for held in base.holdings if held.role == "matrix"), key=lambda held: -held.size_bytes)
        share = base.quantized_parameters / (base.quantized_parameters + sum(held.elements for held in left))
        if share < quantized_share:
            experts = "; bitsandbytes cannot quantize fused experts" * ("expert" in left[0].name)
            stay = f"{left[0].name} stays in {left[0].dtype} ({format_size(left[0].size_bytes)})"
            violate("base.left_unquantized", f"only {share:.0%} of the weights are quantized: {stay}{experts}")
    if base.head_is_quantized:
        violate("base.head_quantized", 'a skip list replaces the default one; add "lm_head" to llm_int8_skip_modules')
    if base.repacked_modules:
        fix = "set support_avx512bf16_for_cpu = False on each Linear4bit before any forward"
        violate("base.repacked", f"{count(base.repacked_modules, 'module')} were rewritten for a CPU kernel; {fix}")
    if base.upcast_bytes:
        message = f"the trainer widens frozen weights to fp32, which adds {format_size(base.upcast_bytes)}"
        over = upcast_at_most is not None and base.upcast_bytes > upcast_at_most
        (verdict.violations if over else verdict.warnings).append(Violation(code="base.fp32_upcast", message=message))
    if base.device == "cuda" and base.live.get("bnb_4bit_compute_dtype") == ["float32"]:
        verdict.warnings.append(Violation(code="base.fp32_compute", message="4-bit layers compute in slow float32"))
    if base.declared.get("bnb_4bit_quant_type") == "fp4":
        message = 'the base is in FP4, which is the library\'s default; QLoRA uses bnb_4bit_quant_type = "nf4"'
        verdict.warnings.append(Violation(code="base.fp4", message=message))
    return verdict


def _table(base: Inventory) -> list[str]:
    holdings = sorted(base.holdings, key=lambda held: -held.size_bytes)
    lines = [f"{format_size(h.size_bytes):>10}  {h.kind:<15}{h.dtype:<9}{h.name}".rstrip() for h in holdings[:_ROWS]]
    if rest := holdings[_ROWS:]:
        lines.append(f"{format_size(sum(h.size_bytes for h in rest)):>10}  in {count(len(rest), 'smaller row')}")
    if base.workspace_bytes is not None:
        lines.append(f"{format_size(base.workspace_bytes):>10}  more while the largest quantized layer runs")
    return lines
