"""Adding to a model's completions what the perplexity, multiple_choice and kl scorers read."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_qlora.core.evidence.cohorts import Completions, Forced, ForcedRows
from pytest_qlora.core.jobs.completions import CompleteJob
from pytest_qlora.core.jobs.forced import DivergenceJob, ForcedJob
from pytest_qlora.core.jobs.job import Job
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.samples import Sample
from pytest_qlora.measure.scorers import KL, MULTIPLE_CHOICE, PERPLEXITY, row_options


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
