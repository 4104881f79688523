"""The versions of the training libraries that pytest-qlora has been tested with."""

from collections.abc import Iterable
from importlib import metadata

from pytest_qlora.core.text import some_of

TRIED = {
    "torch": ("2.11", "2.13"),
    "transformers": ("5.27",),
    "peft": ("0.22",),
    "bitsandbytes": ("0.50",),
    "trl": ("1.20",),
    "accelerate": ("1.16",),
}


def untried(missing: Iterable[str]) -> str:
    """Word the error for private names, each given with its module, that the installed libraries lack."""
    names = [name.replace(":", ".") for name in missing]
    works = ", ".join(map(_tested_versions, dict.fromkeys(name.partition(".")[0] for name in names)))
    return f"pytest-qlora uses {some_of(names)}, which the installed version lacks; install {works}"


def other_versions() -> str:
    """Return a clause that names each installed library of an untested version, to append to an error message."""
    installed = {library: metadata.version(library) for library in TRIED}
    others = [name for name, version in installed.items() if ".".join(version.split(".")[:2]) not in TRIED[name]]
    return "".join(
        f"; {name} {installed[name]} has not been tried, and {_tested_versions(name)} has" for name in others
    )


def _tested_versions(library: str) -> str:
    return f"{library} {' or '.join(TRIED[library])}"
