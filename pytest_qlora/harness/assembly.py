"""Putting the dispatches of a run together as one receipt."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pytest_qlora.gate.decision import Planned, Result, Run, decide
from pytest_qlora.gate.receipt import Evidence, Predicate, Receipt, Subject
from pytest_qlora.harness.item_report import Dispatch
from pytest_qlora.harness.state import State
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS


def assemble(state: State, dispatches: list[Dispatch], failures: dict[str, str], finished: datetime) -> Receipt:
    """`failures` are the failed items and collectors that sent no dispatch."""
    planned = state.planned | {item.id: item for dispatch in dispatches for item in dispatch.planned}
    order = {id: index for index, id in enumerate(planned)}
    # So that the receipt does not depend on which worker was quicker.
    dispatches = sorted(dispatches, key=lambda dispatch: order[dispatch.result.id])
    results = _results(planned, dispatches, failures)
    errored = {result.id for result in results if result.status == "error"}
    problems = [*state.problems, *(problem for dispatch in dispatches for problem in dispatch.problems)]
    problems += [f"{id}: {what}" for id, what in failures.items() if id not in errored]
    if not dispatches:
        problems.append("no contract ran")
    if len({dispatch.base.weights_fingerprint for dispatch in dispatches}) > 1:
        problems.append("the base's weights differ between workers")
    own = {state.recipe_file.name: state.recipe_digest}
    subjects = _merged([own, *(dispatch.subjects for dispatch in dispatches)], problems)
    inputs = _merged([own, *(dispatch.inputs for dispatch in dispatches)], problems)
    recipe = dispatches[0].recipe if dispatches else {}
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
    environments = list({d.environment.model_dump_json(): d.environment for d in dispatches}.values())
    sent = {key: item for dispatch in dispatches for key, item in dispatch.evidence.items()}
    predicate = Predicate(
        **dict(run),
        decision=decision,
        reasons=reasons,
        unverified=list(
            dict.fromkeys(
                [*_not_asked(run, recipe), *_unread(results, sent), *(w for d in dispatches for w in d.unverified)]
            )
        ),
        finished=finished.isoformat(timespec="seconds"),
        recipe=recipe,
        recipe_file=state.recipe_file.name,
        inputs=inputs,
        candidate_folder=next((d.candidate_folder for d in dispatches if d.candidate_folder), None),
        losses=next((dispatch.losses for dispatch in dispatches if dispatch.losses), []),
        base=dispatches[0].base if dispatches else None,
        environment=environments[0] if environments else None,
        other_environments=environments[1:],
        evidence={j.evidence: sent[j.evidence] for result in results for j in result.judgements},
    )
    kept = _with_one_package(subjects, predicate)
    subject = [Subject(name=name, digest={"sha256": digest}) for name, digest in kept.items()]
    return Receipt(subject=subject, predicate=predicate).sealed()


def _results(planned: dict[str, Planned], dispatches: list[Dispatch], failures: dict[str, str]) -> list[Result]:
    results: dict[str, Result] = {}
    for result in (dispatch.result for dispatch in dispatches):
        # A failed teardown spoils a pass, and a plugin that reruns failures must not turn one into a pass.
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


def _not_asked(run: Run, recipe: dict[str, Any]) -> Iterator[str]:
    """What a whole run leaves open because no contract asks for it."""
    made = {judgement.check for result in run.results for judgement in result.judgements}
    if run.single_purpose:
        yield "general behaviour: the adapter is single-purpose, so a loss of it is shown and does not block"
    if "improves" not in made or not set(run.required) <= {result.contract for result in run.results}:
        return
    if made.isdisjoint({"reaches", "passes_every_row"}):
        yield "that the score is good enough: there is no floor (`qlora add task-floor --at-least X`)"
    if "adapter" in recipe and "lora" not in recipe and not run.waived:
        yield "the training's memory, masks and rank: the adapter was trained elsewhere"


def _unread(results: list[Result], evidence: dict[str, Evidence]) -> list[str]:
    """A note if regression was judged, but never on what the adapter says."""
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


def _merged(digests: list[dict[str, str]], problems: list[str]) -> dict[str, str]:
    merged: dict[str, str] = {}
    for name, digest in (pair for each in digests for pair in each.items()):
        if merged.setdefault(name, digest) != digest:
            problems.append(f"{name} changed during the run, or differs between workers")
    return dict(sorted(merged.items()))


def _with_one_package(subjects: dict[str, str], run: Predicate) -> dict[str, str]:
    """Hosts package the same weights with their own manifests. The subject is the package that was loaded cleanly."""
    packages: dict[str, dict[str, str]] = {}
    for name, digest in subjects.items():
        if name.startswith("packages/"):
            folder, _, file = name.rpartition("/")
            packages.setdefault(folder, {})[file] = digest
    judged = [run.evidence[j.evidence] for result in run.results if not result.control for j in result.judgements]
    loaded = [evidence.data["expected_files"] for evidence in judged if evidence.kind == "CleanLoad"]
    chosen = max(packages, key=lambda folder: packages[folder] in loaded, default=None)
    return {
        name: d for name, d in subjects.items() if not name.startswith("packages/") or name.startswith(f"{chosen}/")
    }
