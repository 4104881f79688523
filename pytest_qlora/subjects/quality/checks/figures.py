"""What a cohort's verdict reports beside its interval: a scorer's own unit, the slices and the answers."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal

from pytest_qlora.core.text import count, excerpt, signed
from pytest_qlora.stats.paired import MOST_ROWS, Paired
from pytest_qlora.stats.rounds import round_error
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair, Round

_SLICES_SHOWN = 20
_END = 70
"""Characters shown from each end of a long answer."""


def paired_scores(cohort: CohortScores) -> Paired:
    pairs = cohort.held_out
    before, after = [pair.base.score for pair in pairs], [pair.adapter.score for pair in pairs]
    return Paired(before, after, cohort.score_range, [pair.group for pair in pairs])


def error_after(last: Round | None) -> float:
    """The two-sided error that an interval may have after this round, or after the only look at the rows."""
    return round_error(last.number, last.of) if last else round_error(1, 1)


def rows_that_would_decide(needed: int | None) -> str:
    return f"{f'about {needed:,}' if needed else f'not even {MOST_ROWS:,}'} rows like these would decide it"


def _nats_a_token(answers: list[Answer]) -> float:
    return sum(answer.measures["nats"] for answer in answers) / sum(answer.measures["tokens"] for answer in answers)


def _perplexity(answers: list[Answer]) -> float:
    return math.exp(min(-_nats_a_token(answers), 700))


def _calibration(answers: list[Answer]) -> float:
    return calibration_error([answer.measures["confidence"] for answer in answers], [a.score for a in answers])


def _stop_rate(answers: list[Answer]) -> float:
    return fmean(not answer.truncated for answer in answers)


_UNITS: dict[str, tuple[str, str, Callable[[list[Answer]], float]]] = {
    "perplexity": ("perplexity", "perplexity", _perplexity),
    "multiple_choice": ("calibration_error", "calibration error", _calibration),
    "kl": ("kl_nats", "KL in nats a token", _nats_a_token),
}


def scorer_figures(cohort: CohortScores) -> tuple[dict[str, Any], str]:
    """Figures for base and adapter, and a clause for the summary."""
    sides = {"base": [pair.base for pair in cohort.held_out], "adapter": [pair.adapter for pair in cohort.held_out]}
    answers = [*sides["base"], *sides["adapter"]]
    if cohort.scorer in _UNITS and all(answer.measures for answer in answers):
        key, words, measure = _UNITS[cohort.scorer]
        values = {who: measure(side) for who, side in sides.items()}
        return {key: values}, f", {words} from {values['base']:.3f} to {values['adapter']:.3f}"
    if all(answer.text is not None for answer in answers):
        return {"stop_rate": {who: _stop_rate(side) for who, side in sides.items()}}, ""
    return {}, ""


def slice_table(cohort: CohortScores) -> tuple[dict[str, Any], list[str]]:
    """Each slice's figures, and a table of them with the largest loss at the top."""
    figures: dict[str, Any] = {}
    for value, part in cohort.slices.items():
        if part.held_out:
            scores = paired_scores(part)
            figures[value] = {
                "rows": len(part.held_out),
                "base": part.base_score,
                "adapter": part.adapter_score,
                "delta": scores.mean,
                "interval": list(scores.interval()),
            }
    shown = sorted(figures, key=lambda value: (figures[value]["delta"], value))[:_SLICES_SHOWN]
    labels = [excerpt(label, 40)[1:-1] for label in (cohort.slice_by or "", *shown)]
    width = max(map(len, labels))
    lines = [f"{labels[0]:<{width}}   rows   base  adapter  change"]
    for label, found in zip(labels[1:], map(figures.__getitem__, shown), strict=True):
        low, high = found["interval"]
        lines.append(
            f"{label:<{width}} {found['rows']:>6,} {found['base']:>6.3f} {found['adapter']:>8.3f}  "
            f"{signed(found['delta'], low, high)}"
        )
    if len(figures) > len(shown):
        lines.append(f"and {count(len(figures) - len(shown), 'more slice')} in the receipt")
    return figures, lines


def side_by_side(
    pairs: list[Pair], of: int, noun: str, most: int = 5, *, other: str = "base", rest: str = " in the receipt"
) -> list[str]:
    """The first rows, with the other side's answer unless it scores the same. `of` counts all such rows."""
    shown, lines = pairs[:most], []
    for pair in shown:
        wanted = f", reference {excerpt(_ends(pair.reference, 40), 90)}" if pair.reference else ""
        source = f"{pair.cohort}, " if pair.cohort else ""
        lines.append(f"{source}line {pair.line}: {excerpt(pair.prompt)}{wanted}")
        lines += [_side(other, pair.base)] * (pair.delta != 0) + [_side("adapter", pair.adapter)]
    if shown and of > len(shown):
        lines.append(f"and {count(of - len(shown), noun)}{rest}")
    return lines


def _side(who: str, answer: Answer) -> str:
    if answer.chosen_text:
        return f"  {who:<8}{answer.score:5.2f}  chose {excerpt(answer.chosen_text)}"
    thought = f"[thinks: {excerpt(_ends(answer.reasoning, _END // 2), 2 * _END)}] " if answer.reasoning else ""
    ending = " [truncated]" * answer.truncated + " [the thought is not closed]" * answer.open_thought
    return f"  {who:<8}{answer.score:5.2f}  {thought}{excerpt(_ends(answer.spoken, _END), 3 * _END)}{ending}"


def _ends(text: str, length: int) -> str:
    """A loop or a run into another turn shows at the end."""
    return f"{text[:length]} [...] {text[-length:]}" if len(text) > 2 * length else text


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


_BINS = 10


def calibration_error(confidences: Sequence[float], right: Sequence[float]) -> float:
    """Expected calibration error of the top choice, over ten bins of equal width (Guo et al., 2017)."""
    gaps = [0.0] * _BINS
    for confidence, score in zip(confidences, right, strict=True):
        gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - score
    return sum(map(abs, gaps)) / len(confidences)
