"""Stand-ins that make the libraries behave on a CPU as they do on CUDA, one module for each library or concern.

`tests/subjects/plan/test_stand_ins.py` fails when the code that one of them imitates changes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_qlora.subjects.plan.worker.cuda import attention, autocast, distributed, liger, quantized, training
from pytest_qlora.subjects.plan.worker.tracer import Tracer


@contextmanager
def pretending_cuda(tracer: Tracer) -> Iterator[None]:
    with ExitStack() as stack:
        for module in (attention, autocast, distributed, liger, quantized, training):
            for stand_in in module.stand_ins(tracer):
                stack.enter_context(stand_in)
        yield
