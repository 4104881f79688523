"""Which GPUs a run may use. The plugin's entry point imports this module, so it imports as little as it can."""

import functools
import os
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    uuid: str
    driver: str


@functools.cache
def installed_gpus() -> list[Gpu]:
    """List the machine's NVIDIA cards. Only a worker can tell whether torch is able to use them."""
    import pynvml

    try:
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver = str(pynvml.nvmlSystemGetDriverVersion())
        return [Gpu(str(pynvml.nvmlDeviceGetName(card)), str(pynvml.nvmlDeviceGetUUID(card)), driver) for card in cards]
    except pynvml.NVMLError:
        return []


def visible_gpus() -> list[str]:
    """List the visible GPUs as CUDA_VISIBLE_DEVICES names them.

    As in CUDA, an empty or negative entry ends the list.
    """
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(len(installed_gpus()))]
    names = [name.strip() for name in listed.split(",")]
    return names[: next((at for at, name in enumerate(names) if not name or name.startswith("-")), None)]
