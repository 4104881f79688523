"""Checks on a running server."""

from collections import Counter
from difflib import SequenceMatcher

import numpy as np

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.text import count, excerpt, some_of, table_lines
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.stats.intervals import bounded_mean_interval
from pytest_qlora.subjects.quality.checks.parity import compare_scores
from pytest_qlora.subjects.serving.evidence import Exchange, Served

__all__ = ["serves_in_time", "serves_the_tune"]

_MOST_RUN_ON = 0.10
"""The share of answers that may run past the judged answer's end. On other kernels, some near ties there flip."""


@check
def serves_the_tune(served: Served, *, scores_within: float) -> Verdict:
    """Check that the server answers like the candidate and not the base, stops where it stopped, and scores as well."""
    refuse_negative(scores_within=scores_within)
    answered = [exchange for exchange in served.exchanges if exchange.reply.answered]
    telling = [exchange for exchange in answered if _base_and_candidate_differ(exchange)]
    sides = Counter(map(_resembles, telling))
    verdict = Verdict(
        f"of {count(len(telling), 'row')} where base and candidate differ, {served.model} answers "
        f"{sides['judged']} like the judged model, {sides['base']} like the base and {sides['neither']} like neither",
        figures={"rows": len(answered), "telling": len(telling), **{f"like_{side}": n for side, n in sides.items()}},
    )
    _note_failures(verdict, served)
    decided = sides["judged"] + sides["base"]
    if _surely_over(sides["base"], decided, 0.5):
        cause = "the adapter is not loaded, or serving.model names the base"
        verdict.violations.append(Violation(code="serving.like_the_base", message=f"{verdict.summary}: {cause}"))
    elif _surely_over(sides["neither"], len(telling), 0.5):
        cause = "check the model, its chat template and its scale"
        verdict.violations.append(Violation(code="serving.differs", message=f"{verdict.summary}: {cause}"))
    elif not _surely_over(sides["judged"], decided, 0.5):
        message = f"{verdict.summary}, which does not show that it serves the adapter"
        verdict.doubt = verdict.doubt or Violation(code="serving.inconclusive", message=message)

    repeated = [e for e in answered if e.had_room and _text_of(e.reply).startswith(_text_of(e.judged))]
    ran_on = [e for e in repeated if e.reply.truncated or _text_of(e.reply) != _text_of(e.judged)]
    if _surely_over(len(ran_on), len(repeated), _MOST_RUN_ON):
        message = f"{len(ran_on)} of {len(repeated)} answers run on past the judged answer's end; check the stop tokens"
        verdict.violations.append(Violation(code="serving.does_not_stop", message=message))

    _note_markup(verdict, answered)
    for name, score_range in served.score_ranges.items():
        scored = [(e.judged.score, e.score, e.group) for e in answered if e.cohort == name and e.score is not None]
        judged, shipped, groups = zip(*scored, strict=True) if scored else ((), (), ())
        compare_scores(verdict, "serving", name, judged, shipped, groups, score_range, scores_within)
    if unscored := sorted({exchange.cohort for exchange in served.exchanges} - served.score_ranges.keys()):
        verdict.unverified.append(f"the served model's scores on {some_of(unscored)}: a server gives no likelihoods")
    if verdict.violations or verdict.doubt:
        unlike = [exchange for exchange in telling if _resembles(exchange) != "judged"]
        verdict.details += [line for exchange in (unlike or ran_on)[:3] for line in _side_by_side(exchange)]
    return verdict


@check
def serves_in_time(
    served: Served, *, first_token_seconds: float, seconds_per_token: float, tokens_per_second: float
) -> Verdict:
    """Check the server's speed at the recipe's concurrency.

    The limits on time to the first token and time per token apply to the 95th percentile of the requests.
    `tokens_per_second` is the least throughput of all requests together.
    """
    refuse_negative(
        first_token_seconds=first_token_seconds,
        seconds_per_token=seconds_per_token,
        tokens_per_second=tokens_per_second,
    )
    replies = [exchange.reply for exchange in served.exchanges if exchange.reply.answered]
    verdict = Verdict("no request was answered")
    _note_failures(verdict, served)
    if not replies:
        verdict.doubt = verdict.doubt or Violation(code="evidence.empty", message=verdict.summary)
        return verdict
    paces = [(reply.seconds - reply.first_token_seconds) / (reply.tokens - 1) for reply in replies if reply.tokens > 1]
    first = float(np.percentile([reply.first_token_seconds for reply in replies], 95))
    pace = float(np.percentile(paces, 95)) if paces else 0.0
    rate = sum(reply.tokens for reply in replies) / served.seconds
    load = f"{count(served.concurrency, 'request')} at a time"
    verdict.summary = (
        f"first token in {first:.3g} s, then {pace:.3g} s a token (95th percentiles); {rate:.3g} tokens/s, {load}"
    )
    verdict.figures = {"first_token_seconds": first, "seconds_per_token": pace, "tokens_per_second": rate}
    breaches = {
        "first_token": (first > first_token_seconds, f"{first:.3g} s to the first token, over {first_token_seconds:g}"),
        "token_time": (pace > seconds_per_token, f"{pace:.3g} s a token, over {seconds_per_token:g}"),
        # Time spent waiting for unanswered requests makes the rate meaningless.
        "throughput": (
            rate < tokens_per_second and not verdict.doubt,
            f"{rate:.3g} tokens/s, under {tokens_per_second:g}",
        ),
    }
    verdict.violations = [
        Violation(code=f"serving.{code}", message=f"{what}, with {load}")
        for code, (over, what) in breaches.items()
        if over
    ]
    if not paces:
        verdict.unverified.append("the served model's time per token: no answer had two tokens")
    if not all(reply.counted_by_server for reply in replies):
        message = "the server reports no usage, so each streamed chunk is counted as one token"
        verdict.warnings.append(Violation(code="serving.no_usage", message=message))
    return verdict


def _note_markup(verdict: Verdict, answered: list[Exchange]) -> None:
    """Report a server that leaves reasoning or tool calls unparsed, or that reasons when it should not."""
    if raw := sum(exchange.reply.unparsed for exchange in answered):
        message = (
            f"the server left reasoning or tool calls in the text of {count(raw, 'answer')}. They were parsed here, "
            "but its clients get the markup; start it with a reasoning parser and a tool-call parser"
        )
        verdict.warnings.append(Violation(code="serving.unparsed", message=message))
    other = sum(bool(e.reply.reasoning) and not e.judged.reasoning for e in answered)
    if _surely_over(other, len(answered), 0.5):
        message = (
            f"the server thinks before {other} of {count(len(answered), 'answer')} that were judged without it; "
            "it ignores chat_template_kwargs, so set that mode as its default"
        )
        verdict.violations.append(Violation(code="serving.other_mode", message=message))


def _note_failures(verdict: Verdict, served: Served) -> None:
    """Make the verdict inconclusive if rows got no answer, or warn if requests had to be retried."""
    causes = Counter(cause for exchange in served.exchanges for cause in exchange.reply.retried)
    listed = some_of(f"{times} x {cause}" for cause, times in causes.most_common())
    if lost := sum(not exchange.reply.answered for exchange in served.exchanges):
        message = f"{lost} of {count(len(served.exchanges), 'row')} got no answer and were not scored: {listed}"
        verdict.doubt = Violation(code="serving.unanswered", message=message)
    elif causes:
        verdict.warnings.append(Violation(code="serving.retried", message=f"requests were sent again after {listed}"))


def _surely_over(hits: int, rows: int, share: float) -> bool:
    """Return whether the whole interval of `hits / rows` is above `share`."""
    return hits > 0 and bounded_mean_interval([1.0] * hits + [0.0] * (rows - hits), 0, 1)[0] > share


def _text_of(reply: Reply) -> str:
    return reply.spoken.strip()


def _first_word(text: str) -> list[str]:
    """Return the first word, cut to 8 characters because some scripts have no spaces between words."""
    return [word[:8] for word in text.split()[:1]]


def _base_and_candidate_differ(exchange: Exchange) -> bool:
    """Return whether the base and the candidate differ in score or in their first word.

    Later differences do not count, because long answers diverge by chance on other kernels.
    """
    base, judged = exchange.base, exchange.judged
    rescored = exchange.score is not None and base.score != judged.score
    return _text_of(base) != _text_of(judged) and (
        rescored or _first_word(_text_of(base)) != _first_word(_text_of(judged))
    )


def _resembles(exchange: Exchange) -> str:
    """Return which answer the server's reply resembles: "base", "judged" or "neither"."""
    served = _text_of(exchange.reply)
    base, judged = (
        SequenceMatcher(None, served[:2000], text[:2000], autojunk=False).ratio() + (served == text)
        if _first_word(text) == _first_word(served) or (text and served.startswith(text))
        else 0.0
        for text in (_text_of(exchange.base), _text_of(exchange.judged))
    )
    return "neither" if base == judged else "judged" if judged > base else "base"


def _side_by_side(exchange: Exchange) -> list[str]:
    replies = {"base": exchange.base, "judged": exchange.judged, "served": exchange.reply}
    table = table_lines(
        (who, excerpt(r.spoken) + " [after thinking]" * bool(r.reasoning)) for who, r in replies.items()
    )
    return [f"{exchange.cohort}, line {exchange.line}:", *(f"  {line}" for line in table)]
