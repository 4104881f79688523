"""Measuring memory in a worker process."""
