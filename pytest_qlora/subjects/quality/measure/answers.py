"""Gets the answers of the base and the candidate to a cohort's rows, from this machine or from a server."""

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
"""What each scorer looks for in an answer. The engine uses this to tell whether a cut answer is unfinished."""
_ANSWERS_SHOWN = 5
"""How many answers the adapter generates for a cohort that is scored by logits, to show beside the base's."""
_UNSCORED_TOKENS = 8
"""The length of the base's answers where the scorer does not read them.

They are needed only as text on which to compare a merged model's logits.
"""


@dataclass(frozen=True)
class AnswerSource:
    """Where the answers of the base and of the candidate come from.

    A model that has a server is asked there, unless the scorer needs logits. Otherwise it runs on this machine.
    """

    lab: Lab
    base: ServedModel | None = None
    candidate: ServedModel | None = None

    def of_the_base(self, samples: Sequence[Sample]) -> list[Completions]:
        return self._collect(self.base, samples, "the base", None, functools.partial(base_completions, self.lab))

    def of_the_candidate(self, samples: Sequence[Sample], fault: Fault | None = None) -> list[Completions]:
        who = "the control" if fault else "the candidate"

        def locally(rest: Sequence[Sample]) -> list[Completions]:
            return tuned_completions(self.lab, rest, candidate(self.lab, fault), who, fault=fault)

        # A server cannot be given a zeroed adapter, so the served base answers in the candidate's place.
        server = self.base if isinstance(fault, ZeroedAdapter) else self.candidate
        return self._collect(server, samples, who, fault, locally)

    def _collect(
        self,
        server: ServedModel | None,
        samples: Sequence[Sample],
        who: str,
        fault: Fault | None,
        locally: Callable[[Sequence[Sample]], list[Completions]],
    ) -> list[Completions]:
        """Get each sample's answers from `server` where that is possible, and from `locally` otherwise."""
        if server is None:
            return locally(samples)

        def from_server(parts: list[Sample]) -> list[Completions]:
            return [server.completions(part, _job(self.lab, part, who, self.lab.model, None), fault) for part in parts]

        by_logits = [sample for sample in samples if sample.table.scorer in BY_LOGITS]
        local = iter(locally(by_logits) if by_logits else ())
        return [next(local) if s.table.scorer in BY_LOGITS else _round_by_round([s], from_server)[0] for s in samples]


@cached_on_the_lab
def answer_source(lab: Lab) -> AnswerSource:
    """Return the source of answers that the recipe asks for: its `[scoring]` server, or else this machine."""
    return AnswerSource(lab, *served_models(lab)) if lab.recipe.scoring else AnswerSource(lab)


def base_completions(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    """Generate the base's answers to each sample on this machine."""
    return _round_by_round(samples, functools.partial(_generate_with_base, lab))


def tuned_completions(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    *,
    model: ModelSpec | None = None,
    shown: int = _ANSWERS_SHOWN,
    fault: Fault | None = None,
) -> list[Completions]:
    """Generate answers on this machine with an adapter on the base, or with another `model`, such as a merged one.

    A `fault` that changes behaviour is planted while the model generates.
    """
    return _round_by_round(samples, lambda parts: _generate_with_tuned(lab, parts, adapter, who, model, shown, fault))


def _round_by_round(samples: Sequence[Sample], work: Callable[[list[Sample]], list[Completions]]) -> list[Completions]:
    """Run `work` on each round of each sample separately, and join each sample's results again."""
    parts = [sample.parts() for sample in samples]
    done = iter(work([part for each in parts for part in each]))
    return [functools.reduce(Completions.followed_by, [next(done) for _ in each]) for each in parts]


def _generate_with_base(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    jobs = [_job(lab, sample, "the base", lab.model, None) for sample in samples]
    for at, table in enumerate(sample.table for sample in samples):
        if table.scorer in BY_LOGITS - {LIKELIHOOD, KL}:
            jobs[at] = jobs[at].model_copy(update={"max_new_tokens": min(table.answer_room, _UNSCORED_TOKENS)})
    return _with_log_probabilities(lab, samples, jobs, lab.workers.measure_all(jobs), {})


def _generate_with_tuned(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    model: ModelSpec | None,
    shown: int,
    fault: Fault | None,
) -> list[Completions]:
    need_base = [sample for sample in samples if sample.table.scorer in (LIKELIHOOD, KL)]
    bases = dict(zip((sample.name for sample in need_base), base_completions(lab, need_base), strict=True))
    jobs = [_job(lab, sample, who, model or lab.model, adapter) for sample in samples]
    for at, sample in enumerate(samples):
        if sample.table.scorer == LIKELIHOOD:
            jobs[at] = jobs[at].model_copy(update={"base": bases[sample.name], "shown": shown})
        elif sample.table.scorer in BY_LOGITS:  # The package check needs a few answers to reproduce.
            jobs[at] = jobs[at].model_copy(update={"rows": lab.pin(sample.rows[: max(1, shown)])})
        else:
            jobs[at] = jobs[at].model_copy(update={"steering": steering_for(lab, fault, sample)})
    return _with_log_probabilities(lab, samples, jobs, lab.workers.measure_all(jobs), bases)


def _job(lab: Lab, sample: Sample, who: str, model: ModelSpec, adapter: Adapter | None) -> CompleteJob:
    """Build the job that generates one model's answers to a sample. `who` names the model in the progress line."""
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


def _with_log_probabilities(
    lab: Lab,
    samples: Sequence[Sample],
    generating: Sequence[CompleteJob],
    done: Sequence[Completions],
    bases: Mapping[str, Completions],
) -> list[Completions]:
    """Add the log-probabilities that the perplexity, multiple-choice and KL scorers need to the completions `done`.

    `generating` has the job that produced each of them, which names the model. `bases` has the base's completions by
    sample name, and is empty when the model is the base itself.
    """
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
        else:  # This is KL of the base against itself, which is zero.
            own = (done[at].generations[index] for index in range(len(rows)))
            forced[at] = [[Forced(nats=0 if g.finite else float("nan"), tokens=len(g.tokens))] for g in own]
    forced |= {at: found.rows for at, found in zip(jobs, lab.workers.measure_all(list(jobs.values())), strict=True)}
    return [one.model_copy(update={"forced": forced[at]}) if at in forced else one for at, one in enumerate(done)]
