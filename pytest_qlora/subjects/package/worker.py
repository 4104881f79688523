"""Load a package with plain PEFT and `generate`, in a fresh interpreter."""

import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_qlora.core.files import folder_digests
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.data.fingerprint import weights_fingerprint
from pytest_qlora.lab.worker import progress
from pytest_qlora.subjects.package.evidence import CleanLoad, CleanLoadJob, JudgedAnswer, Replayed

if TYPE_CHECKING:
    from pytest_qlora.engine.worker.engine import Engine


_NOISE_BATCH_ROWS = 3
"""How many other prompts share the batch when measuring how far a change of batch moves the logits."""
_MIN_RELATIVE_NOISE = 1e-4
"""The least noise, as a share of the largest logit. Rounding adds up over the layers to about this, even in float32."""


def clean_load(job: CleanLoadJob) -> CleanLoad:
    """Compare the hashes of the files and the base. If they match, load the package and repeat the judged answers."""
    hashes = CleanLoad(
        expected_files=job.expected_files,
        found_files=folder_digests(job.package.path),
        expected_base=job.expected_base,
        found_base=weights_fingerprint(job.model.folder.path),
    )
    if hashes.found_files != hashes.expected_files or hashes.found_base != hashes.expected_base:
        return hashes

    gc.disable()  # Importing creates millions of objects and hardly any garbage.
    from pytest_qlora.engine.worker.shared import engine_for
    from pytest_qlora.lab.worker.attach import loading_problems

    gc.enable()

    engine = engine_for(job.model, job.package, fast=False)  # A control that runs next can reuse the loaded base.
    replayed = []
    for start in range(0, len(job.answers), job.batch_size):
        progress.report(start, len(job.answers))
        replayed += _replay(engine, job.answers[start : start + job.batch_size])
        if job.until_a_change and any(row.changed for row in replayed):
            break
    problems = loading_problems(engine.model, job.package.path)
    return hashes.model_copy(update={"key_problems": problems, "replayed": replayed})


def _replay(engine: "Engine", answers: Sequence[JudgedAnswer]) -> list[Replayed]:
    """Generate one batch of answers again. Where an answer changes, measure how close to a tie the change was."""
    import torch

    prompts = [encode_prompt(answer.row, engine.tokenizer) for answer in answers]
    lengths = [len(answer.generation.tokens) for answer in answers]
    generated = engine.extend(prompts, max(lengths))
    replayed = []
    for answer, prompt, length, (tokens, finite) in zip(answers, prompts, lengths, generated, strict=True):
        judged, gap, noise = answer.generation, 0.0, 0.0
        pairs = enumerate(zip(judged.tokens, tokens, strict=False))
        if (fork := next((at for at, (then, now) in pairs if then != now), None)) is not None:
            # Other kernels round differently, so a near tie can go either way.
            prefix = [*prompt, *judged.tokens[:fork]]
            alone = engine.last_logits([prefix], 1)[0, 0].float()
            together = engine.last_logits([prefix, *prompts[:_NOISE_BATCH_ROWS]], 1)[0, 0].float()
            step = max(torch.finfo(engine.model.dtype).eps, _MIN_RELATIVE_NOISE) * float(alone.abs().max())
            gap = float(alone.max() - alone[judged.tokens[fork]])
            noise = max(step, float((alone - together).abs().max()))
        elif judged.truncated and len(tokens) > length:  # Another row of the batch was allowed more tokens.
            tokens = tokens[:length]
        replayed.append(
            Replayed(
                cohort=answer.cohort,
                line=answer.row.line,
                judged=judged,
                reloaded=engine.markup.generation(answer.row, prompt, tokens, finite=finite),
                logit_gap=gap,
                logit_noise=noise,
            )
        )
    return replayed
