"""Checks on the data, the batches and the training."""

from pytest_qlora.checks.audit import data_is_sound
from pytest_qlora.checks.health import trains_healthily
from pytest_qlora.checks.masks import supervises_answers
from pytest_qlora.checks.resume import resumes_faithfully

__all__ = ["data_is_sound", "resumes_faithfully", "supervises_answers", "trains_healthily"]
