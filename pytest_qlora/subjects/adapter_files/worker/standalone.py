"""Run the audit in a fresh process, where imports take nearly all of the time.

This module must not import torch or PEFT at the top, because it has to hide bitsandbytes before they are imported.
"""

import gc
import sys

from pytest_qlora.subjects.adapter_files.evidence import AdapterAuditJob, Contents


def audit_standalone(job: AdapterAuditJob) -> Contents:
    gc.disable()  # Importing creates millions of objects and hardly any garbage.
    # PEFT imports bitsandbytes if it is installed, which takes seconds and starts CUDA. The audit quantizes nothing.
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    from pytest_qlora.subjects.adapter_files.worker.audit import audit

    return audit(job)
