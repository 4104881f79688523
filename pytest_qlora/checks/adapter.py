"""Checks on what ships: the adapter's files, its merge and its serving."""

from pytest_qlora.checks.adapter_files import files_are_sound
from pytest_qlora.checks.merge import merges_faithfully
from pytest_qlora.checks.servers import server_accepts
from pytest_qlora.checks.serving import serves_in_time, serves_the_tune

__all__ = ["files_are_sound", "merges_faithfully", "server_accepts", "serves_in_time", "serves_the_tune"]
