"""Converting a merged model to GGUF, and quantizing it."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import building, discard, file_digest, json_digest
from pytest_qlora.core.text import excerpt
from pytest_qlora.exporting.programs import CONVERTER, attempt, run
from pytest_qlora.measure.export import Export
from pytest_qlora.measure.lab import Lab

WRITTEN_BY_THE_CONVERTER = ("F32", "F16", "BF16", "Q8_0")


def refuse_what_cannot_be_made(kind: str, programs: dict[str, Path]) -> None:
    """Before the merge, which can take minutes."""
    if not find_spec("sentencepiece"):
        raise BadInput(f"{CONVERTER} needs sentencepiece: pip install 'pytest-qlora[gguf]'")
    if kind not in WRITTEN_BY_THE_CONVERTER:
        known = re.findall(r"(?m)^ *\d+ +or +(\w+)", attempt(programs["llama-quantize"], "--help").stdout)
        if known and kind not in known:
            raise BadInput(f"--gguf: llama-quantize has no type {excerpt(kind)}; it has {', '.join(sorted(known))}")


def gguf_file(lab: Lab, merged: Export, kind: str, programs: dict[str, Path]) -> Path:
    """It is made once for the same merged model, type and tools."""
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
