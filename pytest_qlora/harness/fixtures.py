"""The fixtures that belong to no subject: the planted fault, the lab, the candidate and the live model."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest

from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.engine.evidence import ProbeJob
from pytest_qlora.faults import Fault
from pytest_qlora.harness.markers import faults_by_fixture
from pytest_qlora.harness.state import STATE, recipe_overrides, uncaptured
from pytest_qlora.lab import candidate as candidates
from pytest_qlora.lab.lab import Lab
from pytest_qlora.lab.progress import ProgressLine
from pytest_qlora.subjects.validation import open_lab


@pytest.fixture
def planted() -> object:
    """The fault that the running control plants, or None when the contract runs on the candidate."""
    return None


@pytest.fixture
def _upcoming_faults(request: pytest.FixtureRequest) -> Mapping[str, list[object]]:
    """The faults of this run's controls, by fixture name, so that one worker can measure several together."""
    return faults_by_fixture(request.session.items)


@pytest.fixture
def _lab(request: pytest.FixtureRequest) -> Lab:
    config = request.config
    state = config.stash[STATE]
    if state.lab is None:  # The run has no contracts, and an ordinary test uses the fixture.
        progress = ProgressLine(lambda: uncaptured(config))
        state.lab = open_lab(
            state.recipe_file, recipe_overrides(config), fresh_since=state.fresh_since, progress=progress
        )
    return state.lab


@pytest.fixture
def candidate(_lab: Lab, planted: Fault | None) -> Adapter:
    """The adapter being judged, with its `path` and `config`. It is trained first if the recipe names none."""
    return candidates.candidate(_lab, planted)


@pytest.fixture
def probe(_lab: Lab, candidate: Adapter) -> Callable[..., Any]:
    """`probe("path.py:function", **arguments)` calls `function(model, tokenizer, **arguments)` in a worker.

    The model is the base with the candidate attached. Arguments and result are JSON data, and the result is cached.
    """

    def run(function: str, /, **arguments: Any) -> Any:
        job = ProbeJob(
            label=f"running {function}",
            model=_lab.model,
            adapter=candidate.pinned,
            function=_lab.function(function),
            arguments=arguments,
        )
        return _lab.workers.measure(job).value

    return run


@pytest.fixture
def quantized_model(_lab: Lab) -> Iterator[Any]:
    """The base with no adapter, loaded into pytest's own process as the recipe says.

    Nothing is cached or isolated in a worker, and the device stays locked until the test ends.
    """
    os.environ.setdefault("USE_HUB_KERNELS", _lab.workers.environment["USE_HUB_KERNELS"])
    from pytest_qlora.lab.worker.load import load_base

    with _lab.workers.device():
        model = load_base(_lab.model)
        yield model
        # pytest keeps its reference to the model until after this teardown, so free the weights explicitly.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.new_empty(0)
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()
