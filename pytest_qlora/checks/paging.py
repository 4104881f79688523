"""The check on a paged optimizer."""

import math

import numpy as np

from pytest_qlora.checks.recording import check, refuse_negative
from pytest_qlora.core.evidence.paging import Paging, Timing
from pytest_qlora.core.units import format_size
from pytest_qlora.core.verdict import Verdict, Violation

FEWEST_STEPS = 100
"""With fewer, the 99th percentile is just the slowest step."""


@check
def pages_within_budget(paging: Paging, *, p95_slower_by: float, must_be_needed: bool = False) -> Verdict:
    """The paged optimizer's 95th-percentile step is at most `p95_slower_by` (a share) slower than its twin's."""
    refuse_negative(p95_slower_by=p95_slower_by)
    timed = min(sum(0 < s < math.inf for s in side.step_seconds) for side in (paging.paged, paging.twin))
    if timed < max(FEWEST_STEPS, len(paging.paged.step_seconds), len(paging.twin.step_seconds)):
        message = f"{timed} steps were timed and {FEWEST_STEPS} are needed; not running out of memory proves no speed"
        return Verdict(message, [Violation(code="paging.untimed", message=message)])

    cost = _percentile(paging.paged, 95) / _percentile(paging.twin, 95) - 1
    saved = paging.twin_device_bytes - paging.paged_device_bytes
    saving = f"saves {format_size(saved)}" if saved > 0 else f"takes {format_size(-saved)} more"
    pageable = f"{format_size(paging.paged.pageable_bytes)} of {format_size(paging.paged.state_bytes)}"
    verdict = Verdict(
        f"paging {saving} on the device and changes the p95 step by {cost:+.1%}; {pageable} of state is pageable",
        details=[_row(paging.paged), _row(paging.twin), "Timed with room to spare: a full card pages, and is slower."],
        figures={"p95_cost": cost, "device_bytes_saved": saved, "pageable_bytes": paging.paged.pageable_bytes},
    )
    if cost > p95_slower_by:
        message = (
            f"the p95 step is {cost:.1%} slower than with {paging.twin.optimizer}; the budget is {p95_slower_by:.1%}"
        )
        verdict.violations.append(Violation(code="paging.too_slow", message=message))
    if paging.twin_fits:
        unneeded = Violation(
            code="paging.unneeded", message=f"it also fits with {paging.twin.optimizer}: paging buys nothing"
        )
        (verdict.violations if must_be_needed else verdict.warnings).append(unneeded)
    return verdict


def _percentile(timing: Timing, percent: int) -> float:
    return float(np.percentile(timing.step_seconds, percent))


def _row(timing: Timing) -> str:
    times = ", ".join(f"p{percent} {1000 * _percentile(timing, percent):.0f} ms" for percent in (50, 95, 99))
    steps = len(timing.step_seconds)
    stalls = (
        f"{timing.synchronizations / steps:.0f} stalls of {1000 * timing.stalled_seconds / steps:.1f} ms in all a step"
    )
    memory = f"{timing.allocator_retries} allocator retries; {format_size(timing.host_bytes)} on the host"
    return f"{timing.optimizer}: {times}; {stalls}; {memory}"
