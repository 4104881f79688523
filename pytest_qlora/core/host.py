"""How much memory this process may use on the host."""

from contextlib import suppress
from pathlib import Path

import psutil


def host_memory(root: Path = Path("/")) -> int:
    """The machine's, or the lowest limit of the process's control groups, as in a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            if not controllers or "memory" in controllers.split(","):
                mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
                limits += [_number(root / "sys/fs/cgroup" / mount / above / file) for above in (group, *group.parents)]
    return min(filter(None, limits))


def _number(file: Path) -> int:
    """0 where there is no limit."""
    try:
        return int(file.read_text())
    except (OSError, ValueError):
        return 0
