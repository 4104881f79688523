"""Merging a model, writing it and comparing it, in a worker process."""
