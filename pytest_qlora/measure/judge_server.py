"""Asking a judge behind an OpenAI-compatible URL. Each reply is cached as soon as it comes."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.core.exchange import read_entry, write_entry
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe.evaluation import JudgeTable
from pytest_qlora.core.text import excerpt
from pytest_qlora.measure.endpoint import asked_wait, connect, hide_key, read_key
from pytest_qlora.measure.locks import locked
from pytest_qlora.measure.workers import Workers

_PAUSES = (1.0, 4.0, 15.0)
"""Seconds before each new try, when the server is busy and does not say for how long."""
_BUSY = {408, 429, 500, 502, 503, 504}


class _Said(Frozen):
    text: str


def ask_server(workers: Workers, table: JudgeTable, questions: Sequence[str]) -> list[str]:
    """The reply to each question. CannotMeasure if one that is not cached cannot be had."""
    address = f"{table.url}/chat/completions"
    folder = workers.cache / "judge"
    entries = {text: folder / json_digest([address, table.model, table.max_tokens, text]) for text in questions}

    with locked(workers.cache / "locks" / "judge", lambda: workers.progress.show("waiting for the judge")):
        replies = {
            text: said.text
            for text, entry in entries.items()
            if (said := read_entry(entry, _Said)) and entry.stat().st_mtime >= workers.fresh_since
        }
        if missing := {text: entry for text, entry in entries.items() if text not in replies}:
            replies |= _ask_all(workers, table, address, missing)
    return [replies[text] for text in questions]


def _ask_all(workers: Workers, table: JudgeTable, address: str, entries: dict[str, Path]) -> dict[str, str]:
    import httpx2

    key = read_key(table.api_key_env) if table.api_key_env else None
    if table.api_key_env and key is None:
        raise CannotMeasure(f"the judge's key is missing: ${table.api_key_env} is not set, or is not a key")
    client = connect(table.url or "", key, table.timeout_seconds)
    replies: dict[str, str] = {}
    failures: list[str] = []

    def fill(text: str) -> None:
        try:
            if not failures:
                replies[text] = _ask(client, address, table, text, key)
                write_entry(entries[text], _Said(text=replies[text]))
        except httpx2.TimeoutException:
            failures.append(f"gave no reply in {table.timeout_seconds:g} s (judge.timeout_seconds)")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            failures.append(f"cannot be reached: {error or type(error).__name__}")
        except CannotMeasure as error:
            failures.append(str(error))

    with client, ThreadPoolExecutor(table.concurrency) as pool:
        try:
            for done, _ in enumerate(pool.map(fill, entries), start=1):
                workers.progress.show(f"asking the judge, {done}/{len(entries)}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            workers.progress.clear()
    if failures:
        raise CannotMeasure(f"the judge at {table.url} {failures[0]}")
    return replies


def _ask(client: Any, address: str, table: JudgeTable, text: str, key: str | None) -> str:
    request = {"model": table.model, "messages": [{"role": "user", "content": text}]}
    response = _post(client, request | {"temperature": 0, "max_tokens": table.max_tokens})
    if response.status_code == 400 and ("max_completion_tokens" in response.text or "temperature" in response.text):
        # OpenAI's reasoning models take neither of the usual settings.
        response = _post(client, request | {"max_completion_tokens": table.max_tokens})
    said = excerpt(hide_key(response.text, key), 200)
    if response.status_code != 200:
        hint = '; most URLs end in "/v1"' * (response.status_code == 404 and "/v1/" not in address)
        raise CannotMeasure(f"answered {response.status_code}: {said}{hint}")
    try:
        content: str = response.json()["choices"][0]["message"].get("content") or ""
        return content.encode(errors="replace").decode()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CannotMeasure(f"sent something other than a chat completion: {said}") from None


def _post(client: Any, body: dict[str, Any]) -> Any:
    for pause in _PAUSES:
        if (response := client.post("chat/completions", json=body)).status_code not in _BUSY:
            return response
        asked = asked_wait(response.headers)
        time.sleep(pause if asked is None else min(asked, 60))
    return client.post("chat/completions", json=body)
