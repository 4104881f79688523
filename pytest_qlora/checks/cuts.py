"""Whether a verdict rests on replies that the ceiling cut on their way to an answer."""

from collections.abc import Callable
from typing import Literal

from pytest_qlora.core.evidence.cohorts import CohortScores, Pair
from pytest_qlora.core.text import count

Side = Literal["base", "adapter"]


def had_they_finished(cohort: CohortScores, side: Side, *, against_regression: bool) -> tuple[CohortScores, str]:
    """The cohort if each unfinished reply of one side had come out right, and a clause on those. "" for none."""
    highest, could_change = cohort.score_range[1], _could_change(cohort, side, against_regression)

    def finished(pair: Pair) -> Pair:
        answer = getattr(pair, side)
        if pair.seen_in_training or not (answer.unfinished and answer.score < highest and could_change(pair)):
            return pair
        return pair.model_copy(update={side: answer.model_copy(update={"score": highest})})

    pairs = list(map(finished, cohort.pairs))
    cut = sum(new is not old for new, old in zip(pairs, cohort.pairs, strict=True))
    who = cohort.other_side if side == "base" else side
    clause = f"{count(cut, 'answer')} of the {who} reached max_new_tokens = {cohort.max_new_tokens:,} unfinished"
    return cohort.model_copy(update={"pairs": pairs}), clause if cut else ""


def _could_change(cohort: CohortScores, side: Side, against_regression: bool) -> Callable[[Pair], bool]:
    def alike(pair: Pair) -> bool:
        return pair.base.parts() == pair.adapter.parts()

    def runs_away(pair: Pair) -> bool:
        """The base needed under half the room, so a thought that fills it all is itself the harm."""
        return pair.adapter.open_thought and not pair.base.truncated and 2 * pair.base.tokens <= cohort.max_new_tokens

    if cohort.habit:
        return lambda pair: False
    if side == "base":  # Two thoughts that begin alike say nothing of the answers.
        return lambda pair: pair.base.open_thought or not alike(pair)
    return lambda pair: not alike(pair) and not (against_regression and runs_away(pair))
