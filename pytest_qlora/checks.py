"""The built-in checks. Each takes evidence and limits, and returns a verdict for a contract to assert.

Each subject lists its public names in its own `__all__`.
"""

# ruff: noqa: F403

import typing as _typing

from pytest_qlora.core.checking import that as that
from pytest_qlora.subjects.adapter_files.checks import *
from pytest_qlora.subjects.dataset.checks import *
from pytest_qlora.subjects.environment.checks import *
from pytest_qlora.subjects.memory.checks import *
from pytest_qlora.subjects.merge.checks import *
from pytest_qlora.subjects.package.checks import *
from pytest_qlora.subjects.plan.checks import *
from pytest_qlora.subjects.preference.checks import *
from pytest_qlora.subjects.quality.checks.cohorts import *
from pytest_qlora.subjects.quality.checks.floors import *
from pytest_qlora.subjects.rank.checks import *
from pytest_qlora.subjects.serving.checks import *
from pytest_qlora.subjects.serving.server_rules import *
from pytest_qlora.subjects.training.checks import *

if not _typing.TYPE_CHECKING:  # A type checker cannot read a computed `__all__`, and would hide every name.
    __all__ = [name for name in dir() if not name.startswith("_")]
