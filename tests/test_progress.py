"""What a worker tells of its pace."""

from pytest_qlora.core.exchange import PROGRESS, Progress
from pytest_qlora.worker import progress


def test_the_time_left_is_never_negative(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_current", progress._Current())
    progress.begin(tmp_path, 0)
    left = []
    for done in range(1, 5):
        progress.report(done, 3)
        left.append(Progress.model_validate_json((tmp_path / PROGRESS).read_text()).seconds_left)
    assert (left[0], left[1] > 0, left[2], left[3]) == (None, True, 0, None)
