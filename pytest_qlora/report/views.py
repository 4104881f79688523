"""The tables and sentences that all report formats share, built from a receipt."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_qlora.core.text import count, signed
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.gate.decision import NO_CONTROL, NOT_REACHED, NOT_RUN, Judgement, Planned, Result, reason_for
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.subjects.quality.descriptions import what_it_measures
from pytest_qlora.subjects.quality.evidence import BaselineScores

NOT_REQUIRED = "not required"
"""The status shown for general behaviour of a single-purpose adapter."""
COHORT_COLUMNS = ("Cohort", "Rows", "Base", "Adapter", "Change (95% interval)", "Limit", "Status", "Score")
_WORST_FIRST = ("violated", "error", "inconclusive", "not run", "skipped", "held", "not_applicable")
_WHAT_HAPPENED = {
    "inconclusive": "was inconclusive",
    "skipped": "was skipped",
    "error": "ended in an error",
    "escaped": "escaped: its planted fault was not caught",
}
_DEFAULT_MODE = "in the chat template's default mode"
_WHY_THIS_MODE = {
    "recipe": "as the recipe says",
    "rows": "as the rows say",
    "prefix": "in which the served prompt begins the rendered rows; chat_template_kwargs in [base] sets another",
}


@dataclass(frozen=True)
class Case:
    """A contract's result on the candidate, together with its controls."""

    title: str
    candidate: Result | None
    controls: list[tuple[Planned, Result | None]]

    @property
    def status(self) -> str:
        return self.candidate.status if self.candidate else "not run"

    @property
    def caught(self) -> str:
        statuses = [result.status if result else "not run" for _, result in self.controls]
        return f"{statuses.count('caught')} of {len(statuses) - statuses.count('not_applicable')}"


@dataclass(frozen=True)
class CohortRow:
    """One row of the cohort table: the candidate's change from the base or a baseline, and its verdict."""

    name: str
    contract: str
    scorer: str
    rows: int
    base: float
    adapter: float
    delta: float
    low: float
    high: float
    limit: float | None
    """The lowest change allowed."""
    status: str

    @property
    def measures(self) -> str:
        return what_it_measures(self.scorer)

    @property
    def rule(self) -> str:
        return "" if self.limit is None else f"at least {self.limit:+g}"

    @property
    def cells(self) -> tuple[str, ...]:
        """The row as text, in the order of COHORT_COLUMNS."""
        change = signed(self.delta, self.low, self.high)
        return (
            self.name,
            f"{self.rows:,}",
            f"{self.base:.3f}",
            f"{self.adapter:.3f}",
            change,
            self.rule,
            self.status,
            self.measures,
        )


def cases(run: Predicate) -> list[Case]:
    """List the run's cases, with failures first."""
    results = {result.id: result for result in run.results}
    contracts = {item.case: item.contract for item in run.planned}
    found = [
        Case(
            title=contract + _variant(case) * (list(contracts.values()).count(contract) > 1),
            candidate=results.get(case),
            controls=[(item, results.get(item.id)) for item in run.planned if item.case == case and item.control],
        )
        for case, contract in contracts.items()
    ]
    found += [Case(contract, None, []) for contract in run.required if contract not in contracts.values()]
    return sorted(found, key=lambda case: _WORST_FIRST.index(case.status) if case.status in _WORST_FIRST else 0)


def cohort_rows(run: Predicate) -> list[CohortRow]:
    """List a row for each verdict on the candidate's change from the base."""
    order = {name: index for index, name in enumerate(run.cohorts)}
    return sorted(_changes(run, "CohortScores"), key=lambda row: order.get(row.name, len(order)))


def baseline_rows(run: Predicate) -> list[CohortRow]:
    """List a row for each verdict on the candidate's change from a baseline: another adapter or the prompted base."""
    return list(_changes(run, "BaselineScores"))


def own_judgements(run: Predicate) -> Iterator[tuple[Result, Judgement]]:
    """Yield each judgement of the candidate, with its result. Those of controls are left out."""
    return ((result, judgement) for result in run.results if not result.control for judgement in result.judgements)


def adapter_line(receipt: Receipt) -> str:
    """Name the adapter that was judged, and its base."""
    run, weights = receipt.predicate, receipt.digests("candidate/").get(WEIGHTS)
    name = (run.recipe.get("adapter") or {}).get("path") or run.candidate_folder
    adapter = f"Adapter {name}" + f" (weights {weights!s:.12})" * bool(weights) if name else "No adapter was judged"
    return adapter + (f"{', on' if name else '; the base is'} {run.base.model}" if run.base else "")


def scope(run: Predicate) -> list[str]:
    """Return a warning for a single-purpose adapter, or advice for one that lost general behaviour, or nothing."""
    if run.single_purpose:
        return [
            "Single-purpose: it was gated on its task alone. "
            "General behaviour does not block, so do not serve it for anything else."
        ]
    tables = run.recipe.get("cohorts", {})
    general = (
        j
        for _, j in own_judgements(run)
        if j.cohort not in (None, "task") and tables.get(j.cohort, {}).get("habits", True)
    )
    lost = any(found.code.startswith("regression.") for judgement in general for found in judgement.violations)
    return [
        "To keep general behaviour, train on the base's own answers too: `qlora replay`. "
        "If the adapter will serve its task alone, set single_purpose = true in [gate], "
        "as `qlora init --single-purpose` does."
    ] * lost


def headline(run: Predicate) -> str:
    """Return the words that follow the decision: why a HOLD is not promoted, or else the count of what held."""
    if run.decision != "HOLD":
        return _tally(run)
    why = f", because {_in_plain_words(run.reasons[0], run)}" if run.reasons else ""
    more = f" (and {count(len(run.reasons) - 1, 'more reason')})" * (len(run.reasons) > 1)
    return f"the adapter is not promoted{why}{more}"


def hold_note(run: Predicate) -> list[str]:
    """For a HOLD, return a sentence that tells the decision apart from the verdict "held", and gives the counts."""
    if run.decision != "HOLD":
        return []
    return [f'HOLD means "do not ship yet"; "held" means "passed". {_tally(run)}.']


def measured_on(run: Predicate) -> str:
    if run.environment is None:
        return "Nothing was measured"
    devices = dict.fromkeys(environment.device.name for environment in (run.environment, *run.other_environments))
    target = run.environment.target.name
    return f"Measured on {' and '.join(devices)}" + f", for {target}" * (target not in devices)


def asked_in(run: Predicate) -> list[str]:
    """Return a sentence for each chat template mode that rows were asked in. A template without modes gives none."""
    by_mode: dict[str, list[str]] = {}
    for name, evidence in run.cohort_evidence().items():
        if (mode := evidence.data.get("mode")) and name in run.cohorts:
            kwargs = json.dumps(mode["chat_template_kwargs"], ensure_ascii=False)
            how = f"with chat_template_kwargs = {kwargs}" if mode["chat_template_kwargs"] else _DEFAULT_MODE
            by_mode.setdefault(f"{how}, {_WHY_THIS_MODE[mode['given_by']]}", []).append(name)
    return [f"Asked {how}" + f": {', '.join(names)}" * (len(by_mode) > 1) for how, names in by_mode.items()]


def _variant(case: str) -> str:
    """Return a suffix that tells several cases of one contract apart: the test's parameters, or else its name."""
    function, _, parameters = case.rpartition("::")[2].removesuffix("]").partition("[")
    return f" ({parameters.replace('candidate', '', 1).strip('-') or function.removeprefix('test_')})"


def _changes(run: Predicate, kind: str) -> Iterator[CohortRow]:
    for result, judgement in own_judgements(run):
        figures, loss, evidence = (
            judgement.figures,
            judgement.limits.get("by_more_than"),
            run.evidence[judgement.evidence],
        )
        if evidence.kind == kind and figures.keys() >= {"rows", "base", "adapter", "delta", "interval"}:
            only_shown = judgement.status == "not_applicable" and evidence.data.get("single_purpose")
            yield CohortRow(
                name=judgement.cohort or BaselineScores.model_validate(evidence.data | {"pairs": []}).title,
                contract=result.contract,
                scorer=evidence.data["scorer"],
                rows=figures["rows"],
                base=figures["base"],
                adapter=figures["adapter"],
                delta=figures["delta"],
                low=figures["interval"][0],
                high=figures["interval"][1],
                limit=None if only_shown else judgement.limits.get("by_at_least", None if loss is None else -loss),
                status=NOT_REQUIRED if only_shown else judgement.status,
            )


def _in_plain_words(reason: str, run: Predicate) -> str:
    """Shorten one of a HOLD's reasons to a clause. The reports give every reason in full further down."""
    for result in run.results:
        if reason == reason_for(result):
            who = f"the control {result.control} of" if result.control else "the contract"
            return f"{who} {result.contract} {_WHAT_HAPPENED.get(result.status, 'did not end as it should')}"
    contract, _, rest = reason.partition(": ")
    if rest == NOT_RUN:
        return f"the required contract {contract} was not collected"
    if NOT_REACHED in rest:
        return f"the contract {contract} did not run in full"
    if rest.endswith(NO_CONTROL):
        return f"no control shows that the contract {contract} can fail"
    return textwrap.shorten(reason, 200, placeholder=" ...")


def _tally(run: Predicate) -> str:
    own = [result for result in run.results if not result.control]
    failed = {result.contract for result in own if result.status not in ("held", "not_applicable")}
    held = {result.contract for result in own if result.status == "held"} - failed
    caught = sum(result.status == "caught" for result in run.results)
    inapplicable = {result.contract for result in own} - held - failed
    aside = f" and {len(inapplicable)} did not apply" * bool(inapplicable)
    return f"{len(held)} of {count(len(run.required), 'contract')} held{aside}, {count(caught, 'control')} caught"
