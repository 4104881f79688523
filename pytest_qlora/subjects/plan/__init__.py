"""Predicted memory: `qlora plan`, `qlora explain-oom` and the preflight contract."""
