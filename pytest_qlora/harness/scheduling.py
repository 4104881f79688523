"""Tells the lab which tests come next, so that it can keep a model loaded and estimate the time left."""

from collections import Counter
from collections.abc import Generator

import pytest

from pytest_qlora.harness.markers import fixtures_of, plan_of
from pytest_qlora.harness.state import STATE, is_xdist_worker
from pytest_qlora.lab.progress import Forecast
from pytest_qlora.lab.workers import release_engine
from pytest_qlora.subjects.declarations import contract_named


def pytest_collection_finish(session: pytest.Session) -> None:
    lab = session.config.stash[STATE].lab
    if lab and not is_xdist_worker(session.config):  # An xdist worker does not know which items it will get.
        fixtures = [fixture for item in session.items for fixture in fixtures_of(item)]
        lab.workers.needs_plain_stack = any(fixture.starts_fresh_interpreter for fixture in fixtures)
        lab.workers.progress.forecast = Forecast(_usual_seconds(session.items))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, object, object]:
    if (lab := item.config.stash[STATE].lab) is None:
        return (yield)
    lab.workers.keeps_engine = _keeps_engine(item)
    try:
        return (yield)
    finally:
        lab.workers.keeps_engine = False
        # An xdist worker always releases the engine, because another worker may be waiting for the device.
        if is_xdist_worker(item.config) or not (nextitem and _keeps_engine(nextitem)):
            release_engine()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if (lab := item.config.stash[STATE].lab) and (forecast := lab.workers.progress.forecast):
        forecast.begin(item.nodeid)


def pytest_sessionfinish() -> None:
    release_engine()


def _keeps_engine(item: pytest.Item) -> bool:
    return any(fixture.keeps_engine for fixture in fixtures_of(item))


def _usual_seconds(items: list[pytest.Item]) -> dict[str, float]:
    """Divide each contract's declared seconds evenly among its cases, and its controls' seconds among its controls."""
    plans = [plan for plan in map(plan_of, items) if plan]
    sharing = Counter((plan.contract, bool(plan.control)) for plan in plans)
    seconds = {}
    for plan in plans:
        contract = contract_named(plan.contract)
        total = contract.control_seconds if plan.control else contract.seconds
        seconds[plan.id] = total / sharing[plan.contract, bool(plan.control)]
    return seconds
