"""Adapters against each other, and against a prompted base."""
