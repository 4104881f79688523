"""Which GPUs a run may use. The entry point calls this, so it imports as little as it can."""

import os


def installed_cards() -> list[str]:
    """The name of each NVIDIA card."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return [str(pynvml.nvmlDeviceGetName(handle)) for handle in handles]
    except pynvml.NVMLError:
        return []


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. For CUDA, the list ends at the first entry that is none, such as -1."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(len(installed_cards()))]
    names = [name.strip() for name in listed.split(",")]
    return names[: next((at for at, name in enumerate(names) if not name or name.startswith("-")), None)]
