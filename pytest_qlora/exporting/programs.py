"""Finding and running the programs of llama.cpp and Ollama."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from pytest_qlora.core.errors import BadInput, MeasurementFailed

CONVERTER = "convert_hf_to_gguf.py"
SEPARATELY = "conda-forge's Ollama crashes in an environment that holds llama.cpp too"
_LLAMA_CPP = "`conda install -c conda-forge llama.cpp`, `brew install llama.cpp`, or build it in the --llama-cpp folder"
_HOW_TO_INSTALL = {
    "llama-quantize": _LLAMA_CPP,
    "llama-server": _LLAMA_CPP,
    "ollama": f"see https://ollama.com/download, or `conda create -n ollama -c conda-forge ollama` ({SEPARATELY})",
    CONVERTER: "it is in llama.cpp's source, not among its programs. Run `git clone --depth 1 "
    "https://github.com/ggml-org/llama.cpp`, and name that folder with --llama-cpp or LLAMA_CPP_DIR",
}
_WITHIN_A_TREE = ("", "vendor/llama.cpp", "build/bin", "bin")
"""The second is where the source package of llama-cpp-python has it."""


def find_programs(names: list[str], tree: Path | None) -> dict[str, Path]:
    """In the user's llama.cpp folder, or else on the PATH. BadInput says how to install each that is missing."""
    if tree and not tree.is_dir():
        raise BadInput(f"--llama-cpp: there is no folder {tree}")
    found = {}
    for name in names:
        own = (tree / folder / name for folder in _WITHIN_A_TREE if tree and (tree / folder / name).is_file())
        if path := next(own, None) or shutil.which(name):
            found[name] = Path(path).absolute()
    if missing := [name for name in names if name not in found]:
        raise BadInput("\n".join(f"{name} was not found: {_HOW_TO_INSTALL[name]}" for name in missing))
    return found


def attempt(*command: str | Path, variables: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Standard error is in `stdout` too."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | dict(variables or {}),
        encoding="utf-8",
        errors="backslashreplace",
    )


def run(what: str, *command: str | Path, variables: Mapping[str, str] | None = None) -> str:
    done = attempt(*command, variables=variables)
    if done.returncode:
        raise MeasurementFailed(f"{what} failed with status {done.returncode}:\n{last_lines(done.stdout)}")
    return done.stdout


def last_lines(log: str) -> str:
    return "\n".join(f"  {line[-300:]}" for line in log.strip().splitlines()[-6:])
