"""The check on the rank frontier."""

import math
from collections.abc import Sequence
from statistics import fmean

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, nearest, table_lines
from pytest_qlora.core.units import format_size
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.stats.paired import Paired, lower_bound_over_seeds
from pytest_qlora.subjects.rank.evidence import Arm, Frontier

__all__ = ["justifies_rank"]


@check
def justifies_rank(frontier: Frontier, *, on: str | Sequence[str], noise: float) -> Verdict:
    """Check that the recipe's rank is the lowest tried, or beats every lower rank on a cohort named in `on`.

    To beat a rank, the gain must exceed `noise` and its interval over rows must lie above zero. With several seeds, the
    interval over seeds must too.
    """
    refuse_negative(noise=noise)
    names = [on] if isinstance(on, str) else list(on)
    arms = [arm for arm in frontier.arms if arm.scores]
    chosen = next((arm for arm in arms if arm.rank == frontier.chosen_rank), None)
    if (doubt := _doubt_about(frontier, arms, chosen, names)) is not None:
        return doubt
    assert chosen is not None

    def beats(arm: Arm, other: Arm, name: str) -> bool:
        gain, low = _gain(frontier, arm, other, name, len(names))
        return gain > noise and low > 0

    def justified(arm: Arm) -> bool:
        # The arm must beat every lower rank, so that one middle rank that did badly cannot justify it.
        lower = [other for other in arms if other.rank < arm.rank]
        return any(all(beats(arm, other, name) for other in lower) for name in names)

    ranks = [arm.rank for arm in arms if justified(arm)]
    claim = f"rank {chosen.rank} is the lowest tried"
    if lower := [arm for arm in arms if arm.rank < chosen.rank]:
        name = max(names, key=lambda name: min(_gain(frontier, chosen, arm, name, len(names))[1] for arm in lower))
        rival = next((arm for arm in reversed(lower) if not beats(chosen, arm, name)), lower[-1])
        gain, low = _gain(frontier, chosen, rival, name, len(names))
        cost = format_size(chosen.peak_bytes - rival.peak_bytes)
        claim = f"{gain:+.3f} (at least {low:+.3f}) on {name} from rank {rival.rank} to {chosen.rank}, for {cost} more"
    verdict = Verdict(
        f"{claim}; the highest justified rank is {ranks[-1]}",
        details=_table(frontier, names[0], ranks),
        figures={"chosen_rank": chosen.rank, "justified_ranks": ranks},
    )
    if chosen.rank not in ranks:
        instead = max(rank for rank in ranks if rank < chosen.rank)
        message = f"{claim}, which may be only noise ({noise:g}); rank {instead} is justified"
        verdict.violations.append(Violation(code="rank.unjustified", message=message))
    return verdict


def _doubt_about(frontier: Frontier, arms: list[Arm], chosen: Arm | None, names: list[str]) -> Verdict | None:
    """Return an inconclusive verdict if the frontier cannot be judged on these cohorts, and otherwise None."""

    def doubt(code: str, message: str) -> Verdict:
        return Verdict(message, doubt=Violation(code=code, message=message))

    if chosen is None:
        return doubt("evidence.empty", f"rank {frontier.chosen_rank} was not scored; does it fit in memory?")
    known = {name for arm in arms for name in arm.scores}
    if not names:
        raise BadInput("justifies_rank: `on` names no cohort")
    for name in names:
        if name not in known:
            raise BadInput(f'the frontier has no cohort "{name}"{nearest(name, known)}')
        if name not in frontier.validation_cohorts:
            fix = f"set cohorts.{name}.validation"
            return doubt("rank.no_validation_rows", f"{name} was scored on the rows that decide promotion; {fix}")
        if not all(seed for arm in arms for seed in arm.scores[name] or [[]]):
            return doubt("evidence.empty", f"{name} has no scores")
        if broken := [arm.rank for arm in arms if not math.isfinite(arm.mean(name))]:
            return doubt("evidence.not_finite", f"the scores of rank {broken[0]} on {name} are not finite")
    return None


def _gain(frontier: Frontier, arm: Arm, lower: Arm, name: str, cohort_count: int) -> tuple[float, float]:
    """Return the mean gain of `arm` over `lower` on one cohort, and the lower bound of that gain.

    Any of the `cohort_count` named cohorts may justify a rank, so the 5% error rate is divided among them.
    """
    confidence = 1 - 0.05 / cohort_count
    before, after = ([fmean(row) for row in zip(*side.scores[name], strict=True)] for side in (lower, arm))
    scores = Paired(before, after, frontier.score_ranges.get(name, (0.0, 1.0)), frontier.groups.get(name, ()))
    low = scores.interval(confidence)[0]
    by_seed = [fmean(high) - fmean(base) for base, high in zip(lower.scores[name], arm.scores[name], strict=True)]
    return scores.mean, min(low, lower_bound_over_seeds(by_seed, confidence)) if len(by_seed) > 1 else low


def _table(frontier: Frontier, main: str, justified: list[int]) -> list[str]:
    names = list(dict.fromkeys(name for arm in frontier.arms for name in arm.scores))
    cohorts = [name + "*" * (name not in frontier.validation_cohorts) for name in names]
    rows, below = [], None
    for arm in frontier.arms:
        scores = [f"{arm.mean(name):.3f}" if name in arm.scores else "" for name in names]
        note = "justified" if arm.rank in justified else "not justified" if arm.fits else "out of memory"
        rate = ""
        if below and arm.scores and arm.peak_bytes > below.peak_bytes:
            rate = f"{(arm.mean(main) - below.mean(main)) / ((arm.peak_bytes - below.peak_bytes) / 1e9):+.3f}"
        rows.append([str(arm.rank), format_size(arm.peak_bytes), *scores, rate, note])
        below = arm if arm.scores else below
    headers = ["rank", "peak", *cohorts, f"{main} gain per added GB", ""]
    lines = table_lines(rows, headers, align=">" * (len(headers) - 1))
    if set(names) - set(frontier.validation_cohorts):
        lines.append("* scored on the rows that decide promotion, so it cannot justify a rank")
    runs = f"{count(frontier.steps, 'step')}, {count(len(frontier.seeds), 'seed')}"
    return [*lines, f"These runs are brief ({runs}), and brief runs favour high ranks."]
