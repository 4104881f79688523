"""Combines the item reports of a run into one receipt."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pytest_qlora.gate.decision import Planned, Result, Run, decide
from pytest_qlora.gate.receipt import Evidence, Predicate, Receipt, Subject
from pytest_qlora.harness.item_report import ItemReport
from pytest_qlora.harness.state import State
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS


def assemble(state: State, reports: list[ItemReport], failures: dict[str, str], finished: datetime) -> Receipt:
    """Decide the run and return its receipt. `failures` says why each item or collector without a report failed."""
    planned = state.planned | {item.id: item for report in reports for item in report.planned}
    order = {id: index for index, id in enumerate(planned)}
    # Sort the reports, so that the receipt does not depend on which worker finished first.
    reports = sorted(reports, key=lambda report: order[report.result.id])
    results = _results(planned, reports, failures)
    errored = {result.id for result in results if result.status == "error"}
    problems = [*state.problems, *(problem for report in reports for problem in report.problems)]
    problems += [f"{id}: {what}" for id, what in failures.items() if id not in errored]
    if not reports:
        problems.append("no contract ran")
    if len({report.base.weights_fingerprint for report in reports}) > 1:
        problems.append("the base's weights differ between workers")
    recipe_digest = {state.recipe_file.name: state.recipe_digest}
    subjects = _merge_digests([recipe_digest, *(report.subjects for report in reports)], problems)
    inputs = _merge_digests([recipe_digest, *(report.inputs for report in reports)], problems)
    recipe = reports[0].recipe if reports else {}
    run = Run(
        required=recipe.get("gate", {}).get("require", []),
        waived=recipe.get("gate", {}).get("waive", {}),
        cohorts=list(recipe.get("cohorts", {})),
        planned=list(planned.values()),
        results=results,
        problems=list(dict.fromkeys(problems)),
        single_purpose=recipe.get("gate", {}).get("single_purpose", False),
    )
    decision, reasons = decide(run)
    environments = list({r.environment.model_dump_json(): r.environment for r in reports}.values())
    sent = {key: item for report in reports for key, item in report.evidence.items()}
    predicate = Predicate(
        **dict(run),
        decision=decision,
        reasons=reasons,
        unverified=list(
            dict.fromkeys(
                [
                    *_unchecked_by_any_contract(run, recipe),
                    *_logits_only_note(results, sent),
                    *(note for report in reports for note in report.unverified),
                ]
            )
        ),
        finished=finished.isoformat(timespec="seconds"),
        recipe=recipe,
        recipe_file=state.recipe_file.name,
        inputs=inputs,
        candidate_folder=next((report.candidate_folder for report in reports if report.candidate_folder), None),
        losses=next((report.losses for report in reports if report.losses), []),
        base=reports[0].base if reports else None,
        environment=environments[0] if environments else None,
        other_environments=environments[1:],
        evidence={j.evidence: sent[j.evidence] for result in results for j in result.judgements},
    )
    kept = _with_one_package(subjects, predicate)
    subject = [Subject(name=name, digest={"sha256": digest}) for name, digest in kept.items()]
    return Receipt(subject=subject, predicate=predicate).sealed()


def _results(planned: dict[str, Planned], reports: list[ItemReport], failures: dict[str, str]) -> list[Result]:
    """Return one result for each planned item that ran or crashed, in the planned order."""
    results: dict[str, Result] = {}
    for result in (report.result for report in reports):
        # A later report replaces only a pass. So a failed teardown counts, and a rerun cannot hide a failure.
        if result.id not in results or results[result.id].status in ("held", "caught", "not_applicable"):
            results[result.id] = result
    for id in failures.keys() & planned.keys() - results.keys():
        results[id] = Result(**planned[id].model_dump(), status="error", message=failures[id])
    failed = {r.case for r in results.values() if r.control is None and r.status in ("violated", "inconclusive")}
    return [
        results[id].model_copy(update={"uninformative": results[id].status == "caught" and item.case in failed})
        for id, item in planned.items()
        if id in results
    ]


def _unchecked_by_any_contract(run: Run, recipe: dict[str, Any]) -> Iterator[str]:
    """Yield a "not verified" note for each thing that even a complete run leaves open, since no contract checks it."""
    checks_run = {judgement.check for result in run.results for judgement in result.judgements}
    if run.single_purpose:
        yield "general behaviour: the adapter is single-purpose, so a loss of it is shown and does not block"
    if "improves" not in checks_run or not set(run.required) <= {result.contract for result in run.results}:
        return
    if checks_run.isdisjoint({"reaches", "passes_every_row"}):
        yield "that the score is good enough: there is no floor (`qlora add task-floor --at-least X`)"
    if "adapter" in recipe and "lora" not in recipe and not run.waived:
        yield "the training's memory, masks and rank: the adapter was trained elsewhere"


def _logits_only_note(results: list[Result], evidence: dict[str, Evidence]) -> list[str]:
    """Return a "not verified" note if regression was judged only on logits, and never on generated answers."""
    scorers = {
        evidence[judgement.evidence].data["scorer"]
        for result in results
        for judgement in result.judgements
        if judgement.check == "does_not_regress" and judgement.cohort and judgement.status != "not_applicable"
    }
    if not scorers or not scorers <= BY_LOGITS:
        return []
    return [
        f"behaviour: it is protected only by {' and '.join(sorted(scorers))}, which harmed adapters pass; to judge "
        "what the adapter says, write a gate with `qlora init NEW_FOLDER --adapter DIR --task FILE`"
    ]


def _merge_digests(digests: list[dict[str, str]], problems: list[str]) -> dict[str, str]:
    """Merge maps from file name to digest. A file that has two different digests is added to `problems`."""
    merged: dict[str, str] = {}
    for name, digest in (pair for each in digests for pair in each.items()):
        if merged.setdefault(name, digest) != digest:
            problems.append(f"{name} changed during the run, or differs between workers")
    return dict(sorted(merged.items()))


def _with_one_package(subjects: dict[str, str], run: Predicate) -> dict[str, str]:
    """Drop all packages from the subjects but one, preferring the one that the clean-load contract loaded.

    There can be several, because each host packages the same weights with its own manifest.
    """
    packages: dict[str, dict[str, str]] = {}
    for name, digest in subjects.items():
        if name.startswith("packages/"):
            folder, _, file = name.rpartition("/")
            packages.setdefault(folder, {})[file] = digest
    judged = [run.evidence[j.evidence] for result in run.results if not result.control for j in result.judgements]
    loaded = [evidence.data["expected_files"] for evidence in judged if evidence.kind == "CleanLoad"]
    chosen = max(packages, key=lambda folder: packages[folder] in loaded, default=None)
    return {
        name: digest
        for name, digest in subjects.items()
        if not name.startswith("packages/") or name.startswith(f"{chosen}/")
    }
