"""What base and candidate answer on a cohort's rows: generated on this machine, or asked of a server."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.engine.evidence import Awaited, CompleteJob, Completions, DivergenceJob, Forced, ForcedJob, ForcedRows
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.faults import Fault, ZeroedAdapter
from pytest_qlora.lab.jobs import Job, ModelSpec
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.measure.samples import Sample
from pytest_qlora.subjects.quality.measure.server import ServedModel, served_models
from pytest_qlora.subjects.quality.measure.steering import steering_for
from pytest_qlora.subjects.quality.scorers.scoring import KL, LIKELIHOOD, MULTIPLE_CHOICE, PERPLEXITY, row_options

_AWAITED: dict[str, Awaited] = {
    "contains": "mention",
    "number": "end",
    "json": "json",
    "json_schema": "json",
    "json_match": "json",
}
_SHOWN = 5
"""For a likelihood cohort, how many of the adapter's answers are generated, to show beside the base's."""
_UNSCORED_TOKENS = 8
"""Where given answers are scored, the base's own are needed only as text to compare a merge's logits on."""


def _job(lab: Lab, sample: Sample, who: str, model: ModelSpec, adapter: Adapter | None) -> CompleteJob:
    table = sample.table
    reads_answers = table.scorer not in BY_LOGITS
    return CompleteJob(
        label=f"scoring {who} on {sample.name}",
        model=model,
        adapter=adapter.pinned if adapter else None,
        rows=lab.pin(sample.rows),
        max_new_tokens=table.ceiling if reads_answers else table.answer_room,
        answer_tokens=table.answer_room if reads_answers else None,
        fits_references=reads_answers and not (table.answer_tokens or table.max_new_tokens),
        awaits=_AWAITED.get(table.scorer, "reference"),
        batch_size=lab.batch_size(table),
        likelihood=table.scorer == LIKELIHOOD,
    )


def _round_by_round(samples: Sequence[Sample], work: Callable[[list[Sample]], list[Completions]]) -> list[Completions]:
    parts = [sample.parts() for sample in samples]
    done = iter(work([part for each in parts for part in each]))
    return [functools.reduce(Completions.followed_by, [next(done) for _ in each]) for each in parts]


def base_completions(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    return _round_by_round(samples, functools.partial(_of_the_base, lab))


def _of_the_base(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    jobs = [_job(lab, sample, "the base", lab.model, None) for sample in samples]
    for at, table in enumerate(sample.table for sample in samples):
        if table.scorer in BY_LOGITS - {LIKELIHOOD, KL}:
            jobs[at] = jobs[at].model_copy(update={"max_new_tokens": min(table.answer_room, _UNSCORED_TOKENS)})
    return with_forced(lab, samples, jobs, lab.workers.measure_all(jobs), {})


def tuned_completions(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    *,
    model: ModelSpec | None = None,
    shown: int = _SHOWN,
    fault: Fault | None = None,
) -> list[Completions]:
    """The work of an adapter on the base, or of another `model` such as a merged one.

    A `fault` of behaviour is planted in what it generates.
    """
    return _round_by_round(samples, lambda parts: _of_a_tune(lab, parts, adapter, who, model, shown, fault))


def _of_a_tune(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    model: ModelSpec | None,
    shown: int,
    fault: Fault | None,
) -> list[Completions]:
    followed = [sample for sample in samples if sample.table.scorer in (LIKELIHOOD, KL)]
    bases = dict(zip((sample.name for sample in followed), base_completions(lab, followed), strict=True))
    jobs = [_job(lab, sample, who, model or lab.model, adapter) for sample in samples]
    for at, sample in enumerate(samples):
        if sample.table.scorer == LIKELIHOOD:
            jobs[at] = jobs[at].model_copy(update={"base": bases[sample.name], "shown": shown})
        elif sample.table.scorer in BY_LOGITS:  # A clean load needs some answers to repeat.
            jobs[at] = jobs[at].model_copy(update={"rows": lab.pin(sample.rows[: max(1, shown)])})
        else:
            jobs[at] = jobs[at].model_copy(update={"steering": steering_for(lab, fault, sample)})
    return with_forced(lab, samples, jobs, lab.workers.measure_all(jobs), bases)


@dataclass(frozen=True)
class Answers:
    """Where each side's answers come from: its server, or this machine if it has none or a scorer needs logits."""

    lab: Lab
    base: ServedModel | None = None
    candidate: ServedModel | None = None

    def of_the_base(self, samples: Sequence[Sample]) -> list[Completions]:
        return self._from(self.base, samples, "the base", None, functools.partial(base_completions, self.lab))

    def of_the_candidate(self, samples: Sequence[Sample], fault: Fault | None = None) -> list[Completions]:
        who = "the control" if fault else "the candidate"

        def here(rest: Sequence[Sample]) -> list[Completions]:
            return tuned_completions(self.lab, rest, candidate(self.lab, fault), who, fault=fault)

        # An adapter that does nothing is, on a server, the base under the candidate's name.
        server = self.base if isinstance(fault, ZeroedAdapter) else self.candidate
        return self._from(server, samples, who, fault, here)

    def _from(
        self,
        server: ServedModel | None,
        samples: Sequence[Sample],
        who: str,
        fault: Fault | None,
        here: Callable[[Sequence[Sample]], list[Completions]],
    ) -> list[Completions]:
        if server is None:
            return here(samples)

        def there(parts: list[Sample]) -> list[Completions]:
            return [server.completions(part, _job(self.lab, part, who, self.lab.model, None), fault) for part in parts]

        by_logits = [sample for sample in samples if sample.table.scorer in BY_LOGITS]
        local = iter(here(by_logits) if by_logits else ())
        return [next(local) if s.table.scorer in BY_LOGITS else _round_by_round([s], there)[0] for s in samples]


@cached_on_the_lab
def recipe_answers(lab: Lab) -> Answers:
    """Return the source of answers that the recipe asks for: its `[scoring]` server, or else this machine."""
    return Answers(lab, *served_models(lab)) if lab.recipe.scoring else Answers(lab)


def with_forced(
    lab: Lab,
    samples: Sequence[Sample],
    generating: Sequence[CompleteJob],
    done: Sequence[Completions],
    bases: Mapping[str, Completions],
) -> list[Completions]:
    """`generating` names each sample's model. `bases` is empty where that model is the base itself."""
    jobs: dict[int, Job[ForcedRows]] = {}
    forced: dict[int, list[list[Forced]]] = {}
    for at, (sample, job) in enumerate(zip(samples, generating, strict=True)):
        table, rows = sample.table, sample.rows
        if table.scorer not in (PERPLEXITY, MULTIPLE_CHOICE, KL):
            continue
        shared: dict[str, Any] = {"label": job.label, "model": job.model, "adapter": job.adapter}
        shared |= {"rows": lab.pin(rows), "batch_size": lab.batch_size(table)}
        if table.scorer == PERPLEXITY:
            jobs[at] = ForcedJob(**shared)
        elif table.scorer == MULTIPLE_CHOICE:
            jobs[at] = ForcedJob(**shared, choices=[row_options(lab, table, row)["choices"][0] for row in rows])
        elif base := bases.get(sample.name):
            answers = [base.generations[index].tokens for index in range(len(rows))]
            jobs[at] = DivergenceJob(**shared, base=lab.model, answers=answers)
        else:
            own = (done[at].generations[index] for index in range(len(rows)))
            forced[at] = [[Forced(nats=0 if g.finite else float("nan"), tokens=len(g.tokens))] for g in own]
    forced |= {at: found.rows for at, found in zip(jobs, lab.workers.measure_all(list(jobs.values())), strict=True)}
    return [one.model_copy(update={"forced": forced[at]}) if at in forced else one for at, one in enumerate(done)]
