"""The versions of the training stack that pytest-qlora has been tried with."""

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


def _tried(library: str) -> str:
    return f"{library} {' or '.join(TRIED[library])}"


def untried(missing: Iterable[str]) -> str:
    """What to say where libraries lack these private names, each given with its module."""
    names = [name.replace(":", ".") for name in missing]
    works = ", ".join(map(_tried, dict.fromkeys(name.partition(".")[0] for name in names)))
    return f"pytest-qlora uses {some_of(names)}, which the installed version lacks; install {works}"


def other_versions() -> str:
    """A clause on the installed libraries that were not tried, to follow an error that they may have caused."""
    installed = {library: metadata.version(library) for library in TRIED}
    others = [name for name, version in installed.items() if ".".join(version.split(".")[:2]) not in TRIED[name]]
    return "".join(f"; {name} {installed[name]} has not been tried, and {_tried(name)} has" for name in others)
