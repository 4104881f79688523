"""Figures and lines that the checks on cohorts share: intervals, scorers' own units, slices and sample answers."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal

from pytest_qlora.core.text import count, excerpt, signed, table_lines
from pytest_qlora.stats.paired import MOST_ROWS, Paired
from pytest_qlora.stats.rounds import round_error
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair, Round

_SLICES_SHOWN = 20
_END_CHARACTERS = 70
"""How many characters are shown from each end of a long answer."""
_CALIBRATION_BINS = 10

Side = Literal["base", "adapter"]


def paired_scores(cohort: CohortScores) -> Paired:
    """Return the scores of the held-out rows, in the form that gives an interval for the change."""
    pairs = cohort.held_out
    before, after = [pair.base.score for pair in pairs], [pair.adapter.score for pair in pairs]
    return Paired(before, after, cohort.score_range, [pair.group for pair in pairs])


def allowed_error(last: Round | None) -> float:
    """Return the two-sided error rate for an interval after the round `last`. None means there are no rounds."""
    return round_error(last.number, last.of) if last else round_error(1, 1)


def rows_that_would_decide(needed: int | None) -> str:
    """Say how many rows would decide an inconclusive check. None means more than `MOST_ROWS`."""
    return f"{f'about {needed:,}' if needed else f'not even {MOST_ROWS:,}'} rows like these would decide it"


def slice_table(cohort: CohortScores) -> tuple[dict[str, Any], list[str]]:
    """Return each slice's figures, and the lines of a table that has the largest loss at the top."""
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
    column, *labels = (excerpt(label, 40)[1:-1] for label in (cohort.slice_by or "", *shown))
    rows = []
    for label, found in zip(labels, (figures[value] for value in shown), strict=True):
        change = signed(found["delta"], *found["interval"])
        rows.append([label, f"{found['rows']:,}", f"{found['base']:.3f}", f"{found['adapter']:.3f}", change])
    lines = table_lines(rows, [column, "rows", "base", "adapter", "change"], align="<>>>")
    if len(figures) > len(shown):
        lines.append(f"and {count(len(figures) - len(shown), 'more slice')} in the receipt")
    return figures, lines


def side_by_side(
    pairs: list[Pair], total: int, noun: str, most: int = 5, *, other: str = "base", rest: str = " in the receipt"
) -> list[str]:
    """Show the first `most` rows with the adapter's answer, and with the other model's if its score differs.

    `total` counts all the rows of this kind. A last line says how many are not shown, as in "and 3 `noun`s `rest`".
    """
    shown, lines = pairs[:most], []
    for pair in shown:
        wanted = f", reference {excerpt(_ends(pair.reference, 40), 90)}" if pair.reference else ""
        source = f"{pair.cohort}, " if pair.cohort else ""
        lines.append(f"{source}line {pair.line}: {excerpt(pair.prompt)}{wanted}")
        answers = [(other, pair.base)] * (pair.delta != 0) + [("adapter", pair.adapter)]
        rows = [(who, f"{answer.score:.2f}", _answer_text(answer)) for who, answer in answers]
        lines += [f"  {line}" for line in table_lines(rows, align="<>")]
    if shown and total > len(shown):
        lines.append(f"and {count(total - len(shown), noun)}{rest}")
    return lines


def with_cut_answers_right(cohort: CohortScores, side: Side, *, against_regression: bool) -> tuple[CohortScores, str]:
    """Return the scores as they would be if each unfinished answer of one `side` had turned out right.

    Also return a clause that counts those answers, or "" if there are none.
    """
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


def scorer_figures(cohort: CohortScores) -> tuple[dict[str, Any], str]:
    """Return extra figures for the base and the adapter, such as perplexity, and a clause for the summary."""
    sides = {"base": [pair.base for pair in cohort.held_out], "adapter": [pair.adapter for pair in cohort.held_out]}
    answers = [*sides["base"], *sides["adapter"]]
    if cohort.scorer in _UNITS and all(answer.measures for answer in answers):
        key, words, measure = _UNITS[cohort.scorer]
        values = {who: measure(side) for who, side in sides.items()}
        return {key: values}, f", {words} from {values['base']:.3f} to {values['adapter']:.3f}"
    if all(answer.text is not None for answer in answers):
        return {"stop_rate": {who: _stop_rate(side) for who, side in sides.items()}}, ""
    return {}, ""


def calibration_error(confidences: Sequence[float], right: Sequence[float]) -> float:
    """Return the expected calibration error of the top choice, over ten bins of equal width (Guo et al., 2017)."""
    gaps = [0.0] * _CALIBRATION_BINS
    for confidence, score in zip(confidences, right, strict=True):
        gaps[min(int(confidence * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)] += confidence - score
    return sum(map(abs, gaps)) / len(confidences)


def _answer_text(answer: Answer) -> str:
    if answer.chosen_text:
        return f"chose {excerpt(answer.chosen_text)}"
    length = _END_CHARACTERS
    thought = f"[thinks: {excerpt(_ends(answer.reasoning, length // 2), 2 * length)}] " if answer.reasoning else ""
    ending = " [truncated]" * answer.truncated + " [the thought is not closed]" * answer.open_thought
    return f"{thought}{excerpt(_ends(answer.spoken, length), 3 * length)}{ending}"


def _ends(text: str, length: int) -> str:
    """Shorten a text to its start and its end. The end is kept because a loop or an extra turn shows there."""
    return f"{text[:length]} [...] {text[-length:]}" if len(text) > 2 * length else text


def _could_change(cohort: CohortScores, side: Side, against_regression: bool) -> Callable[[Pair], bool]:
    """Return a test of whether letting this side's cut answer finish could fairly change a row's result."""

    def alike(pair: Pair) -> bool:
        return pair.base.parts() == pair.adapter.parts()

    def reasons_endlessly(pair: Pair) -> bool:
        """The adapter's reasoning filled the budget and the base needed at most half, so the cut is a real loss."""
        return pair.adapter.open_thought and not pair.base.truncated and 2 * pair.base.tokens <= cohort.max_new_tokens

    if cohort.habit:
        return lambda pair: False
    if side == "base":  # Even if both models' cut reasoning is the same, their answers could have differed.
        return lambda pair: pair.base.open_thought or not alike(pair)
    return lambda pair: not alike(pair) and not (against_regression and reasons_endlessly(pair))


def _nats_per_token(answers: list[Answer]) -> float:
    return sum(answer.measures["nats"] for answer in answers) / sum(answer.measures["tokens"] for answer in answers)


def _perplexity(answers: list[Answer]) -> float:
    return math.exp(min(-_nats_per_token(answers), 700))


def _calibration(answers: list[Answer]) -> float:
    return calibration_error([answer.measures["confidence"] for answer in answers], [a.score for a in answers])


def _stop_rate(answers: list[Answer]) -> float:
    return fmean(not answer.truncated for answer in answers)


_UNITS: dict[str, tuple[str, str, Callable[[list[Answer]], float]]] = {
    "perplexity": ("perplexity", "perplexity", _perplexity),
    "multiple_choice": ("calibration_error", "calibration error", _calibration),
    "kl": ("kl_nats", "KL in nats a token", _nats_per_token),
}
"""For each scorer with a unit of its own: the figure's key, its name in messages, and how to compute it."""
