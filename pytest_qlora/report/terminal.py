"""The summary at the end of a run."""

from collections.abc import Iterator

from pytest_qlora.core.text import count, signed
from pytest_qlora.gate.comparison import Comparison
from pytest_qlora.gate.receipt import Predicate
from pytest_qlora.gate.results import Result
from pytest_qlora.report.views import asked_in, measured_on

_TABLES = ("leaves_reserve", "justifies_rank")
"""Checks whose details are worth showing even when they hold."""


def summary_lines(run: Predicate, promoted: Comparison | None, *, verbose: bool) -> Iterator[str]:
    if run.environment:
        yield measured_on(run).replace("Measured", "measured", 1)
    yield from (line.replace("Asked", "asked", 1) for line in asked_in(run))
    contract = None
    for case in sorted({result.case for result in run.results}, key=[item.case for item in run.planned].index):
        results = sorted((r for r in run.results if r.case == case), key=lambda r: (r.control is not None, r.id))
        if contract != (contract := results[0].contract):
            yield from ("", contract)
        for result in results:
            yield from _result_lines(result, verbose)
    if promoted and promoted.cohorts:
        yield ""
        yield f"against {promoted.label}, for information"
        yield from (f"  {signed(c.delta, c.low, c.high)} on {c.name}" for c in promoted.cohorts)
    notes = [f"waived: {name}: {why}" for name, why in run.waived.items()]
    if notes := notes + [f"not verified: {what}" for what in run.unverified]:
        yield ""
        yield from notes


def decision_lines(run: Predicate) -> Iterator[str]:
    if run.decision != "PROMOTE":
        yield f"{run.decision}:"
        yield from (f"  {reason}" for reason in run.reasons)
        return
    held = {result.contract for result in run.results if result.status == "held"}
    caught = sum(result.status == "caught" for result in run.results)
    yield f"PROMOTE: {count(len(held), 'contract')} held, {count(caught, 'control')} caught"


def _result_lines(result: Result, verbose: bool) -> Iterator[str]:
    status = f"  {result.status.replace('_', ' '):<15}"
    if result.control:
        note = " (uninformative: the candidate fails too)" * result.uninformative
        yield f"{status}{result.control}: {result.violates if result.status == 'caught' else result.message}{note}"
        return
    yield f"{status}{result.message}" + " (not isolated: it used a live model)" * (not result.isolated)
    for judgement in result.judgements:
        if judgement.status == "held":  # Otherwise pytest has shown all this with the failure.
            details = judgement.details if verbose or judgement.check in _TABLES else []
            yield from (f"    {line}" for line in [*details, *(f"warning: {w}" for w in judgement.warnings)])
