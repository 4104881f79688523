"""Patches that make the libraries behave on a CPU as they do on CUDA, in one module for each library.

`tests/subjects/plan/test_stand_ins.py` fails when the library code that a patch imitates changes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_qlora.subjects.plan.worker.patches import accelerate, bitsandbytes, peft, torch, transformers, trl
from pytest_qlora.subjects.plan.worker.tracer import Tracer


@contextmanager
def pretending_cuda(tracer: Tracer) -> Iterator[None]:
    """Apply every library's patches for the length of the block. Liger's are added when training starts."""
    with ExitStack() as stack:
        # torch must come before transformers, whose patches save `torch.nn.functional` and restore it on exit.
        for library in (torch, transformers, accelerate, bitsandbytes, peft, trl):
            for patch in library.patches(tracer):
                stack.enter_context(patch)
        yield
