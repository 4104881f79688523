"""Comparing a reviewer's rerun with the author's receipt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_qlora.core.frozen import plain
from pytest_qlora.core.text import count
from pytest_qlora.core.verdict import Violation
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.gate.comparison import Change, candidate_scores, differences, flattened, item_name
from pytest_qlora.gate.decision import Result
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.gate.recomputing import same_figures
from pytest_qlora.subjects.quality.evidence import CohortScores

TOLERANCE = 0.05
"""How far a cohort's mean score may move between environments, as a share of its score range."""
_TOLERATED_ROWS = 2
"""This many rows may always differ. In a small cohort, one or two near ties would already exceed the tolerance."""
_MACHINE_CONTRACTS = {"memory-ledger", "quantized-base", "activation-shapes", "paging", "preflight", "environment"}
"""The contracts about the device or the installation. A rerun on another machine cannot contradict them."""


@dataclass(frozen=True)
class Figure:
    item: str
    name: str
    author: Any
    rerun: Any


@dataclass
class Reproduction:
    """How a rerun differs from the author's receipt."""

    environment: list[Change]
    """The differences between the two environments. If there are none, the outputs have to be equal."""
    figures: list[Figure] = field(default_factory=list)
    not_measured: dict[str, str] = field(default_factory=dict)
    """For each item that was not measured again, the reason."""
    violations: list[Violation] = field(default_factory=list)
    warnings: list[Violation] = field(default_factory=list)

    def refuse(self, code: str, message: str) -> None:
        self.violations.append(Violation(code=code, message=message))


def reproduce(author: Receipt, rerun: Receipt) -> Reproduction:
    """Compare the two receipts' hashes, limits, statuses and answers."""
    theirs, ours = author.predicate, rerun.predicate
    found = Reproduction(differences(plain(theirs.environment), plain(ours.environment)))
    if theirs.other_environments:
        found.environment.append(("hosts", 1 + len(theirs.other_environments), 1))
    for name, before, after in _hashes(author, rerun):
        if after is not None and before != after:
            found.refuse("rerun.hash", f"{name} is {after:.12} here, but was {before!s:.12}")
    results = {item_name(result): result for result in ours.results}
    planned = {item_name(item) for item in ours.planned}
    for result in theirs.results:
        if (name := item_name(result)) in planned:
            _compare_results(found, name, result, results.get(name))
        else:
            found.refuse("rerun.status", f"{name} is in the receipt, but the project has no such item")
    if len(found.not_measured) == len(theirs.results):
        found.refuse("rerun.empty", "nothing could be measured again")
    for item in ours.planned:
        if theirs.decision == "PROMOTE" and item_name(item) not in map(item_name, theirs.planned):
            found.refuse("rerun.status", f"the project has {item_name(item)}, which the receipt leaves out")
    scores = candidate_scores(theirs)
    for name, again in candidate_scores(ours).items():
        if name in scores:
            _compare_outputs(found, scores[name], again)
    return found


def _hashes(author: Receipt, rerun: Receipt) -> Iterator[Change]:
    def base(run: Predicate) -> str | None:
        return run.base.weights_fingerprint if run.base else None

    yield "the base's fingerprint", base(author.predicate), base(rerun.predicate)
    yield "the adapter's SHA-256", author.shipped.get(WEIGHTS), rerun.shipped.get(WEIGHTS)
    for name, digest in author.predicate.inputs.items():
        yield f"the SHA-256 of {name}", digest, rerun.predicate.inputs.get(name)


def _compare_results(found: Reproduction, name: str, theirs: Result, ours: Result | None) -> None:
    if ours is None or (ours.status in ("skipped", "not_applicable") and theirs.status != "not_applicable"):
        found.not_measured[name] = ours.message if ours else "it was not selected"
        return
    found.figures.append(Figure(name, "status", theirs.status, ours.status))
    for before, after in zip(theirs.judgements, ours.judgements, strict=False):
        if not theirs.control:
            again = flattened(after.figures)
            found.figures += [Figure(name, k, value, again.get(k)) for k, value in flattened(before.figures).items()]
        exact = not found.environment and before.check != "that"
        if before.check == after.check and before.limits != after.limits and before.check != "that":
            problem = Violation(code="rerun.limit", message=f"{name} has {after.limits}, not {before.limits}")
            (found.violations if exact or before.cohort else found.warnings).append(problem)
    elsewhere = [key for key, _, _ in found.environment if theirs.contract == "environment" or key.startswith("device")]
    if theirs.contract in _MACHINE_CONTRACTS and elsewhere:
        found.not_measured[name] = "it is about the author's machine; the figures shown are this one's"
    elif theirs.contract == "human-review" and ours.status != theirs.status:
        found.not_measured[name] = "people gave those verdicts, on a sheet that was made for the unpackaged adapter"
    elif ours.status != theirs.status:
        problem = Violation(
            code="rerun.status", message=f"{name} was {theirs.status}, but is {ours.status}: {ours.message}"
        )
        # Scores that move within the tolerance can carry an interval's end across a limit.
        at_the_limit = found.environment and {theirs.status, ours.status} in (
            {"held", "inconclusive"},
            {"violated", "inconclusive"},
        )
        unjudged = theirs.status in ("skipped", "error", "not_applicable") and ours.status in ("held", "caught")
        (found.warnings if at_the_limit or unjudged else found.violations).append(problem)


def _compare_outputs(found: Reproduction, theirs: CohortScores, ours: CohortScores) -> None:
    name = theirs.name
    first, second = ({(p.cohort, p.line, p.seen_in_training): p for p in side.pairs} for side in (theirs, ours))
    # In another environment a verdict may take more rounds or fewer, and the base may show a habit on other rows.
    shared = [key for key in first if key in second]
    if list(first) != list(second) and not (found.environment and theirs.round and ours.round):
        found.refuse("rerun.outputs", f"{name} has other rows here than in the receipt")
        return
    rows = len(shared)
    theirs = theirs.model_copy(update={"pairs": [first[key] for key in shared]})
    ours = ours.model_copy(update={"pairs": [second[key] for key in shared]})
    for side in ("base", "adapter"):
        answers = [(getattr(a, side), getattr(b, side)) for a, b in zip(theirs.pairs, ours.pairs, strict=True)]
        differing = sum(a.spoken != b.spoken or not same_figures(plain(a.score), plain(b.score)) for a, b in answers)
        found.figures.append(Figure(f"cohort {name}", f"equal answers of the {side}", rows, rows - differing))
        before, after = getattr(theirs, f"{side}_score"), getattr(ours, f"{side}_score")
        span = theirs.score_range[1] - theirs.score_range[0]
        allowed = span * max(TOLERANCE, _TOLERATED_ROWS / max(1, len(theirs.held_out)))
        if differing and not found.environment:
            message = f"{count(differing, 'answer')} of the {side} on {name} changed in an identical environment"
            found.refuse("rerun.outputs", message)
        elif differing and not abs(after - before) <= allowed + 1e-9:
            message = f"the {side} scores {after:.3f} on {name}, not {before:.3f}; the tolerance is {allowed:.3f}"
            found.refuse("rerun.outputs", message)
