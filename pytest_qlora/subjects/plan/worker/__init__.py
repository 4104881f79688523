"""Predicts GPU memory by running the real trainer on placeholder tensors, which have shapes but no contents.

`record` runs the trainer under the `tracer`, with `patches` applied, and returns a trace of every allocation. `replay`
feeds that trace to a model of CUDA's allocator. `prediction` and `advice` are the jobs that use both.
"""
