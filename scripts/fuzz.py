"""Fuzz each of our own parsers, guided by coverage: `make fuzz`. Inputs that crash one go to qlora-out/fuzz."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import atheris

ROOT = Path(__file__).resolve().parent.parent
FOUND = ROOT / "qlora-out/fuzz"
sys.path.insert(0, str(ROOT))
with atheris.instrument_imports(include=["pytest_qlora"] if "--one" in sys.argv else ["nothing"]):
    from pytest_qlora.core.errors import QloraError
    from tests.integrity.parsers import PARSERS

ODD = [None, True, 0, -1, 1.5, 1e308, 10**400, float("nan"), float("inf"), "", "\0", "\ud800", "[", "{}", "²", "~x"]
ODD += [[], [None], [[]], ["x"], {}, {"": None}, {"x": {"x": 1}}]


def with_an_odd_value(value: Any, draw: random.Random) -> Any:
    """Replace or delete one part of a parsed JSON value.

    Changing bytes seldom leaves JSON valid, so it would seldom reach the code behind the JSON reader.
    """
    if not value or not isinstance(value, dict | list) or draw.random() < 0.1:
        return draw.choice(ODD)
    place = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.05:
        del value[place]
    else:
        value[place] = with_an_odd_value(value[place], draw)
    return value


def mutate(data: bytes, most: int, seed: int) -> bytes:
    draw = random.Random(seed)
    try:
        if draw.random() < 0.6:
            return json.dumps(with_an_odd_value(json.loads(data), draw)).encode()[:most]
    except (ValueError, RecursionError):
        if draw.random() < 0.2:  # Repeating one piece many times finds deep recursion and slow regular expressions.
            start = draw.randrange(len(data) + 1)
            return (data[:start] + data[start : start + draw.randint(1, 3)] * 5000 + data[start:])[:most]
    return bytes(atheris.Mutate(data, most))


def fuzz(name: str, seconds: int) -> None:
    function, sound = PARSERS[name]

    def attempt(data: bytes) -> None:
        try:
            function(data)
        except QloraError:
            pass
        except Exception as error:  # Keep the shortest input for each error type and line, and go on fuzzing.
            place = [frame for frame in traceback.extract_tb(error.__traceback__) if ".venv" not in frame.filename][-1]
            file = FOUND / f"{name}-{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if not file.exists() or len(data) < file.stat().st_size:
                file.write_bytes(data)

    Path("corpus").mkdir()
    for number, data in enumerate(sound):
        Path(f"corpus/{number}").write_bytes(data)
    options = [f"-max_total_time={seconds}", "-timeout=5", "-max_len=100000", f"-artifact_prefix={FOUND}/{name}-"]
    atheris.Setup([sys.argv[0], "corpus", "-seed=1", "-print_final_stats=1", *options], attempt, custom_mutator=mutate)
    atheris.Fuzz()


def in_a_process(name: str, seconds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), "--one", name, "--seconds", str(seconds)]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace").stderr
    tried = re.search(r"number_of_executed_units: (\d+)", log)
    if not tried:
        raise RuntimeError(f"{name} could not be fuzzed:\n{log[-2000:]}")
    return f"{name}: {int(tried[1]):,} inputs" + "".join(f"\n  {file.name}" for file in FOUND.glob(f"{name}-*"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", default=list(PARSERS), help=", ".join(PARSERS))
    parser.add_argument("--seconds", type=int, default=60, help="for each parser")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        fuzz(given.parsers[0], given.seconds)
    FOUND.mkdir(parents=True, exist_ok=True)
    for old in (file for name in given.parsers for file in FOUND.glob(f"{name}-*")):
        old.unlink()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for line in pool.map(lambda name: in_a_process(name, given.seconds), given.parsers):
            print(line, flush=True)
    sys.exit(any(FOUND.iterdir()))
