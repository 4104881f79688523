"""Telling the lab which items come next, so that it can keep a model loaded and estimate the time left."""

from collections import Counter
from collections.abc import Generator

import pytest

from pytest_qlora.harness.markers import plan_of
from pytest_qlora.harness.state import STATE, is_xdist_worker
from pytest_qlora.lab.progress import Forecast
from pytest_qlora.lab.workers import release_engine

_SCORING = {"adapter_files", "against", "cohorts", "frontier", "habits", "judge", "merged", "package", "review"}


def _scores(item: pytest.Item | None) -> bool:
    return not _SCORING.isdisjoint(getattr(item, "fixturenames", ()))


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


_SHARES = {
    "environment": (5, 0),
    "preflight": (20, 3),
    "label-masks": (5, 0),
    "quantized-base": (3, 6),
    "memory-ledger": (40, 15),
    "activation-shapes": (30, 10),
    "training-health": (30, 0),
    "resume": (20, 0),
    "rank-frontier": (80, 3),
    "adapter-files": (5, 3),
    "task-gain": (15, 10),
    "regression": (200, 30),
    "habits": (20, 30),
    "clean-load": (45, 3),
    "merge": (100, 6),
}
"""Of a contract's candidates together, and of its controls: roughly the example's seconds on a CPU."""
_OTHER_SHARES = (2, 1)


def pytest_collection_finish(session: pytest.Session) -> None:
    lab = session.config.stash[STATE].lab
    if lab and not is_xdist_worker(session.config):  # A worker does not know which items it will get.
        lab.workers.needs_plain_stack = any("package" in getattr(item, "fixturenames", ()) for item in session.items)
        kinds = {plan.id: (plan.contract, bool(plan.control)) for plan in map(plan_of, session.items) if plan}
        cases = Counter(kinds.values())
        shares = {item: _SHARES.get(kind[0], _OTHER_SHARES)[kind[1]] / cases[kind] for item, kind in kinds.items()}
        lab.workers.progress.forecast = Forecast(shares)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if (lab := item.config.stash[STATE].lab) and (forecast := lab.workers.progress.forecast):
        forecast.begin(item.nodeid)
