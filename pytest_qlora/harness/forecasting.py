"""Telling the progress line which items the run has, and which one it is at."""

from collections import Counter

import pytest

from pytest_qlora.harness.markers import plan_of
from pytest_qlora.harness.state import STATE, is_xdist_worker
from pytest_qlora.measure.progress import Forecast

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
        kinds = {plan.id: (plan.contract, bool(plan.control)) for plan in map(plan_of, session.items) if plan}
        cases = Counter(kinds.values())
        shares = {item: _SHARES.get(kind[0], _OTHER_SHARES)[kind[1]] / cases[kind] for item, kind in kinds.items()}
        lab.workers.progress.forecast = Forecast(shares)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if (lab := item.config.stash[STATE].lab) and (forecast := lab.workers.progress.forecast):
        forecast.begin(item.nodeid)
