"""Compare a merged model with the judged candidate: its logits on a few rows, and its scores on every cohort."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from pytest_qlora.core.files import json_digest
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.rows import Row, evenly
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, Adapter
from pytest_qlora.data.model_folder import declared_stop_tokens, is_stored_quantized
from pytest_qlora.engine.evidence import Completions
from pytest_qlora.lab.candidate import candidate, planted
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.lab import Lab, measure_together
from pytest_qlora.subjects.merge.evidence import (
    Differences,
    Fit,
    Grid,
    Logits,
    LogitsJob,
    Merged,
    MergedScores,
    Reference,
    ReferenceJob,
)
from pytest_qlora.subjects.merge.faults import AppliedTwice, LostTune
from pytest_qlora.subjects.merge.folder import folder_spec, merge_job, merged_folder
from pytest_qlora.subjects.quality.measure.answers import base_completions, tuned_completions
from pytest_qlora.subjects.quality.measure.cohorts import applicable_samples, paired
from pytest_qlora.subjects.quality.measure.samples import Sample, gate_sample
from pytest_qlora.subjects.quality.scorers.scoring import LIKELIHOOD, score

_ANSWER_TOKENS = 16
"""How many tokens of each answer have their logits compared."""
_DEFAULT_QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
"""The quantization with which `quantization_nats` is measured if the recipe has none."""


def merged_model(lab: Lab, fault: Fault | None = None) -> Merged:
    """Merge the candidate, or take the recipe's merged folder, and compare it with the judged candidate."""
    adapter = candidate(lab, fault)
    whole = {sample.name: sample for sample in applicable_samples(lab)}
    samples = [gate_sample(lab, name).through(1) for name in lab.recipe.row_cohorts]
    into = None if lab.recipe.merge.path else lab.recipe.merge.into
    logits = _LogitSource(lab, adapter, samples)
    if isinstance(fault, LostTune):
        folder, spec, differences = lab.base_folder, folder_spec(lab, lab.model.folder), None
    else:
        if not lab.recipe.merge.path:
            # Take the judged logits first, so that the merge can reuse the base that they load.
            logits.judged  # noqa: B018
        made = merged_folder(lab, adapter, planted=adapter is not candidate(lab))
        folder, spec, differences = made.path, made.spec(lab), made.differences(lab)
        if not differences.loadable:
            return _unloadable_evidence(folder, into, differences)

    # Take these logits before the merged model is loaded, so that it can stay loaded for scoring.
    logits.original  # noqa: B018
    if isinstance(fault, AppliedTwice):
        # transformers cannot load DoRA's magnitudes, so a DoRA adapter is planted without them.
        again = planted(lab, adapter, "plain") if adapter.config.get("use_dora") else adapter
        found = logits.of_temporary_folder(
            [spec.folder.digest, again.digest], lambda to: _link_both(folder, again.path, to)
        )
    else:
        found = logits.of(spec, "the merged model")

    fit, on_original = _fit(logits.judged, found.values), False
    if logits.original and (other := _fit(logits.original, found.values)).aside_nats < fit.aside_nats:
        fit, on_original = other, True
    quantized, planted_in_folder = is_stored_quantized(folder), isinstance(fault, LostTune | AppliedTwice)
    ended = {g.tokens[-1] for done in logits.tuned for g in done.generations.values() if not g.truncated}

    def with_scores(merged: Merged, rows: Sequence[Sample]) -> Merged:
        """Add the scores on these rows, replacing any earlier scores of the same cohorts."""
        cohorts = merged.cohorts | _scores(lab, rows, adapter, spec, on_original)
        rounds = {name: cohort.round.number for name, cohort in cohorts.items() if cohort.round}
        merged = merged.model_copy(update={"cohorts": cohorts})
        return merged.continued_by(lambda names: with_scores(merged, [whole[n].through(rounds[n] + 1) for n in names]))

    unscored = Merged(
        path=folder,
        into=into,
        quantized=quantized,
        holds_adapter_files=found.adapter_applied,
        missing_stop_tokens=sorted(ended - set(declared_stop_tokens(folder))),
        retokenized_rows=found.retokenized_rows,
        positions=len(found.values),
        finite=bool(np.isfinite(found.values).all()),
        fit=fit,
        on_original_base=on_original,
        noise_nats=_distance(logits.judged.tuned, logits.judged.rebatched or logits.judged.tuned),
        quantization_nats=logits.quantization_nats() if quantized or logits.original else 0,
        ways={} if planted_in_folder else logits.ways(into, found.values),
        cohorts={},
        differences=differences,
    )
    if planted_in_folder:
        return unscored
    return with_scores(unscored, [sample for sample in samples if sample.name in whole])


def _unloadable_evidence(folder: Path, into: str | None, differences: Differences) -> Merged:
    """Return the evidence for a folder that cannot be loaded. Every measured field is zero or empty."""
    nothing = {"holds_adapter_files": False, "missing_stop_tokens": [], "finite": True, "on_original_base": False}
    zeros = dict.fromkeys(("retokenized_rows", "positions", "noise_nats", "quantization_nats"), 0)
    known = {"path": folder, "into": into, "quantized": is_stored_quantized(folder), "differences": differences}
    fit = Fit(**dict.fromkeys(Fit.model_fields, 0))
    return Merged.model_validate(known | nothing | zeros | {"fit": fit, "ways": {}, "cohorts": {}})


def _rows_and_answers(
    samples: Sequence[Sample], bases: Sequence[Completions], tuned: Sequence[Completions], most: int
) -> tuple[list[Row], list[list[int]]]:
    """Pick about `most` rows evenly over the cohorts, each with the start of the judged answer, or else the base's."""
    rows, answers = [], []
    for sample, before, after in zip(samples, bases, tuned, strict=True):
        for index in evenly(range(len(sample.rows)), math.ceil(most / len(samples))):
            rows.append(sample.rows[index])
            answers.append((after.generations.get(index) or before.generations[index]).tokens[:_ANSWER_TOKENS])
    return rows, answers


class _LogitSource:
    """Measures the judged model's logits, and other models' logits on the same tokens."""

    def __init__(self, lab: Lab, adapter: Adapter, samples: Sequence[Sample]) -> None:
        self.lab, self.adapter, self._samples = lab, adapter, samples

    @cached_property
    def tuned(self) -> list[Completions]:
        return tuned_completions(self.lab, self._samples, self.adapter, "the candidate")

    @cached_property
    def _reference(self) -> ReferenceJob:
        lab, label = self.lab, "taking the judged model's logits"
        rows, answers = _rows_and_answers(
            self._samples, base_completions(lab, self._samples), self.tuned, lab.recipe.merge.rows
        )
        return ReferenceJob(
            label=label, model=lab.model, adapter=self.adapter.pinned, rows=lab.pin(rows), answers=answers
        )

    @cached_property
    def judged(self) -> Reference:
        return self.lab.workers.measure(self._reference)

    @cached_property
    def original(self) -> Reference | None:
        """The logits of the adapter on the unquantized base. None unless the recipe quantizes the base on loading."""
        lab, label = self.lab, "taking logits on the unquantized base"
        if not lab.model.quantization or is_stored_quantized(lab.base_folder):
            return None
        unquantized = folder_spec(lab, lab.model.folder)
        changes = {"model": unquantized, "watched": self.judged.script.watched, "label": label}
        # Measuring this now saves the LostTune control from loading the base again.
        lost_tune = self._job(unquantized, "the unquantized base")
        return measure_together(lab, self._reference.model_copy(update=changes), [lost_tune])

    def _job(self, model: ModelSpec, who: str) -> LogitsJob:
        rows, script = self._reference.rows, self.judged.script
        return LogitsJob(label=f"taking the logits of {who}", model=model, rows=rows, script=script)

    def of(self, model: ModelSpec, who: str) -> Logits:
        return self.lab.workers.measure(self._job(model, who))

    def of_temporary_folder(self, identity: object, build: Callable[[Path], object]) -> Logits:
        """Return the logits of a temporary folder.

        `build` makes the folder, and is called only if they are not cached.
        """
        with tempfile.TemporaryDirectory(dir=self.lab.workers.scratch) as scratch:
            folder = Pinned(path=Path(scratch, "model"), digest=json_digest(identity))
            job = self._job(folder_spec(self.lab, folder), "another merge")
            if cached := self.lab.workers.cached(job):
                return cached
            build(folder.path)
            return self.lab.workers.measure(job)

    def quantization_nats(self) -> float:
        """Return how far quantizing moves the base's logits."""
        if self.original:
            return _distance(self.judged.base, self.original.base)
        if is_stored_quantized(self.lab.base_folder):
            return 0
        quantized = self.lab.model.model_copy(update={"quantization": _DEFAULT_QUANTIZATION})
        return _distance(self.judged.base, self.of(quantized, "the base in NF4").values)

    def ways(self, into: str | None, found: Grid) -> dict[str, float]:
        """Return how far this merge, and each other way to merge a quantized base, is from the judged model."""
        ways = {into or "given": found}
        if self.original:
            ways.setdefault("original", self.original.tuned)  # Apart from rounding, that merge would give these logits.
            if "dequantized" not in ways:
                job = merge_job(self.lab, self.adapter, "dequantized")
                ways["dequantized"] = self.of_temporary_folder(
                    job.digest(), lambda to: self.lab.workers.measure(job.model_copy(update={"output": to}))
                ).values
        return {way: _distance(self.judged.tuned, values) for way, values in ways.items()}


def _link_both(merged: Path, adapter: Path, folder: Path) -> None:
    """Fill a new folder with links to the merged model's files and the adapter's."""
    folder.mkdir()
    for name, file in ({f.name: f for f in merged.iterdir()} | {n: adapter / n for n in (CONFIG, WEIGHTS)}).items():
        (folder / name).symlink_to(file.absolute())


def _distance(first: Grid, second: Grid) -> float:
    return float(np.sqrt(np.mean(np.subtract(first, second) ** 2)))


def _fit(reference: Reference, values: Grid) -> Fit:
    tune, moved = np.subtract(reference.tuned, reference.base), np.subtract(values, reference.base)
    kept = float((moved * tune).sum() / ((tune**2).sum() or 1))
    return Fit(
        effect_nats=_distance(reference.tuned, reference.base),
        drift_nats=_distance(values, reference.tuned),
        kept=kept,
        aside_nats=float(np.sqrt(np.mean((moved - kept * tune) ** 2))),
        from_doubled_nats=_distance(values, reference.doubled),
    )


def _scores(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter,
    model: ModelSpec,
    on_original: bool,
) -> dict[str, MergedScores]:
    bases, tuned = base_completions(lab, samples), tuned_completions(lab, samples, adapter, "the candidate")
    # A likelihood cohort scores the base's own output, so it must use the base that the adapter was merged into.
    merged_lab = Lab(lab.recipe.model_copy(update={"quantization": None}), lab.workers) if on_original else lab
    merged = tuned_completions(merged_lab, samples, None, "the merged model", model=model, shown=0)
    by_likelihood = [sample for sample in samples if sample.table.scorer == LIKELIHOOD]
    own = dict(zip((sample.name for sample in by_likelihood), base_completions(merged_lab, by_likelihood), strict=True))
    return {
        sample.name: MergedScores(
            **dict(paired(lab, sample, own.get(sample.name, base), after)),
            judged=[answer.score for answer in score(lab, sample.table, sample.rows, judged)],
        )
        for sample, base, judged, after in zip(samples, bases, tuned, merged, strict=True)
    }
