"""The cards that a recipe can name as its target. docs/planning.md says where each figure comes from."""

import re
from dataclasses import dataclass
from typing import Literal

from pytest_qlora.core.text import nearest
from pytest_qlora.core.units import GiB, MiB

Architecture = Literal["turing", "ampere", "hopper"]
"""Cards on which torch picks the same kernels. Volta goes with Turing; Ada and GeForce Blackwell go with Ampere."""

CONTEXT_BYTES = 767 * MiB
"""The CUDA context and kernels of a training process, measured on an H200. Smaller cards need less."""


@dataclass(frozen=True)
class Card:
    name: str
    nominal_bytes: int
    """The size that it is sold by."""
    usable_bytes: int
    """What CUDA reports as the total: the driver's share is gone, a process's context is not."""
    architecture: Architecture

    @property
    def bf16(self) -> bool:
        return self.architecture != "turing"


CARDS = (
    Card("T4", 16 * GiB, 14912 * MiB, "turing"),
    Card("V100", 16 * GiB, 16130 * MiB, "turing"),
    Card("L4", 24 * GiB, 22562 * MiB, "ampere"),
    Card("A10G", 24 * GiB, 22587 * MiB, "ampere"),
    Card("4090", 24 * GiB, 24074 * MiB, "ampere"),
    Card("3090", 24 * GiB, 24252 * MiB, "ampere"),
    Card("5090", 32 * GiB, 32094 * MiB, "ampere"),
    Card("A100", 40 * GiB, 40441 * MiB, "ampere"),
    Card("L40S", 48 * GiB, 45589 * MiB, "ampere"),
    Card("A6000", 48 * GiB, 48676 * MiB, "ampere"),
    Card("A100-80GB", 80 * GiB, 81050 * MiB, "ampere"),
    Card("H100", 80 * GiB, 81079 * MiB, "hopper"),
    Card("H200", 141 * GiB, 143155 * MiB, "hopper"),
)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm3e?|[\s_-]", "", name.lower())


def find_card(name: str) -> Card:
    """The card of that name, however it is spelt ("l4", "RTX 4090", "A100 40GB"); ValueError if there is none."""
    for card in CARDS:
        if _plain(name) in (_plain(card.name), f"{_plain(card.name)}{card.nominal_bytes // GiB}gb"):
            return card
    names = [card.name for card in CARDS]
    raise ValueError(f'unknown card "{name}"' + (nearest(name, names) or f"; known: {', '.join(names)}"))
