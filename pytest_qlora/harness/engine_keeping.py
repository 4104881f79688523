"""Letting consecutive contracts that read the candidate, and their controls, share one load of the base."""

from collections.abc import Generator

import pytest

from pytest_qlora.harness.state import STATE, is_xdist_worker
from pytest_qlora.measure.workers import release_engine

_SCORING = {"adapter_files", "against", "cohorts", "frontier", "habits", "judge", "merged", "package", "review"}


def _scores(item: pytest.Item | None) -> bool:
    return not _SCORING.isdisjoint(getattr(item, "fixturenames", ()))


def pytest_collection_finish(session: pytest.Session) -> None:
    if (lab := session.config.stash[STATE].lab) and not is_xdist_worker(session.config):
        lab.workers.clean_load_follows = any("package" in getattr(item, "fixturenames", ()) for item in session.items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, object, object]:
    if (lab := item.config.stash[STATE].lab) is None:
        return (yield)
    lab.workers.keeps_engine = _scores(item)
    try:
        return (yield)
    finally:
        lab.workers.keeps_engine = False
        if is_xdist_worker(item.config) or not _scores(nextitem):  # Another xdist worker may be waiting for the device.
            release_engine()


def pytest_sessionfinish() -> None:
    release_engine()
