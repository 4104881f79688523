"""Find and run the programs of llama.cpp and Ollama, and make a GGUF file with them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from pytest_qlora.core.errors import BadInput, MeasurementFailed
from pytest_qlora.core.files import building, discard, file_digest, json_digest
from pytest_qlora.core.text import excerpt
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.merge.folder import MergedModel

CONVERTER = "convert_hf_to_gguf.py"
OLLAMA_CONFLICT = "conda-forge's Ollama crashes in an environment that holds llama.cpp too"
_LLAMA_CPP = "`conda install -c conda-forge llama.cpp`, `brew install llama.cpp`, or build it in the --llama-cpp folder"
_HOW_TO_INSTALL = {
    "llama-quantize": _LLAMA_CPP,
    "llama-server": _LLAMA_CPP,
    "ollama": f"see https://ollama.com/download, or `conda create -n ollama -c conda-forge ollama` ({OLLAMA_CONFLICT})",
    CONVERTER: "it is in llama.cpp's source, not among its programs. Run `git clone --depth 1 "
    "https://github.com/ggml-org/llama.cpp`, and name that folder with --llama-cpp or LLAMA_CPP_DIR",
}
_SUBFOLDERS = ("", "vendor/llama.cpp", "build/bin", "bin")
"""Where to look in the user's llama.cpp folder. llama-cpp-python's source package uses vendor/llama.cpp."""
WRITTEN_BY_THE_CONVERTER = ("F32", "F16", "BF16", "Q8_0")
"""The GGUF types that need no llama-quantize."""


def find_programs(names: list[str], tree: Path | None) -> dict[str, Path]:
    """Find each program in the folder `tree`, or else on the PATH. Raise BadInput with how to install any missing."""
    if tree and not tree.is_dir():
        raise BadInput(f"--llama-cpp: there is no folder {tree}")
    found = {}
    for name in names:
        own = (tree / folder / name for folder in _SUBFOLDERS if tree and (tree / folder / name).is_file())
        if path := next(own, None) or shutil.which(name):
            found[name] = Path(path).absolute()
    if missing := [name for name in names if name not in found]:
        raise BadInput("\n".join(f"{name} was not found: {_HOW_TO_INSTALL[name]}" for name in missing))
    return found


def check_can_make(kind: str, programs: dict[str, Path]) -> None:
    """Raise BadInput if this GGUF type cannot be made. Call this before the merge, which can take minutes."""
    if not find_spec("sentencepiece"):
        raise BadInput(f"{CONVERTER} needs sentencepiece: pip install 'pytest-qlora[gguf]'")
    if kind not in WRITTEN_BY_THE_CONVERTER:
        known = re.findall(r"(?m)^ *\d+ +or +(\w+)", attempt(programs["llama-quantize"], "--help").stdout)
        if known and kind not in known:
            raise BadInput(f"--gguf: llama-quantize has no type {excerpt(kind)}; it has {', '.join(sorted(known))}")


def gguf_file(lab: Lab, merged: MergedModel, kind: str, programs: dict[str, Path]) -> Path:
    """Convert the merged model to GGUF. An earlier file is reused if the model, type and programs are the same."""
    tools = [file_digest(programs[name]) for name in (CONVERTER, "llama-quantize") if name in programs]
    file = lab.output / "exports" / json_digest([merged.files, kind, tools])[:16] / f"model-{kind}.gguf"
    if file.is_file():
        return file
    if file.parent.exists():
        discard(file.parent)
    direct = kind in WRITTEN_BY_THE_CONVERTER
    with building(file.parent) as folder:
        converted = folder / (file.name if direct else "unquantized.gguf")
        lab.workers.progress.show("converting to GGUF")
        command = (
            programs[CONVERTER],
            merged.path,
            "--outfile",
            converted,
            "--outtype",
            kind.lower() if direct else "auto",
        )
        run(CONVERTER, sys.executable, *command, variables={"HF_HUB_OFFLINE": "1"})
        if not direct:
            lab.workers.progress.show(f"quantizing to {kind}")
            run("llama-quantize", programs["llama-quantize"], converted, folder / file.name, kind)
            converted.unlink()
    return file


def attempt(*command: str | Path, variables: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command without raising if it fails. The result's `stdout` includes standard error."""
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
    """Run a command and return its output. Raise MeasurementFailed with the last lines if it fails."""
    done = attempt(*command, variables=variables)
    if done.returncode:
        raise MeasurementFailed(f"{what} failed with status {done.returncode}:\n{last_lines(done.stdout)}")
    return done.stdout


def last_lines(log: str) -> str:
    return "\n".join(f"  {line[-300:]}" for line in log.strip().splitlines()[-6:])
