"""The progress that a worker reports, the estimate of the time left, and the line that the user sees."""

import re
import sys

import pytest

from pytest_qlora.lab.exchange import PROGRESS, Progress
from pytest_qlora.lab.progress import Forecast, ProgressLine
from pytest_qlora.lab.worker import progress


def test_the_time_left_is_never_negative(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_current", progress._Current())
    progress.begin(tmp_path, 0)
    left = []
    for done in range(1, 5):
        progress.report(done, 3)
        left.append(Progress.model_validate_json((tmp_path / PROGRESS).read_text()).seconds_left)
    assert (left[0], left[1] > 0, left[2], left[3]) == (None, True, 0, None)


def test_the_forecast_uses_only_the_items_that_measured_something():
    now = [0]
    forecast = Forecast({"first": 10, "cached": 50, "trains": 5, "next": 20, "last": 30}, lambda: now[0])
    forecast.begin("first")
    assert [forecast.describe(seconds) for seconds in (None, 7)] == ["1/5", "1/5, over 7 s left"]
    now[0], forecast.training_ahead = 20, 3600
    forecast.begin("cached")
    forecast.begin("trains")
    assert forecast.describe(None) == "3/5, about 1 h 01 min left"
    forecast.leave_out_of_the_pace()
    assert forecast.describe(500) == "3/5, about 10 min 00 s left"
    now[0] += 4000
    forecast.begin("next")
    now[0] += 10
    assert forecast.describe(None) == "4/5, about 1 min 30 s left"


def test_one_small_item_sets_no_pace():
    now = [0]
    forecast = Forecast({"imports": 2, "next": 10, "last": 700}, lambda: now[0])
    forecast.begin("imports")
    now[0] = 20
    forecast.begin("next")
    assert forecast.describe(None) == "2/3"


@pytest.mark.parametrize(("variables", "in_place"), [({}, True), ({"CI": "true"}, False), ({"TERM": "dumb"}, False)])
def test_the_line_is_rewritten_on_a_terminal_but_not_in_ci(monkeypatch, capsys, variables, in_place):
    for name, value in ({"CI": "", "TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    line = ProgressLine()
    for text in ("one", "two"):
        line._next = 0
        line.show(text, 5)
    line.clear()
    shown = capsys.readouterr().err
    assert "qlora: two, 5 s left" in shown
    assert ("\n" not in shown) == ("\x1b" in shown) == in_place


def test_a_gate_shows_its_item_number_and_the_time_left(project, monkeypatch):
    shown = []
    monkeypatch.setattr(
        ProgressLine, "show", lambda self, *_: shown.append(self.forecast and self.forecast.describe(None))
    )
    project.candidate()
    monkeypatch.setattr("pytest_qlora.lab.progress._MEASURED_SECONDS", 0)
    monkeypatch.setattr("pytest_qlora.lab.workers._POLL_SECONDS", 0.001)
    assert project.gate("--qlora-fresh").decision == "PROMOTE"
    assert re.fullmatch(r"9/9, about \d+ s left", shown[-1])
