"""Prove a QLoRA fine-tune before it ships.

The public names are the ones exported here and by `checks`, `faults`, `stats` and `training`. All others may change.
Every pytest run on the machine imports this module, so it must load nothing beyond the standard library.
"""

from pytest_qlora.api import compare, load_receipt, read_recipe
from pytest_qlora.core.units import GiB, MiB

__all__ = ["GiB", "MiB", "compare", "load_receipt", "read_recipe"]
