"""The checks on the ledger, the loaded base, the shapes of batches and a paged optimizer."""

import math
from typing import get_args

import numpy as np

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.text import count, some_of, table_lines
from pytest_qlora.core.units import MiB, format_duration, format_size
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.subjects.memory.evidence import Inventory, MemoryTrace, Paging, Phase, PhasePeak, Shapes, Timing

__all__ = ["explains_its_bytes", "leaves_reserve", "pages_within_budget", "wastes_little"]

_NOTICEABLE_BYTES = 64 * MiB
_FRAGMENTED_BYTES, _FRAGMENTED_SHARE = 512 * MiB, 0.08
_HOLDINGS_SHOWN = 12
_MUCH_LARGER = 1.5
MIN_TIMED_STEPS = 100
"""With fewer steps than this, the 99th percentile is just the slowest step."""


@check
def leaves_reserve(memory: MemoryTrace, *, reserve: int) -> Verdict:
    """Check that training leaves `reserve` bytes of the target free in every phase, at the worst shape."""
    refuse_negative(reserve=reserve)
    died, capacity = memory.out_of_memory, memory.capacity_bytes
    gap = _what_was_not_measured(memory)
    if gap and not died:
        return Verdict(
            gap, [Violation(code="reserve.window", message=f"{gap}, so it does not show what training needs")]
        )

    peak, used, at_least = _neediest_phase(memory, whole=gap is None)
    overage = used + reserve - capacity
    need = f"{peak} needs {at_least}{format_size(used)} of {format_size(capacity)} on {memory.target}"
    verdict = Verdict(
        f"{need}, leaving {format_size(capacity - used)} for a reserve of {format_size(reserve)}",
        details=[*_phase_table(memory), *_pace_lines(memory)],
        warnings=_fragmentation_warnings(memory),
        figures={"peak_bytes": used, "capacity_bytes": capacity, "overage_bytes": max(0, overage)},
    )
    if overage > 0 or died:
        over = f"{at_least}{format_size(overage)} over ({overage:,} bytes); " * (overage > 0)
        message = f"{over}{need}, plus a reserve of {format_size(reserve)}"
        verdict.violations.append(Violation(code="reserve.overage", message=message))
        if died:
            asked = f", asking for {format_size(died.requested_bytes)}" * (died.requested_bytes > 0)
            verdict.details.insert(0, f"At the target's capacity it ran out of memory in {died.during}{asked}.")
        if memory.evaluation_keeps_logits and peak.phase == "evaluation":
            fix = "give the trainer preprocess_logits_for_metrics"
            cause = f"the metrics function makes evaluation keep the logits of every row; {fix}"
            verdict.violations.append(Violation(code="reserve.eval_logits", message=cause))
        verdict.details.append("`qlora plan` lists the changes that would make it fit.")
    if memory.other_processes_bytes > _NOTICEABLE_BYTES:
        held = f"other processes held {format_size(memory.other_processes_bytes)} of {memory.device}"
        verdict.warnings.append(Violation(code="reserve.shared_device", message=f"{held}; that is not counted here"))
    return verdict


def _what_was_not_measured(memory: MemoryTrace) -> str | None:
    """Say which phase or shape the ledger lacks, or return None if it is complete."""
    measured = {peak.phase for peak in memory.peaks if peak.allocated_bytes > 0}
    if missing := [phase for phase in get_args(Phase) if phase not in measured and phase not in ("attach", "merge")]:
        return f"the ledger has no measurement of {', '.join(missing)}"
    trained = [peak.shape for peak in memory.peaks if peak.phase == "backward" and peak.shape]
    if max((shape.tokens for shape in trained), default=0) < memory.worst_shape.tokens:
        return f"no measured step was as large as the worst shape, {memory.worst_shape}"
    return None


def _neediest_phase(memory: MemoryTrace, *, whole: bool) -> tuple[PhasePeak, int, str]:
    """Return the phase that needs most, its bytes, and "at least " if running out of memory hid the true peak."""
    died = memory.out_of_memory
    if not died or (whole and died.during.phase != "merge"):
        # Reserved memory never shrinks, so the phase that allocated most is the one that made it grow.
        return max(memory.peaks, key=lambda p: (p.allocated_bytes, p.used_bytes)), memory.peak.used_bytes, ""
    return died.during, died.during.used_bytes + died.requested_bytes, "at least "


def _phase_table(memory: MemoryTrace) -> list[str]:
    predicted = {(peak.phase, peak.step): peak for peak in memory.predicted}
    size_headers = ["allocated", "reserved", "outside", "host"]
    size_headers += ["predicted allocated", "predicted reserved"] * bool(predicted)
    rows = []
    for peak in memory.peaks:
        if peak.step != "warm-up":
            shape = f"{peak.shape.rows} x {peak.shape.length}" if peak.shape else ""
            sizes = [peak.allocated_bytes, peak.reserved_bytes, peak.outside_bytes, peak.host_bytes]
            if prediction := predicted.get((peak.phase, peak.step)):
                sizes += [prediction.allocated_bytes, prediction.reserved_bytes]
            blanks = [""] * (len(size_headers) - len(sizes))
            rows.append([peak.phase, peak.step or "", shape, *map(format_size, sizes), *blanks])
    return table_lines(rows, ["phase", "step", "batch", *size_headers], align="<<<" + ">" * len(size_headers))


def _pace_lines(memory: MemoryTrace) -> list[str]:
    if (pace := memory.pace) is None:
        return []
    line = f"{pace.tokens_per_second:,.0f} tokens a second on {memory.device}, from one warm step"
    if pace.total_steps:
        line += (
            f"; the run's {pace.total_steps:,} steps take about {format_duration(pace.total_steps * pace.step_seconds)}"
        )
    return [line]


def _fragmentation_warnings(memory: MemoryTrace) -> list[Violation]:
    reserved = max((peak.reserved_bytes for peak in memory.peaks), default=0)
    unused = reserved - max((peak.allocated_bytes for peak in memory.peaks), default=0)
    if unused <= max(_FRAGMENTED_BYTES, _FRAGMENTED_SHARE * reserved):
        return []
    message = f"{format_size(unused)} more are reserved than ever allocated; try [target] expandable_segments = true"
    return [Violation(code="reserve.fragmentation", message=message)]


@check
def explains_its_bytes(
    base: Inventory, *, within: float, quantized_share: float, upcast_at_most: int | None = None
) -> Verdict:
    """Check that the base's tensors add up to its measured bytes, and that it is quantized as the recipe declares.

    `within` is the allowed relative error. `quantized_share` is the least share of the weight matrices, not counting
    embeddings, that must really be quantized. If the trainer casts frozen weights to a wider dtype, that is only a
    warning, unless it adds more than `upcast_at_most` bytes.
    """
    refuse_negative(within=within, quantized_share=quantized_share)
    explained, measured = sum(held.size_bytes for held in base.holdings), base.measured_bytes
    if measured <= 0:
        return Verdict(
            "nothing was measured", doubt=Violation(code="evidence.empty", message="the base holds no bytes")
        )
    error = (explained - measured) / measured
    account = f"{format_size(explained)} explain the {format_size(measured)} measured ({error:+.2%})"
    verdict = Verdict(
        account, details=_holding_table(base), figures={"explained_bytes": explained, "measured_bytes": measured}
    )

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
        fix = 'add "lm_head" to llm_int8_skip_modules'
        violate("base.head_quantized", f"the output head is quantized, because a skip list replaces the default; {fix}")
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


def _holding_table(base: Inventory) -> list[str]:
    holdings = sorted(base.holdings, key=lambda held: -held.size_bytes)
    rows = [[format_size(held.size_bytes), held.kind, held.dtype, held.name] for held in holdings[:_HOLDINGS_SHOWN]]
    if rest := holdings[_HOLDINGS_SHOWN:]:
        rows.append([format_size(sum(held.size_bytes for held in rest)), "other", "", count(len(rest), "smaller row")])
    if base.workspace_bytes is not None:
        rows.append([format_size(base.workspace_bytes), "workspace", "", "only while the largest quantized layer runs"])
    return table_lines(rows, align=">")


@check
def wastes_little(shapes: Shapes, *, padding_at_most: float, truncated_at_most: float) -> Verdict:
    """Check the share of padding tokens and the share of truncated rows, over one epoch of real batches."""
    refuse_negative(padding_at_most=padding_at_most, truncated_at_most=truncated_at_most)
    if not shapes.rows or not shapes.real_tokens:
        return Verdict("there are no batches", doubt=Violation(code="evidence.empty", message="there are no batches"))
    padding, truncated = shapes.padding_ratio, shapes.truncated_rows / shapes.rows
    worst = f"the worst batch is {shapes.worst_batch}, number {shapes.worst_batch_index + 1:,} of {shapes.batches:,}"
    verdict = Verdict(
        f"{padding:.1%} of tokens are padding and {truncated:.1%} of rows are truncated; {worst}",
        details=_shape_table(shapes),
        figures={"padding_ratio": padding, "truncated_ratio": truncated},
    )
    if padding > padding_at_most:
        message = f"{padding:.1%} of tokens are padding, and the limit is {padding_at_most:.1%}"
        verdict.violations.append(Violation(code="shapes.padding", message=message))
        verdict.details.insert(0, _padding_remedies(shapes))
    if truncated > truncated_at_most:
        cut = f"{truncated:.1%} of rows ({shapes.truncated_rows:,}) are longer than max_length = {shapes.max_length}"
        verdict.violations.append(
            Violation(code="shapes.truncated", message=f"{cut}; the limit is {truncated_at_most:.1%}")
        )
    if shapes.worst_batch.tokens > _MUCH_LARGER * shapes.largest_early_tokens:
        early = f"a brief run sees no batch over {shapes.largest_early_tokens:,} tokens"
        message = f"{worst}, but {early}; judge memory by the ledger, not by a brief run"
        verdict.warnings.append(Violation(code="shapes.late_long_batch", message=message))
    if shapes.alignment_tokens > shapes.real_tokens / 2:
        message = f"the trainer pads by {shapes.alignment_tokens:,} more tokens for its kernels; set pad_to_multiple_of"
        verdict.warnings.append(Violation(code="shapes.alignment", message=message))
    return verdict


def _padding_remedies(shapes: Shapes) -> str:
    """Say how much memory each way of cutting padding would free, next to what halving the rank would."""
    cost = {cost.name: cost.activation_bytes for cost in shapes.costs}
    typical = cost.get("typical batch")
    grouped = shapes.grouped_padding_tokens / (shapes.real_tokens + shapes.grouped_padding_tokens)
    ways = {
        "grouped by length": f'train_sampling_strategy = "group_by_length" ({grouped:.0%} padding)',
        "packed": "packing",
    }
    frees = [
        f"{way} would free {format_size(max(0, typical - other))}"
        for name, way in ways.items()
        if typical is not None and (other := cost.get(name)) is not None
    ]
    rank = f"halving the rank would free {format_size(shapes.trainable_state_bytes / 2)}"
    return f"In a typical step, {'; '.join([*frees, rank])}."


def _shape_table(shapes: Shapes) -> list[str]:
    lines = ["rows by length: " + ", ".join(f"{rows:,} up to {length}" for length, rows in shapes.buckets.items())]
    rows = []
    for cost in shapes.costs:
        if (size := cost.activation_bytes) is None:
            rows.append([cost.name, str(cost.shape), "out of memory", ""])
        else:
            per_token = format_size(size / cost.shape.tokens)
            rows.append([cost.name, str(cost.shape), format_size(size), f"{per_token} a token"])
    lines += table_lines(rows, align="<>>>")
    if not shapes.checkpoints:
        return [*lines, "no activation checkpoints"]
    span = f"{shapes.checkpoints[0]} to {shapes.checkpoints[-1]}"
    kept = format_size(shapes.checkpoint_bytes_per_token)
    return [*lines, f"{count(len(shapes.checkpoints), 'checkpoint')}, at the inputs of {span}, keep {kept} a token"]


@check
def pages_within_budget(paging: Paging, *, p95_slower_by: float, must_be_needed: bool = False) -> Verdict:
    """Check that paging slows the 95th-percentile step by at most `p95_slower_by`, where 0.25 means 25%.

    If the run also fits without paging, that is a warning, or a violation with `must_be_needed`.
    """
    refuse_negative(p95_slower_by=p95_slower_by)
    timed = min(sum(0 < s < math.inf for s in side.step_seconds) for side in (paging.paged, paging.twin))
    if timed < max(MIN_TIMED_STEPS, len(paging.paged.step_seconds), len(paging.twin.step_seconds)):
        message = f"{timed} steps were timed and {MIN_TIMED_STEPS} are needed to judge the speed of paging"
        return Verdict(message, [Violation(code="paging.untimed", message=message)])

    cost = _percentile(paging.paged, 95) / _percentile(paging.twin, 95) - 1
    saved = paging.twin_device_bytes - paging.paged_device_bytes
    saving = f"saves {format_size(saved)}" if saved > 0 else f"takes {format_size(-saved)} more"
    pageable = f"{format_size(paging.paged.pageable_bytes)} of {format_size(paging.paged.state_bytes)}"
    caveat = "The steps were timed with memory to spare. On a full card, state is paged out and steps are slower."
    verdict = Verdict(
        f"paging {saving} on the device and changes the p95 step by {cost:+.1%}; {pageable} of state is pageable",
        details=[_timing_line(paging.paged), _timing_line(paging.twin), caveat],
        figures={"p95_cost": cost, "device_bytes_saved": saved, "pageable_bytes": paging.paged.pageable_bytes},
    )
    if cost > p95_slower_by:
        message = (
            f"the p95 step is {cost:.1%} slower than with {paging.twin.optimizer}; the budget is {p95_slower_by:.1%}"
        )
        verdict.violations.append(Violation(code="paging.too_slow", message=message))
    if paging.twin_fits:
        unneeded = Violation(
            code="paging.unneeded", message=f"the run also fits with {paging.twin.optimizer}, so paging is not needed"
        )
        (verdict.violations if must_be_needed else verdict.warnings).append(unneeded)
    return verdict


def _percentile(timing: Timing, percent: int) -> float:
    return float(np.percentile(timing.step_seconds, percent))


def _timing_line(timing: Timing) -> str:
    times = ", ".join(f"p{percent} {1000 * _percentile(timing, percent):.0f} ms" for percent in (50, 95, 99))
    steps = len(timing.step_seconds)
    stalled_ms = 1000 * timing.stalled_seconds / steps
    stalls = f"{timing.synchronizations / steps:.0f} stalls a step, {stalled_ms:.1f} ms together"
    memory = f"{timing.allocator_retries} allocator retries; {format_size(timing.host_bytes)} on the host"
    return f"{timing.optimizer}: {times}; {stalls}; {memory}"
