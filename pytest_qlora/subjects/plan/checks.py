"""The check on predicted memory."""

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.units import format_size
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.subjects.plan.evidence import Preflight, ShapeBudget

__all__ = ["will_fit"]


@check
def will_fit(preflight: Preflight, *, reserve: int) -> Verdict:
    """Check that the predicted memory plus `reserve` bytes fits the target, at the typical and the worst shape."""
    refuse_negative(reserve=reserve)
    usable = preflight.usable_bytes
    if usable >= preflight.nominal_bytes:
        message = (
            f"{format_size(usable)} is the nominal capacity of {preflight.target}, with nothing set aside for the "
            "driver and the CUDA context; no run can use it all"
        )
        return Verdict(message, [Violation(code="preflight.nominal", message=message)])
    predicted = {budget.name for budget in preflight.budgets if budget.persistent_bytes > 0 and budget.peak_bytes > 0}
    if missing := [name for name in ("typical", "worst") if name not in predicted]:
        message = f"nothing was predicted for the {' or the '.join(missing)} shape"
        return Verdict(message, [Violation(code="preflight.shapes", message=message)])

    def needed(budget: ShapeBudget) -> int:
        return budget.persistent_bytes + budget.peak_bytes + reserve

    def line(budget: ShapeBudget) -> str:
        return (
            f"{budget.name}{f' ({budget.shape})' if budget.shape else ''}: "
            f"{format_size(budget.persistent_bytes)} persistent + {format_size(budget.peak_bytes)} peak + "
            f"{format_size(reserve)} reserve = {format_size(needed(budget))}"
        )

    most = max(preflight.budgets, key=needed)
    overage = max(0, needed(most) - usable)
    verdict = Verdict(
        f"predicted, {line(most)} of {format_size(usable)} usable on {preflight.target}",
        details=[line(budget) for budget in preflight.budgets],
        figures={"needed_bytes": needed(most), "usable_bytes": usable, "overage_bytes": overage},
    )
    if overage:
        message = f"{format_size(overage)} over ({overage:,} bytes); {verdict.summary}"
        verdict.violations.append(Violation(code="preflight.overage", message=message))
        verdict.details.append("`qlora plan` lists the changes that would make it fit.")
    return verdict
