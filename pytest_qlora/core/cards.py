"""The GPUs that a recipe can name as its target. docs/planning.md says where each figure comes from."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from pytest_qlora.core.text import excerpt
from pytest_qlora.core.units import GiB, MiB

Architecture = Literal["turing", "ampere", "hopper"]
"""A family of cards on which torch picks the same kernels.

Volta counts as "turing". Ada and GeForce Blackwell count as "ampere".
"""

CONTEXT_BYTES = 767 * MiB
"""The memory of a training process's CUDA context and kernels, measured on an H200. Smaller cards need less."""
NCCL_BYTES = 384 * MiB
"""The memory that NCCL adds to the context under DDP, measured with two processes on an H100."""


@dataclass(frozen=True)
class Card:
    model: str
    nominal_bytes: int
    """The advertised size."""
    usable_bytes: int
    """The total that CUDA reports. The driver's share is already subtracted, but a process's context is not."""
    architecture: Architecture
    estimated: bool = False
    """True if `usable_bytes` was computed from the nominal size, and not read from a real card."""
    count: int = 1
    """How many such cards train together under DDP. The sizes above are per card."""

    @property
    def name(self) -> str:
        return self.model if self.count == 1 else f"{self.count}x{self.model}"

    @property
    def bf16(self) -> bool:
        return self.architecture != "turing"


def _reported(model: str, gib: int, usable_mib: int, architecture: Architecture = "ampere") -> Card:
    return Card(model, gib * GiB, usable_mib * MiB, architecture)


def _estimated(model: str, gib: int, architecture: Architecture = "ampere") -> Card:
    """Assume that the driver keeps 384 MiB plus 1.2%, a little more than on any desktop card whose total is known."""
    return Card(model, gib * GiB, round(gib * 1024 * 0.988 - 384) * MiB, architecture, estimated=True)


_REPORTED = (
    _reported("T4", 16, 14912, "turing"),
    _reported("V100", 16, 16130, "turing"),
    _reported("3060-12GB", 12, 11931),
    _reported("4080", 16, 16049),
    _reported("L4", 24, 22562),
    _reported("A10G", 24, 22587),
    _reported("4090", 24, 24074),
    _reported("3090", 24, 24252),
    _reported("5090", 32, 32094),
    _reported("A100", 40, 40441),
    _reported("L40S", 48, 45589),
    _reported("A6000", 48, 48676),
    _reported("A100-80GB", 80, 81050),
    _reported("H100", 80, 81079, "hopper"),
    _reported("H200", 141, 143155, "hopper"),
)
_MODELS_BY_GIB = {
    4: "3050 Laptop-4GB, 3050 Ti Laptop",
    6: "3050-6GB, 3050 Laptop-6GB, 3060 Laptop, 4050 Laptop, A2000-6GB",
    8: "3050-8GB, 3060-8GB, 3060 Ti, 3070, 3070 Ti, 4060, 4060 Ti-8GB, 5050, 5060, 5060 Ti-8GB, 3070 Laptop, "
    "3070 Ti Laptop, 3080 Laptop-8GB, 4060 Laptop, 4070 Laptop, 5050 Laptop, 5060 Laptop, 5070 Laptop, A1000",
    10: "3080-10GB",
    12: "3080-12GB, 3080 Ti, 4070, 4070 Super, 4070 Ti, 5070, 4080 Laptop, 5070 Ti Laptop, A2000-12GB",
    16: "4060 Ti-16GB, 4070 Ti Super, 4080 Super, 5060 Ti-16GB, 5070 Ti, 5080, 3080 Laptop-16GB, 3080 Ti Laptop, "
    "4090 Laptop, 5080 Laptop, A4000, 2000 Ada, PRO 2000",
    20: "A4500, 4000 Ada",
    24: "3090 Ti, 4090 D, 5090 Laptop, A5000, A5500, 4500 Ada, PRO 4000",
    32: "5090 D, 5000 Ada, PRO 4500",
    48: "5880 Ada, 6000 Ada, PRO 5000-48GB",
    72: "PRO 5000-72GB",
    96: "PRO 6000",
}
"""GeForce and workstation cards, by nominal size in GiB. A model that comes in two sizes is listed under both."""
_QUADROS = {"Quadro 4000": 8, "Quadro 5000": 16, "Quadro 6000": 24, "Quadro 8000": 48}

_LISTED = (
    *_REPORTED,
    *(_estimated(model, gib) for gib, models in _MODELS_BY_GIB.items() for model in models.split(", ")),
    *(_estimated(model, gib, "turing") for model, gib in _QUADROS.items()),
)
"""The order matters: a name without a size means its first entry, the smaller size except for the RTX 3060."""
CARDS = tuple(sorted(_LISTED, key=lambda card: (card.usable_bytes, card.name)))

_CARD_COUNT = re.compile(r"^(?P<before>[1-9]\d?) ?[x\u00d7*] ?(?=.)|(?<!rt)(?<!gt)[x\u00d7*] ?(?P<after>[1-9]\d?)$")
_SIZE = re.compile(r"(?<![a\d.])([1-9]\d{0,2}) ?(?:gi?b|g)\b")  # The "10G" in A10G is not a size.
_IGNORED_WORDS = re.compile(
    r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm[23]e?|generation|blackwell|(workstation|server) edition|max-q|sff|gpu"
    r"|[\s_()-]"
)


def sizes_sold(name: str) -> list[Card]:
    """Return every card that a name can mean, the usual one first. A bare size means a recent card of that size."""
    text = name.strip().lower()
    several = _CARD_COUNT.search(text)
    model, size = _model_and_size(_CARD_COUNT.sub("", text, count=1))
    if size and not model:
        found = [_estimated(f"{size // GiB}GB", size // GiB)]
    else:
        found = [c for c in _LISTED if _model_and_size(c.model)[0] == model and size in (None, c.nominal_bytes)]
    return [replace(card, count=int(several["before"] or several["after"]) if several else 1) for card in found]


def find_card(name: str) -> Card:
    """Return the card of that name in any spelling ("l4", "RTX 3060 12GB", "2x3090"), or raise ValueError."""
    if found := sizes_sold(name):
        return found[0]
    size = _model_and_size(name)[1]  # Cards with similar names differ in size, so the error suggests no other name.
    example = f'"{size // GiB}GB"' if size else "a number with GB"
    raise ValueError(
        f"unknown card {excerpt(name)}; give its size alone ({example}), or set [target] capacity to its usable "
        "memory. `qlora plan --cards` lists the known ones"
    )


def _model_and_size(name: str) -> tuple[str, int | None]:
    """Split a card's name into its normalized model and its size in bytes, if the name gives one."""
    name = name.lower().replace("_", " ")
    size = _SIZE.search(name)
    return _IGNORED_WORDS.sub("", name.replace(size[0], "") if size else name), int(size[1]) * GiB if size else None
