"""One of several processes under DDP. torch's own DistributedDataParallel runs, in a group that sends nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator

from pytest_qlora.subjects.plan.worker.tracer import Tracer


def stand_ins(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    if tracer.trace.processes > 1:
        yield _wrapping_in_ddp(tracer)


@contextmanager
def _wrapping_in_ddp(tracer: Tracer) -> Iterator[None]:
    def prepare(accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        model = prepare_alone(accelerator, model, device_placement, evaluation_mode)
        if evaluation_mode or not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
        trace, first = tracer.trace, len(tracer.trace.sizes)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
        freed = {~event for event in trace.events if isinstance(event, int) and event < 0}
        for number in range(first, len(trace.sizes)):  # What stays are the buckets in which gradients are averaged.
            trace.tenants[number] = "workspace" if number in freed else "gradients"
        return wrapped

    prepare_alone = Accelerator.prepare_model
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with patch.object(Accelerator, "prepare_model", prepare):
            yield
    finally:
        torch.distributed.destroy_process_group()
