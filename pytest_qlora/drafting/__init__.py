"""Drafting a recipe and its contracts from an adapter, data files or another trainer's config.

`qlora init` and `qlora add` write the result to disk. `qlora compare` and baselines use only the drafted tables.
"""
