"""The fixture for comparing the candidate with something other than the plain base."""

import os
from collections.abc import Callable, Mapping
from typing import NoReturn

import pytest

from pytest_qlora.comparing.baselines import CohortsAgainstBaseline, OtherAdapter, PromptedBase, other_adapter
from pytest_qlora.comparing.few_shot import EXAMPLES
from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.faults import Fault
from pytest_qlora.gate.promotion import promoted_folder
from pytest_qlora.gate.releases import releases_of
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.evidence import CohortScores


@pytest.fixture
def against(_lab: Lab, planted: Fault | None) -> Callable[..., Mapping[str, CohortScores]]:
    """`against(baseline)` returns scores like those of `cohorts`, with that baseline in the base's place.

    The baseline is "promoted", an adapter's folder, or "few-shot". Only "few-shot" takes `examples`, which is a number,
    and `instructions`.
    """

    def scores(
        baseline: str | os.PathLike[str], *, examples: int | None = None, instructions: str | None = None
    ) -> Mapping[str, CohortScores]:
        if baseline == "few-shot":
            return CohortsAgainstBaseline(
                _lab, planted, PromptedBase(_lab, EXAMPLES if examples is None else examples, instructions)
            )
        if examples is not None or instructions is not None:
            raise BadInput('examples and instructions are for against("few-shot")')
        other = (
            _promoted(_lab) if baseline == "promoted" else other_adapter(_lab, _lab.recipe.path(os.fspath(baseline)))
        )
        return CohortsAgainstBaseline(_lab, planted, other)

    return scores


def _promoted(lab: Lab) -> OtherAdapter:
    """Return the current release as a baseline. Raise NotApplicable if there is none, or if it is the candidate."""

    def nothing_to_beat(why: str) -> NoReturn:
        raise lab.nothing_to_judge("that it beats the promoted version", why)

    if (folder := promoted_folder(releases := releases_of(lab.recipe.file))) is None:
        nothing_to_beat(f"nothing has been promoted in {releases.folder}")
    other, own = other_adapter(lab, folder, "promoted"), candidate(lab)
    scaling = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    same = other.adapter.files[WEIGHTS] == own.files[WEIGHTS] and other.lab.model == lab.model
    if same and all(other.adapter.config.get(key) == own.config.get(key) for key in scaling):
        nothing_to_beat(f"the candidate is the promoted {folder.name}")
    return other
