"""The baselines that a candidate can be compared with: another adapter, or the base with a few-shot prompt."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_qlora.comparing.few_shot import few_shot_for
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.data.adapter_files import CONFIG, MANIFEST, WEIGHTS, Adapter, read_adapter
from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.drafting.adapter import set_adapter, set_base_from_adapter
from pytest_qlora.drafting.base import NoSuchBase
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.engine.evidence import Completions
from pytest_qlora.faults import Fault
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.evidence import Baseline, BaselineScores, CohortScores
from pytest_qlora.subjects.quality.measure.answers import base_completions, tuned_completions
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts, paired
from pytest_qlora.subjects.quality.measure.lm_eval import benchmark_scores
from pytest_qlora.subjects.quality.measure.samples import Sample


@dataclass(frozen=True)
class BaselineAnswers:
    """A baseline's answers to the rows of a sample."""

    baseline: Baseline
    completions: Completions
    left_out: frozenset[int] = frozenset()
    """The indexes of the rows that must not be scored. See `FewShot.left_out`."""


@dataclass(frozen=True)
class OtherAdapter:
    lab: Lab
    """A lab whose candidate is this adapter, and whose base is the one that the adapter was trained on."""
    adapter: Adapter
    baseline: Baseline

    def answer(self, sample: Sample, rounds: int) -> BaselineAnswers:
        (completions,) = tuned_completions(self.lab, [sample.through(rounds)], self.adapter, self.baseline.name)
        return BaselineAnswers(self.baseline, completions)


@dataclass(frozen=True)
class PromptedBase:
    lab: Lab
    examples: int
    instructions: str | None

    def answer(self, sample: Sample, rounds: int) -> BaselineAnswers:
        prompt = few_shot_for(self.lab, sample, self.examples, self.instructions)
        baseline = Baseline(
            kind="few-shot",
            name="few-shot",
            base_fingerprint=self.lab.base.weights_fingerprint,
            instructions_text=prompt.instructions,
            example_lines=[row.line for row in prompt.examples],
            examples_from=prompt.source,
        )
        (completions,) = base_completions(self.lab, [prompt.applied_to(sample.through(rounds))])
        return BaselineAnswers(baseline, completions, prompt.left_out)


def other_adapter(
    lab: Lab, folder: Path, kind: Literal["promoted", "adapter"] = "adapter", *, as_packaged: bool = True
) -> OtherAdapter:
    """Prepare the adapter in `folder` as a baseline, on the base that it records.

    On any other base it would be too easy to beat. If the folder is a package, its chat template's mode is used too
    and, with `as_packaged`, its quantization. All other settings come from `lab`.
    """
    draft = Draft(lab.recipe.root)
    folder = set_adapter(draft, folder)
    tables = lab.recipe.model_dump(include={"base", "quantization", "data", "cohorts", "target"}, exclude_unset=True)
    tables["base"] |= draft.tables.pop("base", {})
    tables |= draft.tables
    recorded = {} if _records_the_labs_base(lab, folder) else _recorded_base_tables(lab, folder)
    if recorded:
        tables |= recorded | {"base": tables["base"] | {"revision": None, "subfolder": None} | recorded["base"]}
    if as_packaged and "quantization" in (manifest := read_settings(folder / MANIFEST)):
        tables["quantization"] = manifest["quantization"]
    other_lab = Lab(parse_recipe(tables, lab.recipe.file), lab.workers)
    if (judged_on := _packaged_base_fingerprint(folder)) not in (None, other_lab.base.weights_fingerprint):
        raise BadInput(f"{folder} was judged on base weights {judged_on:.12}, and no base with those was found")
    adapter = read_adapter(folder)
    if kind == "adapter":  # A release never changes, so its files need not be recorded as inputs.
        lab.note_read(
            {os.path.relpath(folder / name, lab.recipe.root): digest for name, digest in adapter.files.items()}
        )
    baseline = Baseline(
        kind=kind,
        name=folder.name,
        weights_sha256=adapter.files[WEIGHTS],
        base_fingerprint=other_lab.base.weights_fingerprint,
        base_assumed=recorded is None and judged_on is None,
    )
    return OtherAdapter(other_lab, adapter, baseline)


def _packaged_base_fingerprint(folder: Path) -> str | None:
    base = read_settings(folder / MANIFEST).get("base")
    return base.get("weights_fingerprint") if isinstance(base, dict) else None


def _records_the_labs_base(lab: Lab, folder: Path) -> bool:
    """Whether the adapter in `folder` names the same base as the lab's recipe or its candidate."""
    if fingerprint := _packaged_base_fingerprint(folder):
        return fingerprint == lab.base.weights_fingerprint
    base, candidates_base = lab.recipe.base, _named_base(candidate(lab).config)
    return _named_base(read_settings(folder / CONFIG)) in (
        candidates_base,
        (base.model, None),
        (base.model, base.revision),
    )


def _named_base(config: dict[str, Any]) -> tuple[object, object]:
    return config.get("base_model_name_or_path"), config.get("revision")


def _recorded_base_tables(lab: Lab, folder: Path) -> dict[str, Any] | None:
    """Return the recipe tables that load the adapter's base, or None if it is neither here nor on the Hub."""
    draft = Draft(lab.recipe.root)
    try:
        set_base_from_adapter(draft, folder)
    except NoSuchBase:
        return None
    return None if draft.unpinned else draft.tables


def without_rows(scores: CohortScores, left_out: frozenset[int]) -> CohortScores:
    return scores.model_copy(update={"pairs": [pair for at, pair in enumerate(scores.pairs) if at not in left_out]})


class CohortsAgainstBaseline(Cohorts):
    """Scores the cohorts as `Cohorts` does, with a baseline in the base's place."""

    def __init__(self, lab: Lab, fault: Fault | None, other: OtherAdapter | PromptedBase) -> None:
        super().__init__(lab, fault)
        self._other, self._scores = other, {}

    def _score_benchmark(self, name: str) -> CohortScores:
        if not isinstance(other := self._other, OtherAdapter):
            raise BadInput(f"{name} is a benchmark, whose prompts are lm-eval's; give it examples with num_fewshot")
        scores = benchmark_scores(self._lab, name, self._adapter, self._who, (other.lab, other.adapter))
        return BaselineScores(**dict(scores), baseline=other.baseline)

    def _score_pairs(self, samples: Sequence[Sample], number: int) -> list[CohortScores]:
        found: list[CohortScores] = []
        for sample in samples:
            theirs, part = self._other.answer(sample, number), sample.through(number)
            (ours,) = tuned_completions(self._lab, [part], self._adapter, self._who, fault=self._fault)
            scores = without_rows(paired(self._lab, part, theirs.completions, ours), theirs.left_out)
            found.append(BaselineScores(**dict(scores), baseline=theirs.baseline))
        return found
