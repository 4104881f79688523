"""Intervals for the difference between adapter and base on the same rows."""

from pytest_qlora.stats.intervals import paired_binary_interval

__all__ = ["paired_binary_interval"]
