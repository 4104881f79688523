"""The summary at the end of a run, which fits one screen unless `-v` is given, and the output of `qlora diff`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_qlora.core.text import count, printable, signed, some_of, table_lines
from pytest_qlora.core.units import format_size
from pytest_qlora.gate.comparison import Change, Comparison
from pytest_qlora.gate.decision import NOT_REACHED, NOT_RUN, Result
from pytest_qlora.gate.receipt import Predicate, Receipt
from pytest_qlora.report import views
from pytest_qlora.subjects.quality.checks.habits import USUAL_CAUSE

_ROWS, _COLUMNS = 30, 120
"""The size that the summary may take, on a screen that also shows pytest's own lines."""
_MOST_FAILURES, _MOST_DETAILS, _FEW_CONTRACTS = 6, 12, 4
_NOT_FAILED = ("held", "caught", "not_applicable")
_TASK_CHECKS = ("improves", "reaches")
_CHECKS_WITH_TABLES = ("leaves_reserve", "justifies_rank")
"""The checks whose details are worth showing even when the verdict is "held"."""


@dataclass
class _Block:
    """One part of the summary, which is shown at greater length if the screen has room."""

    forms: Sequence[Sequence[str]]
    """The part's lines in several versions, from the shortest to the longest."""
    chosen: int = 0
    """The index of the version to show."""

    def rows(self, form: int) -> int:
        return sum(math.ceil(max(1, len(line)) / _COLUMNS) for line in self.forms[form])


def decision_line(run: Predicate) -> str:
    """Return the summary's first line. For a HOLD, it says that the adapter is not promoted, and why."""
    if run.decision != "PROMOTE":
        return printable(f"{run.decision}: {views.headline(run)}")
    held = {result.contract for result in run.results if result.status == "held"}
    caught = sum(result.status == "caught" for result in run.results)
    return f"PROMOTE: {count(len(held), 'contract')} held, {count(caught, 'control')} caught"


def summary_lines(
    receipt: Receipt, promoted: Comparison | None, explained: Mapping[str, Sequence[str]], *, verbose: bool
) -> Iterator[str]:
    """Yield the lines after the decision. `explained` has the details of each failure, by the item's id."""
    run = receipt.predicate
    yield f"{views.adapter_line(receipt)}. {views.measured_on(run)}."
    yield from views.hold_note(run)
    yield from (line.replace("Asked", "asked", 1) for line in views.asked_in(run))
    yield from _verbose_lines(run, promoted) if verbose else _one_screen(run, promoted, explained)


def _one_screen(run: Predicate, promoted: Comparison | None, explained: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield the short summary. Each block starts short, and the most important ones grow while there is room."""
    failures, task = _failures(run), [r for r in run.results if r.status == "held" and _judges_the_task(r)]
    seen: set[str] = set()
    # An escaped control's rows describe the fault, so they are left out. The task's errors are shown only once.
    failed = [
        _block(r, explained.get(r.id, ()) if r.status != "escaped" else (), seen) for r in failures[:_MOST_FAILURES]
    ]
    with_errors = task[:1] * all(result.control or not _judges_the_task(result) for result in failures)
    task_blocks = [
        _block(r, [line for j in r.judgements for line in j.details] * (r in with_errors), seen) for r in task
    ]
    others = [f"also failed: {some_of(map(_name, failures[_MOST_FAILURES:]), 12)}"] * (len(failures) > _MOST_FAILURES)
    rest = [line for result in run.results if result not in (*failures, *task) for line in _held_lines(result, run)]
    ran = {result.contract for result in run.results}
    # Someone who runs only a few contracts wants to see their figures.
    asked_for = len(ran) <= _FEW_CONTRACTS and len(ran) < len(run.required)
    fine = _Block([rest] if asked_for else [[], rest])
    notes = _Block([list(_notes(run, brief=True)), list(_notes(run, brief=False))])
    blocks = [
        *failed,
        _Block([[*others, *_other_reasons(run), *views.scope(run), *_general_behaviour(run)]]),
        *task_blocks,
        fine,
        _Block([[*_warnings(run), *_against_promoted(run, promoted)]]),
        notes,
    ]
    for block in (*failed, *task_blocks)[:1]:
        block.chosen = 1
    room = _ROWS - sum(block.rows(block.chosen) for block in blocks)
    for block in (*failed, *task_blocks, *failed, *task_blocks, notes, fine):
        if (longer := block.chosen + 1) < len(block.forms) and (
            more := block.rows(longer) - block.rows(block.chosen)
        ) <= room:
            block.chosen, room = longer, room - more
    yield from (line for block in blocks for line in block.forms[block.chosen])


def _failures(run: Predicate) -> list[Result]:
    """List the failures with their likely causes first.

    Violations lead, and protected cohorts are the last of those, since a habit or another contract names the cause.
    Giving task answers to any prompt breaks other habits too, so that habit precedes them. A control that ended as its
    candidate did, such as on the same error, is left out.
    """
    found: dict[tuple[str, str], Result] = {}
    for result in (result for result in run.results if result.status not in _NOT_FAILED):
        found.setdefault((result.status, result.message), result)

    def place(result: Result) -> tuple[bool, ...]:
        symptom = result.contract == "habits" and _name(result) != "habits.no_task_answers"
        return result.status != "violated", bool(result.control), result.contract == "regression", symptom

    return sorted(found.values(), key=place)


def _judges_the_task(result: Result) -> bool:
    return any(judgement.check in _TASK_CHECKS for judgement in result.judgements)


def _name(result: Result) -> str:
    cohorts = [
        judgement.cohort
        for judgement in result.judgements
        if judgement.cohort and judgement.check == "does_not_regress"
    ]
    return (cohorts[0] if cohorts else result.contract) + f" (control {result.control})" * bool(result.control)


def _line(result: Result) -> str:
    who = result.contract + f", control {result.control}" * bool(result.control)
    return f"{result.status.replace('_', ' '):<13}{who}: {result.message}" + _isolation(result)


def _isolation(result: Result) -> str:
    return " (not isolated: it used a live model)" * (not result.isolated and not result.control)


def _block(result: Result, details: Sequence[str], seen: set[str]) -> _Block:
    """Build a result's block: alone, with one example, and with three. Details that are in `seen` are not repeated."""
    entries: list[list[str]] = []
    for line in details:
        if line.startswith(" ") and entries:
            entries[-1].append(line)
        else:
            entries.append([line])
    entries = [entry for entry in entries if "\n".join(entry) not in seen]
    seen.update("\n".join(entry) for entry in entries)
    examples = [entry for entry in entries if entry[0].startswith("line ") or ", line " in entry[0][:60]]

    def form(most: int) -> list[str]:
        dropped = examples[most:]
        kept = [entry for entry in entries if entry not in dropped and not (dropped and entry[0].startswith("and "))]
        lines = [f"  {line}" for entry in kept for line in entry]
        room = _MOST_DETAILS + 3 * most
        return [
            _line(result),
            *lines[:room],
            *[f"  and {count(len(lines) - room, 'more line')} with -v"] * (len(lines) > room),
        ]

    causes = [f"  {line}" for line in details if line.startswith(USUAL_CAUSE)]
    return _Block([[_line(result), *causes], form(1), form(3)])


def _held_lines(result: Result, run: Predicate) -> Iterator[str]:
    if result.status == "held":
        yield _line(result)
        yield from (f"  {line}" for j in result.judgements if j.check in _CHECKS_WITH_TABLES for line in j.details)
        if caught := [
            f"{r.control}: {r.violates}" for r in run.results if r.case == result.case and r.status == "caught"
        ]:
            yield f"  caught {', '.join(caught)}"


def _other_reasons(run: Predicate) -> Iterator[str]:
    """Yield the decision's reasons that are not already shown as a failed result."""
    of_results = tuple(f": {result.message}" for result in run.results if result.status not in _NOT_FAILED)
    reasons = [reason for reason in run.reasons if not reason.endswith(of_results)]
    partly = [reason for reason in reasons if reason.endswith(NOT_RUN) or NOT_REACHED in reason]
    if len(partly) > 2:
        names = some_of((reason.partition(":")[0] for reason in partly), 8)
        yield f"deselected, not collected or not reached, in whole or in part: {names}"
    yield from (reason for reason in reasons if len(partly) <= 2 or reason not in partly)


def _general_behaviour(run: Predicate) -> Iterator[str]:
    """Yield the losses on cohorts that a single-purpose adapter does not have to keep."""
    if rows := [row for row in views.cohort_rows(run) if row.status == views.NOT_REQUIRED]:
        lower = sorted((row for row in rows if row.delta < 0), key=lambda row: row.delta)
        told = [f"{row.name} {row.base:.2f} -> {row.adapter:.2f}" for row in lower]
        yield "  " + ", ".join(
            told + [f"no loss on {len(rows) - len(lower)} of {len(rows)}"] * (len(lower) < len(rows))
        )


def _warnings(run: Predicate) -> Iterator[str]:
    """Yield the warnings of the checks that held, one for each code."""
    by_code: dict[str, list[str]] = {}
    for _, judgement in views.own_judgements(run):
        for warning in judgement.warnings if judgement.status == "held" else ():
            by_code.setdefault(warning.code, []).append(str(warning))
    for first, *more in (dict.fromkeys(warnings) for warnings in by_code.values()):
        yield f"warning: {first}" + f" (and {len(more)} like it)" * bool(more)


def _against_promoted(run: Predicate, promoted: Comparison | None) -> Iterator[str]:
    judged = {row.name.partition(" against the promoted ")[0] for row in views.baseline_rows(run)}
    if promoted and (
        moved := [c for c in promoted.cohorts if c.name not in judged and (c.name == "task" or c.low > 0 or c.high < 0)]
    ):
        changes = ", ".join(f"{signed(c.delta, c.low, c.high)} on {c.name}" for c in moved)
        yield f"against {promoted.label}, for information: {changes}"


def _notes(run: Predicate, *, brief: bool) -> Iterator[str]:
    """Yield what was not applicable, waived or not verified. An item that is also not verified is listed only once."""
    shown = {row.name for row in views.cohort_rows(run)}
    inapplicable = [r for r in run.results if r.status == "not_applicable" and not r.control and _name(r) not in shown]
    unverified = [what for what in run.unverified if not (run.single_purpose and what.startswith("general behaviour"))]
    if brief and (named := [result for result in inapplicable if result.message in unverified]):
        yield f"not verified: {', '.join(map(_name, named))} (-v says why)"
        unverified = [what for what in unverified if what not in {result.message for result in named}]
    inapplicable = [
        result for result in inapplicable if not any(what.endswith(result.message) for what in run.unverified)
    ]
    if brief and inapplicable:
        yield f"not applicable: {', '.join(dict.fromkeys(map(_name, inapplicable)))} (-v says why)"
    else:
        yield from (f"not applicable: {result.contract}: {result.message}" for result in inapplicable)
    for why in dict.fromkeys(run.waived.values()) if not brief else ():
        yield f"waived: {', '.join(name for name in run.waived if run.waived[name] == why)}: {why}"
    if brief and run.waived:
        yield f"waived: {', '.join(run.waived)}"
    yield from (f"not verified: {what}" for what in unverified)


def _verbose_lines(run: Predicate, promoted: Comparison | None) -> Iterator[str]:
    """Yield the `-v` summary. It leaves out the details of failures, which pytest has already shown."""
    yield from (*(f"  {reason}" for reason in run.reasons), *views.scope(run))
    contract = None
    for case in sorted({result.case for result in run.results}, key=[item.case for item in run.planned].index):
        results = sorted((r for r in run.results if r.case == case), key=lambda r: (r.control is not None, r.id))
        if contract != (contract := results[0].contract):
            yield from ("", contract)
        for result in results:
            yield from _result_lines(result)
    if promoted and promoted.cohorts:
        yield from ("", f"against {promoted.label}, for information")
        yield from (f"  {signed(c.delta, c.low, c.high)} on {c.name}" for c in promoted.cohorts)
    yield from ("", *(f"waived: {name}: {why}" for name, why in run.waived.items()))
    yield from (f"not verified: {what}" for what in run.unverified)


def _result_lines(result: Result) -> Iterator[str]:
    status = f"  {result.status.replace('_', ' '):<15}"
    if result.control:
        note = " (uninformative: the candidate fails too)" * result.uninformative
        yield f"{status}{result.control}: {result.violates if result.status == 'caught' else result.message}{note}"
        return
    yield f"{status}{result.message}{_isolation(result)}"
    for judgement in (judgement for judgement in result.judgements if judgement.status in _NOT_FAILED):
        yield from (f"    {line}" for line in [*judgement.details, *(f"warning: {w}" for w in judgement.warnings)])


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    """Yield what differs between two receipts."""
    moved = [
        (
            c.name,
            f"{c.before:.3f} -> {c.after:.3f}",
            signed(c.delta, c.low, c.high),
            f"{c.wins:,} better and {c.losses:,} worse of {c.rows:,}",
        )
        for c in comparison.cohorts
        if c.wins or c.losses
    ]
    if moved or comparison.not_comparable:
        yield "cohorts (the second adapter against the first, with the 95% interval)"
    yield from (f"  {line}" for line in table_lines(moved))
    yield from (f"  {name}: not compared: {why}" for name, why in comparison.not_comparable.items())
    sections = {
        section: lines
        for section, changes in comparison.changes.items()
        if (lines := list(_change_lines(section, changes)))
    }
    for section, lines in sections.items():
        # The line above this output gives both decisions, and either may be HOLD.
        yield section + ' ("held" means "passed", unlike the decision HOLD)' * (section == "results")
        yield from lines
    if not sections:
        yield "the adapter, recipe, files, limits, results and environment are the same"


def _change_lines(section: str, changes: list[Change]) -> Iterator[str]:
    for name, *values in changes:
        old, new = (_shown(section, value) for value in values)
        if old != new:
            yield f"  {name}: {old} -> {new}"


def _shown(section: str, value: Any) -> str:
    if value is None:
        return "(none)"
    if section == "memory":
        return format_size(value)
    return str(value)[:12] if section in ("candidate", "inputs") else str(value)
