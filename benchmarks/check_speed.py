"""Time `qlora check`, and compare it with importing PEFT and loading the same adapter file.

    python benchmarks/check_speed.py [--runs N]

The adapter has rank 16 and the shape of Qwen2.5-7B.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from merge_memory import QWEN_7B, save_adapter

TARGET = 1.5


def seconds(command: list[str]) -> tuple[float, float]:
    """Run a command. Return its wall time, and its CPU time including that of its workers."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    from transformers import Qwen2Config

    with tempfile.TemporaryDirectory() as scratch:
        base, adapter = Path(scratch, "base"), Path(scratch, "adapter")
        Qwen2Config(**QWEN_7B).save_pretrained(base)
        save_adapter(base, adapter)
        baseline = [sys.executable, "-c", "import sys, peft; peft.load_peft_weights(sys.argv[1], 'cpu')", str(adapter)]
        check = [sys.executable, "-m", "pytest_qlora.cli", "check", str(adapter), "--base", str(base)]
        timed = [(seconds(baseline), seconds(check)) for _ in range(runs)]
    for at, clock in enumerate(("wall", "CPU")):
        loading, checking = (statistics.median(pair[side][at] for pair in timed) for side in (0, 1))
        print(f"{clock} time: PEFT {loading:.1f} s, qlora check {checking:.1f} s, ratio {checking / loading:.2f}")
    return int(checking / loading > TARGET)


if __name__ == "__main__":
    sys.exit(main())
