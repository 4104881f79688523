"""The audit in a process that does nothing else, where nearly all of its time goes to imports."""

import gc
import sys

from pytest_qlora.subjects.adapter_files.evidence import AdapterAuditJob, Contents


def audit_alone(job: AdapterAuditJob) -> Contents:
    gc.disable()
    # PEFT imports bitsandbytes wherever it finds it, which takes seconds and starts CUDA. No layer here is quantized.
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    from pytest_qlora.subjects.adapter_files.worker import audit

    return audit(job)
