"""The built-in faults, for controls. Each changes what is really measured, never finished evidence.

Each subject lists its public names in its own `__all__`.
"""

# ruff: noqa: F403

import typing as _typing

from pytest_qlora.lab.faults import Fault as Fault
from pytest_qlora.lab.faults import ScrambledAdapter as ScrambledAdapter
from pytest_qlora.lab.faults import ZeroedAdapter as ZeroedAdapter
from pytest_qlora.subjects.adapter_files.faults import *
from pytest_qlora.subjects.dataset.faults import *
from pytest_qlora.subjects.environment.faults import *
from pytest_qlora.subjects.memory.faults import *
from pytest_qlora.subjects.merge.faults import *
from pytest_qlora.subjects.package.faults import *
from pytest_qlora.subjects.plan.faults import *
from pytest_qlora.subjects.preference.faults import *
from pytest_qlora.subjects.quality.faults import *
from pytest_qlora.subjects.rank.faults import *
from pytest_qlora.subjects.serving.faults import *
from pytest_qlora.subjects.training.faults import *

if not _typing.TYPE_CHECKING:  # A type checker cannot read a computed `__all__`, and would hide every name.
    __all__ = [name for name in dir() if not name.startswith("_")]
