"""Measure the time and memory of `qlora plan`, and compare its extrapolated alternatives with a trace of every layer.

    python benchmarks/plan_speed.py

Times are CPU seconds of the command and its workers, with an empty cache, so other work on the machine matters little.
The baseline is a process that only imports the training stack. Memory is the proportional set size, summed over the
command and its workers.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_qlora.core.units import GiB
from pytest_qlora.subjects.plan.request import open_planner
from tests.subjects.plan import reference

PLAN = [sys.executable, "-m", "pytest_qlora.cli", "plan"]


def cost(command):
    """Run a command. Return the CPU seconds, wall seconds and peak memory in bytes of it and its workers."""
    seconds, most, started = {}, 0, time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        process = psutil.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | {"QLORA_CACHE_DIR": cache}
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                seconds |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
                most = max(most, sum(getattr(info := member.memory_full_info(), "pss", info.uss) for member in family))
            time.sleep(0.2)
    assert process.returncode == 0, command
    return sum(seconds.values()), time.monotonic() - started, most


def speed(folder):
    seventy = next(row["config"] for row in reference.own_rows() if row["model"] == "llama-3.1-70b")
    baseline = cost([sys.executable, "-c", "import bitsandbytes; from trl import SFTTrainer"])[0]
    print(f"importing the training stack: {baseline:.1f} s", flush=True)
    table = []
    for name, config, options in (
        ("7B, the answer", reference.QWEN_7B, ["--no-alternatives"]),
        ("7B, with alternatives", reference.QWEN_7B, ["--gpu", "L4"]),
        ("70B, the answer", seventy, ["--no-alternatives"]),
        ("70B, with alternatives", seventy, ["--gpu", "H100"]),
    ):
        cpu, wall, most = cost([*PLAN, str(reference.write_base(folder, config)), *options])
        table.append((name, cpu, cpu / baseline, wall, most / GiB))
    headers = ["plan", "CPU seconds", "times the import", "wall seconds", "GiB"]
    print(tabulate(table, headers, floatfmt=("", ".1f", ".1f", ".0f", ".2f")), end="\n\n", flush=True)


def alternatives(folder):
    base = str(reference.write_base(folder, reference.QWEN_7B))
    heavy = ["training.per_device_train_batch_size=4", "training.activation_checkpointing=false"]
    classic = [f"trainer.build={reference.REPOSITORY}/training/classic.py:build_trainer", heavy[0]]
    table = []
    for gpu, given in (("L4", []), ("4090", heavy), ("L4", classic)):
        advice = open_planner(base, None, gpu, None, given).advice(every_change=True, other_cards=False)
        for change in filter(None, [advice.largest_batch, advice.longest_rows, *advice.changes]):
            if "trainer.build" in change.settings:
                settings = [heavy[0]]
            else:
                settings = given + [f"{key}={value}" for key, value in change.settings.items()]
            planner = open_planner(base, None, gpu, None, settings)
            traced = planner.predictions[0].peak_on(0).used_bytes
            table.append((gpu, change.what, traced / GiB, change.needed_bytes / traced - 1))
    headers = ["card", "change", "GiB, traced in full", "error of the extrapolation"]
    print(tabulate(table, headers, floatfmt=("", "", ".2f", "+.1%"), disable_numparse=[0]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        speed(Path(scratch))
        alternatives(Path(scratch))
