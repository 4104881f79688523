"""Start llama-server or Ollama with an exported file, so that the file can be judged."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2

from pytest_qlora.core.errors import MeasurementFailed
from pytest_qlora.core.text import excerpt
from pytest_qlora.subjects.export.programs import OLLAMA_CONFLICT, attempt, last_lines, run

SLOTS = 8
"""How many requests a server that we start handles at once."""
_START_SECONDS = 900


@dataclass(frozen=True)
class RunningServer:
    url: str
    model: str
    version: str
    prompt_for: Callable[[dict[str, Any]], str | None]
    """Returns the prompt that the server renders for a request's body, or None if the server does not show it.
    """
    keep_as: Callable[[str], object] = lambda name: None
    """Keeps the model on the server under the given name."""


@contextmanager
def llama_server(program: Path, gguf: Path, context_tokens: int, template: Path | None) -> Iterator[RunningServer]:
    port = _free_port()
    root = f"http://127.0.0.1:{port}"
    command: list[str | Path] = [program, "--model", gguf, "--alias", gguf.stem]
    command += ["--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["--parallel", str(SLOTS), "--ctx-size", str(SLOTS * context_tokens)]
    command += ["--chat-template-file", template] if template else []
    with _running(command, {}, f"{root}/health"):
        version = next((line for line in attempt(program, "--version").stdout.splitlines() if "version" in line), "")
        yield RunningServer(
            f"{root}/v1",
            gguf.stem,
            f"llama-server {version.removeprefix('version: ')}",
            prompt_for=lambda body: _post(f"{root}/apply-template", body).get("prompt"),
        )


@contextmanager
def ollama(program: Path, modelfile: Path) -> Iterator[RunningServer]:
    """Serve the model from the user's Ollama, under a temporary name.

    If Ollama is not running, one is started that uses the same model store.
    """
    root, name = _ollamas_address(), f"qlora-unjudged-{modelfile.parent.name}"
    with ExitStack() as stack:
        if not _is_up(f"{root}/api/version"):
            root = f"http://127.0.0.1:{_free_port()}"
            own = {
                "OLLAMA_HOST": root,
                "OLLAMA_NOPRUNE": "1",
                "OLLAMA_NO_CLOUD": "1",
                "OLLAMA_NUM_PARALLEL": str(SLOTS),
            }
            stack.enter_context(_running([program, "serve"], own, f"{root}/api/version"))

        def command(*words: str | Path) -> str:
            return run(f"ollama {words[0]}", program, *words, variables={"OLLAMA_HOST": root})

        def prompt_for(body: dict[str, Any]) -> str | None:
            answer = _post(f"{root}/v1/chat/completions", body | {"_debug_render_only": True})
            prompt: str | None = answer.get("_debug_info", {}).get("rendered_template")
            return prompt

        stack.callback(attempt, program, "rm", name, variables={"OLLAMA_HOST": root})
        command("create", name, "--file", modelfile)
        version = command("--version").splitlines()[0].replace("ollama version is", "Ollama")
        yield RunningServer(f"{root}/v1", name, version, prompt_for, keep_as=lambda kept: command("cp", name, kept))


def _ollamas_address() -> str:
    """Return the URL from OLLAMA_HOST, read as Ollama reads it: a host with an optional scheme and port."""
    given = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'").rstrip("/")
    if "://" in given:
        return given
    parts = urlsplit(f"//{given}")
    host = "127.0.0.1" if parts.hostname in (None, "0.0.0.0", "::") else parts.netloc.removesuffix(f":{parts.port}")
    return f"http://{host}:{parts.port or 11434}"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    """Post JSON and return the reply, or {} if the server does not know the route.

    Ollama loads the model for such a request, so a server error means that it cannot run the model.
    """
    try:
        response = httpx2.post(url, json=body, timeout=_START_SECONDS, trust_env=False)
    except httpx2.HTTPError as error:
        raise MeasurementFailed(f"{url} gave no answer: {error or type(error).__name__}") from None
    if response.is_server_error:
        hint = f" ({OLLAMA_CONFLICT})" * ("cgo execution" in response.text)
        raise MeasurementFailed(f"the server cannot run the exported model: {excerpt(response.text, 400)}{hint}")
    return dict(response.json()) if response.is_success else {}


def _is_up(url: str) -> bool:
    with suppress(httpx2.HTTPError):
        return httpx2.get(url, timeout=5, trust_env=False).status_code == 200
    return False


@contextmanager
def _running(command: list[str | Path], variables: Mapping[str, str], health: str) -> Iterator[None]:
    """Start a server, wait until its `health` URL answers, and stop it when the block ends."""
    environment, name = os.environ | dict(variables), Path(command[0]).name
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_up(health):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise MeasurementFailed(f"{name} did not start:\n{last_lines(log.read())}")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
