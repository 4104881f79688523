"""Predicting GPU memory: the real trainer, run on tensors that have shapes and no contents."""
