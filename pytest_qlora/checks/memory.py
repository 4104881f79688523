"""Checks on the memory ledger."""

from typing import get_args

from pytest_qlora.checks.recording import check, refuse_negative
from pytest_qlora.core.evidence.memory import MemoryTrace, Phase, PhasePeak
from pytest_qlora.core.units import MiB, format_duration, format_size
from pytest_qlora.core.verdict import Verdict, Violation

_NOTICEABLE = 64 * MiB
_STRANDED_BYTES, _STRANDED_SHARE = 512 * MiB, 0.08


@check
def leaves_reserve(memory: MemoryTrace, *, reserve: int) -> Verdict:
    """The highest phase of a whole window, at the worst shape, leaves `reserve` bytes of the target free."""
    refuse_negative(reserve=reserve)
    died, capacity = memory.out_of_memory, memory.capacity_bytes
    gap = _missing_from_the_window(memory)
    if gap and not died:
        return Verdict(gap, [Violation(code="reserve.window", message=f"{gap}, so this is not the cost of training")])

    peak, used, at_least = _highest(memory, whole=gap is None)
    overage = used + reserve - capacity
    need = f"{peak} needs {at_least}{format_size(used)} of {format_size(capacity)} on {memory.target}"
    verdict = Verdict(
        f"{need}, leaving {format_size(capacity - used)} for a reserve of {format_size(reserve)}",
        details=[*_table(memory), *_pace(memory)],
        warnings=_fragmentation(memory),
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
    if memory.other_processes_bytes > _NOTICEABLE:
        held = f"other processes held {format_size(memory.other_processes_bytes)} of {memory.device}"
        verdict.warnings.append(Violation(code="reserve.shared_device", message=f"{held}; that is not counted here"))
    return verdict


def _missing_from_the_window(memory: MemoryTrace) -> str | None:
    measured = {peak.phase for peak in memory.peaks if peak.allocated_bytes > 0}
    if missing := [phase for phase in get_args(Phase) if phase not in measured and phase not in ("attach", "merge")]:
        return f"the measured window has no {', '.join(missing)}"
    trained = [peak.shape for peak in memory.peaks if peak.phase == "backward" and peak.shape]
    if max((shape.tokens for shape in trained), default=0) < memory.worst_shape.tokens:
        return f"no measured step was as large as the worst shape, {memory.worst_shape}"
    return None


def _highest(memory: MemoryTrace, *, whole: bool) -> tuple[PhasePeak, int, str]:
    """The phase that needs most, its bytes, and "at least " if the run died before it could show them all."""
    died = memory.out_of_memory
    if not died or (whole and died.during.phase != "merge"):
        # Reserved memory never shrinks, so the phase to name is the one that made it grow.
        return max(memory.peaks, key=lambda p: (p.allocated_bytes, p.used_bytes)), memory.peak.used_bytes, ""
    return died.during, died.during.used_bytes + died.requested_bytes, "at least "


def _table(memory: MemoryTrace) -> list[str]:
    lines = [f"{'phase':<12}{'step':<14}{'batch':<12}{'allocated':>12}{'reserved':>12}{'outside':>12}{'host':>12}"]
    predicted = {(peak.phase, peak.step): peak for peak in memory.predicted}
    lines[0] += f"{'predicted allocated':>22}{'reserved':>12}" * bool(predicted)
    for peak in memory.peaks:
        if peak.step != "warm-up":
            shape = f"{peak.shape.rows} x {peak.shape.length}" if peak.shape else ""
            sizes = (peak.allocated_bytes, peak.reserved_bytes, peak.outside_bytes, peak.host_bytes)
            cells = "".join(f"{format_size(size):>12}" for size in sizes)
            if said := predicted.get((peak.phase, peak.step)):
                cells += f"{format_size(said.allocated_bytes):>22}{format_size(said.reserved_bytes):>12}"
            lines.append(f"{peak.phase:<12}{peak.step or '':<14}{shape:<12}{cells}")
    return lines


def _pace(memory: MemoryTrace) -> list[str]:
    if (pace := memory.pace) is None:
        return []
    line = f"{pace.tokens_per_second:,.0f} tokens a second on {memory.device}, from one warm step"
    if pace.total_steps:
        line += (
            f"; the run's {pace.total_steps:,} steps take about {format_duration(pace.total_steps * pace.step_seconds)}"
        )
    return [line]


def _fragmentation(memory: MemoryTrace) -> list[Violation]:
    reserved = max((peak.reserved_bytes for peak in memory.peaks), default=0)
    stranded = reserved - max((peak.allocated_bytes for peak in memory.peaks), default=0)
    if stranded <= max(_STRANDED_BYTES, _STRANDED_SHARE * reserved):
        return []
    message = f"{format_size(stranded)} are reserved but never in use at once; try [target] expandable_segments = true"
    return [Violation(code="reserve.fragmentation", message=message)]
