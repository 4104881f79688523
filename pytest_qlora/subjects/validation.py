"""Find every problem in a recipe before anything is measured."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.defaults import bf16_problems
from pytest_qlora.core.errors import BadInput, BadRecipe
from pytest_qlora.core.recipe import LIBRARY_TABLES, CohortTable, Recipe, read_tables, salvage_recipe
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.text import nearest
from pytest_qlora.core.usercode import builds_dpo, locate
from pytest_qlora.data.adapter_files import read_adapter
from pytest_qlora.data.base_files import is_commit, is_hub_id
from pytest_qlora.lab.evidence import LibraryTablesJob, MachineJob
from pytest_qlora.lab.jobs import Job
from pytest_qlora.lab.lab import Lab, workers_for
from pytest_qlora.lab.mode import mode_problems
from pytest_qlora.lab.progress import ProgressLine
from pytest_qlora.subjects.environment.measure import read_lock
from pytest_qlora.subjects.preference.pairs import evaluation_problems
from pytest_qlora.subjects.quality.measure.lm_eval import benchmark_problems
from pytest_qlora.subjects.quality.scorers.scoring import BUILT_IN, NEED_A_REFERENCE


def open_lab(
    file: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    needs: Callable[[Recipe], Mapping[str, str]] = lambda recipe: {},
    fresh_since: float = 0,
    progress: ProgressLine | None = None,
) -> Lab:
    """Read a recipe and return its lab. Raise BadRecipe, listing all problems, if the recipe has any.

    `overrides` replaces whole tables. `needs` returns the tables that must be present, each with the name of what reads
    it.
    """
    tables = read_tables(file) | dict(overrides or {})
    recipe, problems = salvage_recipe(tables, file)
    lab = Lab(recipe, workers_for(recipe, fresh_since=fresh_since, progress=progress))
    problems += [f"{table}: missing; {why} reads it" for table, why in needs(recipe).items() if table not in tables]
    if problems := lab_problems(lab, problems):
        raise BadRecipe(file.name, problems)
    return lab


def lab_problems(lab: Lab, known: Sequence[str] = ()) -> list[str]:
    """Return the `known` problems from parsing and all further ones. The base is downloaded only if there are none."""
    problems = [
        *known,
        *library_problems(lab),
        *_device_problems(lab),
        *_file_problems(lab),
        *_probe_problems(lab.recipe),
    ]
    if not any(problem.startswith(("base:", "base.model", "base.revision")) for problem in problems):
        problems += _base_problems(lab, download=not problems)
    return problems or [*evaluation_problems(lab), *mode_problems(lab)]


def library_problems(lab: Lab) -> list[str]:
    """Return the settings that transformers, PEFT or TRL would refuse or silently ignore."""
    label = "checking the recipe"
    jobs: list[Job[Any]] = [MachineJob(label=label), library_tables_job(lab, label)]
    # The two jobs run together, because starting the worker is most of their cost.
    return list(lab.workers.measure_all(jobs)[1].problems)


def library_tables_job(lab: Lab, label: str) -> LibraryTablesJob:
    """Return the job that validates the recipe's tables against the libraries that read them."""
    recipe = lab.recipe
    tables = {name: table for name in LIBRARY_TABLES if (table := getattr(recipe, name)) is not None}
    dpo = False
    if recipe.trainer:
        with contextlib.suppress(BadInput):  # `_file_problems` reports a trainer that cannot be read.
            dpo = builds_dpo(recipe.trainer.build, recipe.root)
    # `default=str` converts TOML dates, which have no JSON form.
    return LibraryTablesJob(label=label, tables=json.loads(json.dumps(tables, default=str)), dpo=dpo)


def _problems_from(key: str, action: Callable[..., object], *arguments: object) -> list[str]:
    """Call `action`, and return any BadInput that it raises as a problem of the recipe's `key`."""
    try:
        action(*arguments)
    except BadInput as error:
        return [f"{key}: {error}"]
    return []


def _base_problems(lab: Lab, *, download: bool) -> list[str]:
    base = lab.recipe.base
    if not is_hub_id(base.model, lab.recipe.root):
        return _problems_from("base.model", lambda: lab.base)
    if is_commit(base.revision):
        return _problems_from("base.model", lambda: lab.base) if download else []
    given = f'"{base.revision}" can move' if base.revision else "missing"
    folder = "" if base.revision else f' (or, if "{base.model}" is meant as a folder, that folder is missing)'
    return [f"base.revision: {given}; pin a 40-character commit{folder}"]


def _device_problems(lab: Lab) -> list[str]:
    card = lab.recipe.target.card
    if card and not card.bf16:
        return bf16_problems(lab.recipe, f"the {card.name}")
    return [] if lab.machine.bf16 else bf16_problems(lab.recipe, f"this {lab.machine.name}")


def _file_problems(lab: Lab) -> Iterator[str]:
    recipe = lab.recipe
    if recipe.trainer:
        yield from _problems_from("trainer.build", locate, recipe.trainer.build, recipe.root)
    if recipe.adapter:
        yield from _problems_from("adapter.path", read_adapter, recipe.path(recipe.adapter.path))
    if recipe.environment.lock:
        yield from _problems_from("environment.lock", read_lock, recipe.path(recipe.environment.lock))
    template = (recipe.training or {}).get("chat_template_path")
    if isinstance(template, str) and not recipe.path(template).is_file():
        yield f"training.chat_template_path: no such file: {template}"
    if recipe.data:
        for key in ("train", "validation"):
            yield from _row_problems(lab, f"data.{key}", getattr(recipe.data, key), recipe.data, "train on")
    for name, cohort in recipe.cohorts.items():
        yield from _cohort_problems(lab, f"cohorts.{name}", cohort)


def _cohort_problems(lab: Lab, table: str, cohort: CohortTable) -> Iterator[str]:
    if cohort.lm_eval:
        yield from (f"{table}.{problem}" for problem in benchmark_problems(lab, cohort))
        return
    if ":" in cohort.scorer or cohort.scorer.endswith(".py"):
        yield from _problems_from(f"{table}.scorer", locate, cohort.scorer, lab.recipe.root)
    elif cohort.scorer not in BUILT_IN:
        known = nearest(cohort.scorer, BUILT_IN) or f'; use {", ".join(BUILT_IN)} or "path.py:function"'
        yield f'{table}.scorer: unknown scorer "{cohort.scorer}"{known}'
    purpose = "compare with" if cohort.scorer in NEED_A_REFERENCE else None
    for key in ("data", "validation"):
        yield from _row_problems(lab, f"{table}.{key}", getattr(cohort, key), cohort, purpose)


def _row_problems(lab: Lab, key: str, location: str | None, source: RowSource, purpose: str | None) -> list[str]:
    """Return the problems of one data file. If its rows need answers, `purpose` completes "no answer to ..."."""
    if location is None:
        return []
    if unreadable := _problems_from(key, lab.rows, location, source):
        return unreadable
    for row in lab.rows(location, source) if purpose else []:
        # A cohort may not have an empty reference, which every answer would contain. Empty answers in training rows are
        # left to the data contract.
        if not row.has_answer or (isinstance(source, CohortTable) and not (row.reference or "").strip()):
            return [f"{key}: {location}, line {row.line}: no answer to {purpose}"]
    return []


def _probe_problems(recipe: Recipe) -> Iterator[str]:
    probe = recipe.probe
    if probe.ranks is not None and len(set(probe.ranks)) < 2:
        yield "probe.ranks: needs at least two different ranks"
    if probe.cohort is not None and probe.cohort not in recipe.cohorts:
        yield f'probe.cohort: there is no cohort "{probe.cohort}"{nearest(probe.cohort, recipe.cohorts)}'
    if probe.seeds is not None and len(set(probe.seeds)) < len(probe.seeds):
        yield "probe.seeds: a seed is listed twice"
