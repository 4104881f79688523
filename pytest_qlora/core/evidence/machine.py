"""The device that measures."""

from pytest_qlora.core.defaults import DeviceKind
from pytest_qlora.core.frozen import Frozen


class Machine(Frozen):
    kind: DeviceKind
    name: str
    total_bytes: int
    bf16: bool
    uuid: str | None = None
