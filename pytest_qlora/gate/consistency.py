"""Checking that a receipt's evidence, verdicts, results and decision agree with each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata

from pytest_qlora.core.files import json_digest
from pytest_qlora.core.text import some_of
from pytest_qlora.core.verdict import Violation
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.data.base_files import NAMED_TEMPLATES
from pytest_qlora.gate.decision import Decision, Judgement, Planned, Result, decide
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.gate.recomputing import codes, judgement_of, recompute, same_figures


@dataclass
class Audit:
    """What recomputing a receipt's verdicts and decision found."""

    violations: list[Violation] = field(default_factory=list)
    recomputed: int = 0
    attested: list[str] = field(default_factory=list)
    """The items that rest on the author's word, because they use a custom check, custom evidence or a bare `assert`."""
    decision: Decision = "HOLD"
    """The decision that follows from the recomputed verdicts."""

    def refuse(self, code: str, message: str) -> None:
        self.violations.append(Violation(code=code, message=message))


def audit(receipt: Receipt) -> Audit:
    """Recompute every built-in verdict and the decision, and collect a violation wherever the receipt disagrees."""
    run, found = receipt.predicate, Audit()
    used = {judgement.evidence for result in run.results for judgement in result.judgements}
    for key, evidence in run.evidence.items():
        if json_digest(evidence.data) != key:
            found.refuse("evidence.digest", f"the {evidence.kind} evidence {key[:12]} does not match its digest")
        elif key not in used:
            found.refuse("evidence.unused", f"no result judged the {evidence.kind} evidence {key[:12]}")
    results = [_audit_result(run, result, found) for result in run.results]
    for problem in _roster_problems(run):
        found.refuse("results.roster", problem)
    for problem in _subject_problems(receipt):
        found.refuse("subject.mismatch", problem)

    found.decision = decide(run.model_copy(update={"results": results}), _version_of(run))[0]
    decision, reasons = decide(run, _version_of(run))
    if run.decision != decision or run.decision != found.decision:
        due = decision if run.decision == found.decision else found.decision
        found.refuse("decision.mismatch", f"the receipt says {run.decision}, but its evidence and results give {due}")
    elif reasons != run.reasons and _by_this_version(run):
        found.refuse("decision.mismatch", "the reasons are not those that its results give")
    return found


def _version_of(run: Predicate) -> str | None:
    return run.environment.libraries.get("pytest-qlora") if run.environment else None


def _by_this_version(run: Predicate) -> bool:
    """Whether this version wrote the receipt. Only then is wording compared, since it may change between versions."""
    return _version_of(run) in (None, metadata.version("pytest-qlora"))


def _audit_result(run: Predicate, result: Result, found: Audit) -> Result:
    """Return the result with its verdicts recomputed, and with a corrected status if they do not support its own."""
    again = [_audit_judgement(run, result, judgement, found) for judgement in result.judgements]
    judgements = [new or old for new, old in zip(again, result.judgements, strict=True)]
    statuses = {judgement.status for judgement in judgements} - {"not_applicable"}
    by_own_assert = statuses <= {"held"} and result.status in ("violated", "caught")
    if None in again or by_own_assert or (not again and result.status == "held"):
        found.attested.append(result.id)
    named = any(result.is_caught_by(v.code) for j in judgements for v in (*j.violations, j.doubt) if v)
    supported = {
        "held": statuses <= {"held"} and not result.control,
        "violated": not result.control,
        "not_applicable": statuses <= {"held"},
        "inconclusive": "inconclusive" in statuses and not result.control,
        "caught": bool(result.control)
        and (named or (by_own_assert and result.message.startswith(f"{result.violates}"))),
    }.get(result.status, True)
    if supported:
        return result.model_copy(update={"judgements": judgements})
    found.refuse("results.status", f"{result.id} is recorded as {result.status}, which its verdicts do not support")
    status = "violated" if "violated" in statuses and not result.control else "error"
    return result.model_copy(update={"judgements": judgements, "status": status})


def _audit_judgement(run: Predicate, result: Result, recorded: Judgement, found: Audit) -> Judgement | None:
    """Recompute one verdict and compare it with the record. Return None if it cannot be recomputed."""
    where = f"{result.id}: checks.{recorded.check}"
    if (evidence := run.evidence.get(recorded.evidence)) is None:
        found.refuse("evidence.missing", f"{where} judged {recorded.evidence[:12]}, which is not in the receipt")
        return None
    try:
        verdict = recompute(recorded.check, recorded.limits, evidence)
    except Exception as error:  # The evidence and limits are untrusted, so the check may raise anything.
        cause = " ".join(str(error).split())[:200]
        found.refuse("evidence.unreadable", f"{where} cannot judge its evidence and limits: {cause}")
        return None
    if verdict is None:
        if recorded.cohort is not None and evidence.kind != "CohortScores":
            found.refuse("verdict.mismatch", f"{where} claims the cohort {recorded.cohort} without its scores")
        elif recorded.check == "that" and recorded.limits.get("holds") is (recorded.status != "held"):
            found.refuse("verdict.mismatch", f"{where} is recorded as {recorded.status}, against its own condition")
        return None
    found.recomputed += 1
    again = judgement_of(verdict, recorded.evidence)
    figures = {name: again.figures.get(name) for name in recorded.figures}  # A later version may give more.
    if (again.status, codes(again)) != (recorded.status, codes(recorded)):
        found.refuse("verdict.mismatch", f"{where} is recorded as {recorded.status}, but gives {verdict!r}")
    elif again.cohort != recorded.cohort or not same_figures(figures, recorded.figures):
        found.refuse("verdict.mismatch", f"{where} has other figures than its evidence gives: {again.summary}")
    elif _by_this_version(run) and again.summary != recorded.summary:
        found.refuse("verdict.mismatch", f'{where} says "{recorded.summary}", but gives "{again.summary}"')
    elif evidence.source == "measured" and getattr(verdict.evidence, "source", None) == "predicted":
        found.refuse("evidence.source", f"{where} judged a prediction, which the receipt calls measured")
    return again


def _roster_problems(run: Predicate) -> Iterator[str]:
    """Yield each way in which the contracts, cohorts and items differ from the recipe or from what was planned."""
    gate, cohorts = run.recipe.get("gate", {}), run.recipe.get("cohorts", {})
    if not isinstance(gate, dict) or (gate.get("require", []), gate.get("waive", {})) != (run.required, run.waived):
        yield "the required and waived contracts are not those of the recipe's [gate]"
    elif gate.get("single_purpose", False) != run.single_purpose:
        yield "the receipt and the recipe's [gate] differ on whether the adapter is single-purpose"
    excused = (item.data.get("single_purpose") for item in run.evidence.values() if isinstance(item.data, dict))
    if not run.single_purpose and any(excused):
        yield "a cohort is marked as not required, but the adapter is not single-purpose"
    if not isinstance(cohorts, dict) or sorted(cohorts) != sorted(run.cohorts):
        yield "the cohorts are not those of the recipe"
    planned = {item.id: item for item in run.planned}
    if len(planned) < len(run.planned) or len({result.id for result in run.results}) < len(run.results):
        yield "an item is listed twice"
    for result in run.results:
        if planned.get(result.id) != Planned(**{name: getattr(result, name) for name in Planned.model_fields}):
            yield f"{result.id} is not the item that was planned"
        elif run.recipe and result.contract not in run.required:
            yield f"{result.id} belongs to {result.contract}, which is not a required contract"


def _subject_problems(receipt: Receipt) -> Iterator[str]:
    """Yield each way in which the receipt's subject files differ from the files that the run judged."""
    run, digests, candidate = receipt.predicate, receipt.digests(), receipt.digests("candidate/")
    if len(digests) < len(receipt.subject):
        yield "a subject is listed twice"
    if run.recipe_file not in digests or digests[run.recipe_file] != run.inputs.get(run.recipe_file):
        yield f"the subject {run.recipe_file} is not the recipe that the run read"
    if run.decision == "PROMOTE" and (WEIGHTS not in candidate or run.base is None):
        yield "it promotes without naming the candidate's weights and its base"
    others = [part for name in receipt.other_outputs for part in name.split("/")]
    if odd := [name for name in (*candidate, *receipt.shipped, *others) if not _stays_in_folder(name)]:
        yield f"not the name of a file in its folder: {some_of(odd)}"
    if receipt.package:
        if not json_digest(receipt.shipped).startswith(receipt.package.removeprefix("packages/")):
            yield f"the digests of {receipt.package} are not those that it is named after"
        if receipt.shipped.get(WEIGHTS) != candidate.get(WEIGHTS):
            yield "the package's weights are not the candidate's"
    for judgement in (j for result in run.results if not result.control for j in result.judgements):
        evidence = run.evidence.get(judgement.evidence)
        if evidence and evidence.kind == "CleanLoad" and isinstance(evidence.data, dict):
            if evidence.data.get("expected_files") != receipt.shipped:
                yield "the package that was loaded is not the receipt's subject"
            if evidence.data.get("expected_base") != (run.base and run.base.weights_fingerprint):
                yield "the package was loaded on another base than the receipt names"


def _stays_in_folder(name: str) -> bool:
    """Whether a name stays inside its folder. A promotion copies files by these names."""
    name = name.removeprefix(f"{NAMED_TEMPLATES}/")
    return name not in ("", ".", "..") and not {"/", "\\", "\0"} & set(name)
