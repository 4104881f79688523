"""Comparing two receipts: what differs between the runs, and how the two adapters score on the rows they share."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.gate.decision import Planned
from pytest_qlora.gate.reading import read_document
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.gate.releases import Releases
from pytest_qlora.subjects.quality.evidence import CohortScores, Pair

Change = tuple[str, Any, Any]
"""A name, with its value before and after."""


@dataclass(frozen=True)
class CohortChange:
    name: str
    rows: int
    before: float
    after: float
    delta: float
    low: float
    high: float
    wins: int
    losses: int


@dataclass(frozen=True)
class Comparison:
    label: str
    """The earlier receipt's name in messages."""
    cohorts: list[CohortChange]
    not_comparable: dict[str, str]
    """For each cohort that could not be compared, the reason."""
    changes: dict[str, list[Change]]
    """The values that differ, by section of the receipt."""


def compare(before: Receipt, after: Receipt, label: str) -> Comparison:
    """Compare two receipts. `label` names the earlier one."""
    first, second = (
        {name: scores for name, scores in candidate_scores(receipt.predicate).items() if not scores.habit}
        for receipt in (before, after)
    )
    cohorts, not_comparable = [], {}
    for name in dict.fromkeys(n for n in (*after.predicate.cohorts, *second, *first) if n in first or n in second):
        if name not in first or name not in second:
            not_comparable[name] = "only one of the two runs scored it"
        elif isinstance(found := _compare_cohort(before.predicate, after.predicate, first[name], second[name]), str):
            not_comparable[name] = found
        else:
            cohorts.append(found)
    old, new = _sections(before), _sections(after)
    changes = {section: changed for section in old if (changed := differences(old[section], new[section]))}
    return Comparison(label, cohorts, not_comparable, changes)


def compare_with_promoted(receipt: Receipt, releases: Releases) -> Comparison | None:
    """Compare a receipt with the current release's. Return None if there is no release, or it is this same adapter."""
    if not releases.link.is_symlink():
        return None
    label = f"the promoted adapter ({releases.current()})"
    try:
        promoted = read_document(releases.link).receipt()
        return (
            None if promoted.shipped.get(WEIGHTS) == receipt.shipped.get(WEIGHTS) else compare(promoted, receipt, label)
        )
    except (BadInput, ValueError, LookupError):
        return Comparison(label, [], {"Every cohort": "its receipt cannot be read"}, {})


def item_name(item: Planned) -> str:
    """Return the item's id without its folders, which depend on where pytest was started."""
    file, _, rest = item.id.partition("::")
    return f"{file.rpartition('/')[2]}::{rest}"


def candidate_scores(run: Predicate) -> dict[str, CohortScores]:
    return {name: CohortScores.model_validate(found.data) for name, found in run.cohort_evidence().items()}


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one dict with dotted keys."""
    if not isinstance(value, dict):
        return {prefix: value}
    return {
        name: leaf
        for key, item in value.items()
        for name, leaf in flattened(item, f"{prefix}.{key}" if prefix else key).items()
    }


def differences(before: Any, after: Any) -> list[Change]:
    """List each dotted key whose value differs between two nested dicts."""
    first, second = flattened(before or {}), flattened(after or {})
    return [(key, first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)]


def _sections(receipt: Receipt) -> dict[str, Any]:
    run = receipt.predicate
    own = [result for result in run.results if not result.control]
    return {
        "results": {item_name(result): result.status for result in run.results},
        "limits": {item_name(r): {j.check: j.limits for j in r.judgements if j.check != "that"} for r in own},
        "memory": {r.contract: j.figures["peak_bytes"] for r in own for j in r.judgements if "peak_bytes" in j.figures},
        "candidate": receipt.digests("candidate/"),
        "base": run.base and run.base.model_dump(),
        "recipe": run.recipe,
        "inputs": run.inputs,
        "environment": run.environment and run.environment.model_dump(),
    }


def _file_digest(run: Predicate, cohort: str, key: str) -> str | None:
    location = run.recipe.get("cohorts", {}).get(cohort, {}).get(key, "")
    return run.inputs.get(location.rpartition(":")[0] if key == "scorer" else location)


def _compare_cohort(
    before: Predicate, after: Predicate, first: CohortScores, second: CohortScores
) -> CohortChange | str:
    """Compare the two adapters on one cohort, row by row. Return the reason as a string if that is not possible."""
    from pytest_qlora.stats.paired import Paired  # This loads scipy, which a report without a comparison does not need.

    name, runs = first.name, (before, after)
    scorers = {
        (c.scorer, c.score_range, _file_digest(run, name, "scorer"))
        for run, c in zip(runs, (first, second), strict=True)
    }
    if len(scorers) > 1:
        return "its scorer changed"
    if first.scorer in ("likelihood", "kl") and len({run.base and run.base.weights_fingerprint for run in runs}) > 1:
        return "its scores follow the base's own answers, and the base changed"
    files = {_file_digest(run, name, "data") for run in runs}
    by_line = len(files) == 1 and None not in files
    if not by_line and not all(run.recipe.get("receipt", {}).get("examples", True) for run in runs):
        return "its file changed, and the rows' text is withheld"
    old, new = _by_row(first, by_line), _by_row(second, by_line)
    rows = [(old[key], pair) for key, pair in new.items() if key in old]
    rows = [(a, b) for a, b in rows if not (a.seen_in_training or b.seen_in_training)]
    scores = [(a.adapter.score, b.adapter.score) for a, b in rows]
    if not scores:
        return "the two runs share no held-out row"
    if not all(math.isfinite(score) for pair in scores for score in pair):
        return "some of its scores are not finite"
    paired = Paired([a for a, _ in scores], [b for _, b in scores], first.score_range, [b.group for _, b in rows])
    wins, losses = sum(b > a for a, b in scores), sum(b < a for a, b in scores)
    means = fmean(paired.before), fmean(paired.after), paired.mean
    return CohortChange(name, len(scores), *means, *paired.interval(), wins, losses)


def _by_row(cohort: CohortScores, by_line: bool) -> dict[object, Pair]:
    """Key each row by its line or else by its text, plus a counter that keeps repeated rows apart."""
    seen: Counter[object] = Counter()
    rows: dict[object, Pair] = {}
    for pair in cohort.pairs:
        key = pair.line if by_line else (pair.prompt, pair.reference)
        seen[key] += 1
        rows[key, seen[key]] = pair
    return rows
