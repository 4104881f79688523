"""Time each contract of a whole gate from an empty cache, and compare checkouts of different releases.

    python benchmarks/gate_time.py [CHECKOUT ...] [--side-by-side] [--adapter FOLDER --task FILE] [--keep FOLDER]

Each checkout, by default only this one, runs its own example. `git worktree add ../old 37a24a7` gives a checkout of the
first release. The ratios are relative to the first checkout named.

With `--adapter`, the timed work is `qlora init --adapter` and its gate, and then the gate for a second adapter on the
same base. With `--side-by-side`, all checkouts run at once on one thread each, so that changes in the machine's speed
affect them equally.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from safetensors.torch import load_file, save_file
from tabulate import tabulate

EXAMPLE = ("contracts", "fixtures", "training", "qlora.toml", "conftest.py")


def gate(project, environment, *options, first=()):
    """Run the commands in `first`, then the gate. Return the seconds of each contract and of the whole run."""
    started = time.monotonic()
    with (project.parent / "log").open("a+") as log:
        for command in (*first, ["pytest", "contracts", "--qlora-gate", "-v", "--junitxml=../junit.xml", *options]):
            subprocess.run([sys.executable, "-m", *command], cwd=project, env=environment, stdout=log, stderr=log)
        seconds, whole = Counter(), time.monotonic() - started
        log.seek(0)
        print(project.parent.name, re.findall(r"(?m)^(?:PROMOTE|HOLD|REJECT|ERROR).*", log.read())[-1:], flush=True)
    for case in ElementTree.parse(project.parent / "junit.xml").iter("testcase"):
        seconds[case.get("classname").rpartition("test_")[2]] += float(case.get("time"))
    return dict(seconds, **{"start and end": whole - seconds.total(), "all": whole})


def second_adapter(adapter, folder):
    """Copy the adapter with slightly different weights, so that its measurements are not in the cache."""
    shutil.copytree(adapter, folder)
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({name: tensor * 0.99 for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    return str(folder)


def columns_of(checkout, home, args):
    project = home / checkout.name / "project"
    project.mkdir(parents=True)
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "QLORA_CACHE_DIR": str(project.parent / "cache")}
    environment |= {"OMP_NUM_THREADS": "1"} if args.side_by_side else {}
    if not args.adapter:
        for name in EXAMPLE:
            (shutil.copytree if (checkout / name).is_dir() else shutil.copy)(checkout / name, project / name)
        return {checkout.name: gate(project, environment)}
    init = ["pytest_qlora.cli", "init", "--adapter", str(args.adapter.absolute()), "--task", str(args.task.absolute())]
    first = gate(project, environment, first=[[*init, "--quantization", "nf4"]])
    second = gate(project, environment, "--qlora-adapter", second_adapter(args.adapter, project.parent / "second"))
    return {checkout.name: first, f"{checkout.name}, next adapter": second}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[1]])
    parser.add_argument("--side-by-side", action="store_true")
    for name in ("adapter", "task", "keep"):
        parser.add_argument(f"--{name}", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(8 if args.side_by_side else 1) as pool:
        home = (args.keep or Path(scratch)).absolute()
        runs = pool.map(lambda checkout: columns_of(checkout.resolve(), home, args), args.checkouts)
        columns = {name: column for run in runs for name, column in run.items()}
    names = sorted(dict.fromkeys(name for column in columns.values() for name in column), key="all".__eq__)
    rows = [[name, *(column.get(name) for column in columns.values())] for name in names]
    print(tabulate(rows, ["seconds", *columns], floatfmt=".1f"))
    print("ratios:", *(f"{whole / rows[-1][1]:.2f}" for whole in rows[-1][1:]))


if __name__ == "__main__":
    main()
