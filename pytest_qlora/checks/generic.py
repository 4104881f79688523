"""A check for conditions of one's own."""

from pytest_qlora.checks.recording import check
from pytest_qlora.core.verdict import Verdict, Violation


@check
def that(evidence: object, *, holds: bool, code: str, claim: str) -> Verdict:
    """Gives a condition a violation code that a control can name, and puts `evidence` in the receipt."""
    return Verdict(claim, [] if holds else [Violation(code=code, message=f"not true: {claim}")])
