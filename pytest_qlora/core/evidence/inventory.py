"""Every byte of the loaded base."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen

Kind = Literal[
    "packed weights", "scales", "nested scales", "metadata", "unquantized", "buffers", "rounding", "estimate"
]


class Holding(Frozen):
    kind: Kind
    name: str = ""
    """For unquantized parameters, with `*` for the layer's number."""
    dtype: str = ""
    elements: int = 0
    size_bytes: int
    role: Literal["embedding", "matrix", "vector"] | None = None


class Inventory(Frozen):
    device: str
    declared: dict[str, Any]
    live: dict[str, list[Any]]
    """For each declared setting, the values found on the live modules."""
    holdings: list[Holding]
    measured_bytes: int
    """What the process held on the device after loading."""
    quantized_parameters: int
    head_is_quantized: bool = False
    repacked_modules: int = 0
    """4-bit modules whose weights an evaluation has rewritten into a CPU kernel's layout."""
    workspace_bytes: int | None = None
    """What the largest quantized layer needs beyond its input and output, at the worst shape."""
    upcast_bytes: int | None = None
    """What the trainer added by widening frozen parameters; None if the recipe has no [lora]."""

    @property
    def bits_per_quantized_parameter(self) -> float:
        kinds = ("packed weights", "scales", "nested scales")
        return 8 * sum(held.size_bytes for held in self.holdings if held.kind in kinds) / self.quantized_parameters
