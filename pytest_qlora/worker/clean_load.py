"""Loading a package in an interpreter that has seen nothing else."""

from typing import TYPE_CHECKING

from pytest_qlora.core.evidence.package import CleanLoad, Replayed
from pytest_qlora.core.files import folder_digests
from pytest_qlora.core.jobs.completions import CleanLoadJob, JudgedBatch
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.data.fingerprint import weights_fingerprint
from pytest_qlora.worker import progress

if TYPE_CHECKING:
    from pytest_qlora.worker.engine import Engine


def clean_load(job: CleanLoadJob) -> CleanLoad:
    hashes = CleanLoad(
        expected_files=job.expected_files,
        found_files=folder_digests(job.package.path),
        expected_base=job.expected_base,
        found_base=weights_fingerprint(job.model.folder.path),
    )
    if hashes.found_files != hashes.expected_files or hashes.found_base != hashes.expected_base:
        return hashes

    from pytest_qlora.worker.attach import loading_problems
    from pytest_qlora.worker.engine import Engine

    engine = Engine(job.model, job.package.path, fast=True)
    replayed = []
    for done, batch in enumerate(job.batches):
        progress.report(done, len(job.batches))
        replayed += _replay(engine, batch)
    problems = loading_problems(engine.model, job.package.path)
    return hashes.model_copy(update={"key_problems": problems, "replayed": replayed})


def _replay(engine: "Engine", batch: JudgedBatch) -> list[Replayed]:
    prompts = [encode_prompt(row, engine.tokenizer) for row in batch.rows]
    generated = engine.generate(prompts, batch.max_new_tokens)
    replayed = []
    for row, prompt, judged, reloaded in zip(batch.rows, prompts, batch.generations, generated, strict=True):
        gap = noise = 0.0
        pairs = enumerate(zip(judged.tokens, reloaded.tokens, strict=False))
        if (fork := next((at for at, (then, now) in pairs if then != now), None)) is not None:
            # Some GPU kernels do not repeat exactly, so a near tie can fall either way. Measure how near.
            prefix = [*prompt, *judged.tokens[:fork]]
            alone = engine.last_logits([prefix], 1)[0, 0].float()
            together = engine.last_logits([prefix, *prompts], 1)[0, 0].float()
            gap, noise = float(alone.max() - alone[judged.tokens[fork]]), float((alone - together).abs().max())
        replayed.append(
            Replayed(
                cohort=batch.cohort, line=row.line, judged=judged, reloaded=reloaded, logit_gap=gap, logit_noise=noise
            )
        )
    return replayed
