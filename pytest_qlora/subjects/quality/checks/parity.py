"""Compares the scores of a merged, served or exported model with the candidate's scores on the same rows."""

import math
from collections.abc import Sequence

from pytest_qlora.core.text import count, signed
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.stats.paired import Paired
from pytest_qlora.subjects.quality.checks.figures import allowed_error
from pytest_qlora.subjects.quality.evidence import Round


def compare_scores(
    verdict: Verdict,
    family: str,
    cohort: str,
    judged: Sequence[float],
    shipped: Sequence[float],
    groups: Sequence[str | None],
    score_range: tuple[float, float],
    limit: float,
    after: Round | None = None,
) -> None:
    """Add one cohort's comparison to `verdict`. `family` is the first half of the violation code.

    The whole 95% interval of the change from `judged` to `shipped` must be at or above minus the limit.
    """
    if not judged or not all(map(math.isfinite, judged)):
        message = f"the candidate has no finite held-out scores on {cohort} to compare with"
        verdict.doubt = verdict.doubt or Violation(code="evidence.empty", message=message)
        return
    if broken := sum(not math.isfinite(value) for value in shipped):
        message = f"the logits or the score are not finite on {count(broken, 'row')} of {cohort}"
        verdict.violations.append(Violation(code="evidence.not_finite", message=message))
        return
    scores = Paired(judged, shipped, score_range, groups)
    low, high = scores.interval(1 - allowed_error(after))
    line = f"{signed(scores.mean, low, high)} against the judged candidate on {cohort}"
    line += f", over {count(len(judged), 'row')}"
    verdict.details.append(line)
    figures = {"rows": len(judged), "delta": scores.mean, "interval": [low, high]}
    verdict.figures.setdefault("cohorts", {})[cohort] = figures
    line += f"; the loss may be at most {limit:g}"
    if high < -limit:
        verdict.violations.append(Violation(code=f"{family}.scores", message=line))
    elif low < -limit:
        if after and after.number < after.of:
            verdict.undecided.append(cohort)
        needed = None if verdict.doubt or verdict.undecided else scores.rows_to_decide(-limit)
        more = f"; about {needed:,} rows like these would decide it" if needed else ""
        verdict.doubt = verdict.doubt or Violation(code=f"{family}.inconclusive", message=line + more)
