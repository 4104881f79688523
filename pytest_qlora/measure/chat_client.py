"""Streaming from an OpenAI-compatible server, so that a failed request is never taken for an answer."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import httpx2

from pytest_qlora.core.errors import BadInput, MeasurementFailed
from pytest_qlora.core.evidence.serving import ServedReply
from pytest_qlora.core.limits import parse_json
from pytest_qlora.core.recipe.shipping import ServingTable
from pytest_qlora.core.reply import ToolCall
from pytest_qlora.core.text import count, excerpt
from pytest_qlora.measure.endpoint import asked_wait, connect, hide_key

_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 30
_GIVE_UP_AFTER = 8
"""Rows with no answer, after which the rest are not sent."""


@dataclass(frozen=True)
class Question:
    route: str
    body: dict[str, Any]


@dataclass
class _Deltas:
    """A reply while it streams."""

    text: str = ""
    reasoning: str = ""
    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    """By index, the name and the arguments so far."""
    chunks: int = 0

    def add(self, delta: dict[str, Any]) -> bool:
        """Whether it held anything. vLLM says `reasoning`, and llama.cpp and SGLang say `reasoning_content`."""
        text, calls = str(delta.get("content") or ""), delta.get("tool_calls") or ()
        reasoning = str(delta.get("reasoning_content") or delta.get("reasoning") or "")
        self.text += text
        self.reasoning += reasoning
        for call in calls:
            function = call.get("function") or {}
            index = call.get("index", len(self.calls) - (not function.get("name")))
            name, arguments = self.calls.get(index, ("", ""))
            more = function.get("arguments") or ""
            more = more if isinstance(more, str) else json.dumps(more)
            self.calls[index] = (name or str(function.get("name") or ""), arguments + more)
        self.chunks += (grew := bool(text or reasoning or calls))
        return grew


def _arguments(text: str) -> Any:
    try:
        return parse_json(text or "{}")
    except ValueError:
        return text


class _Passing(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


def ask_all(
    url: str, key: str | None, table: ServingTable, questions: Sequence[Question]
) -> tuple[list[ServedReply], float]:
    """The replies, and the seconds that they took together at the table's concurrency."""
    # No connection is used twice: llama.cpp may close one after a stream, which would look like a cut reply.
    limits = httpx2.Limits(max_connections=table.concurrency, max_keepalive_connections=0)
    with connect(url, key, table.timeout_seconds, limits=limits) as http:
        client = _Client(http, key, table)
        first = client.ask(questions[0])  # Not timed: some servers load the model on its first use.
        if not first.answered:
            raise MeasurementFailed(
                f"{url} gave no answer in {count(len(first.retried), 'attempt')}: {first.retried[-1]}"
            )
        started = time.perf_counter()
        with ThreadPoolExecutor(table.concurrency) as pool:
            try:
                return list(pool.map(client.ask, questions)), time.perf_counter() - started
            finally:
                client.stop.set()


class _Client:
    def __init__(self, http: httpx2.Client, key: str | None, table: ServingTable) -> None:
        self._http, self._key, self._table = http, key, table
        self._unanswered: list[Question] = []
        self.stop = threading.Event()

    def ask(self, question: Question) -> ServedReply:
        failures: list[str] = []
        while not self.stop.is_set():
            try:
                return self._attempt(question).model_copy(update={"retried": failures})
            except _Passing as failure:
                failures.append(str(failure))
                if len(failures) > self._table.retries:
                    break
                wait = max(failure.wait_seconds, _FIRST_WAIT_SECONDS * 2 ** (len(failures) - 1))
                self.stop.wait(min(wait, _LONGEST_WAIT_SECONDS))
        self._unanswered.append(question)
        if len(self._unanswered) >= _GIVE_UP_AFTER:
            self.stop.set()
        return ServedReply(answered=False, retried=failures)

    def _hidden(self, text: str) -> str:
        return hide_key(text, self._key)

    def _whole(self, streamed: str) -> str:
        """The halves of a surrogate pair may come in two chunks."""
        try:
            return self._hidden(streamed.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeDecodeError:
            raise _Passing("the stream was cut in the middle of a character") from None

    def _attempt(self, question: Question) -> ServedReply:
        started = time.perf_counter()
        try:
            with self._http.stream("POST", question.route, json=question.body) as response:
                if response.status_code != 200:
                    self._refuse(response)
                if "event-stream" not in response.headers.get("content-type", ""):
                    raise BadInput(f"{self._http.base_url} answered without streaming; is it OpenAI-compatible?")
                return self._read(response.iter_lines(), started)
        except httpx2.TimeoutException:
            raise _Passing(f"timed out after {self._table.timeout_seconds:g} s") from None
        except httpx2.ConnectError as error:
            raise _Passing(f"it cannot be reached ({self._hidden(str(error))})") from None
        except httpx2.RequestError as error:
            raise _Passing(f"the stream was cut ({type(error).__name__})") from None

    def _refuse(self, response: httpx2.Response) -> None:
        status = response.status_code
        cause = f"HTTP {status} {excerpt(self._hidden(response.read().decode(errors='replace')), 200)}"
        if status in (408, 429) or status >= 500:
            raise _Passing(cause, asked_wait(response.headers) or 0)
        if status in (401, 403):  # Without the body, which may quote part of the key.
            variable = self._table.api_key_env
            cause = f"HTTP {status}; " + (f"check {variable}" if variable else "name a variable in serving.api_key_env")
        hint = "; check serving.url and serving.model" * (status == 404 or response.is_redirect)
        raise BadInput(f"{self._http.base_url} refused the request with {cause}{hint}")

    def _read(self, lines: Iterator[str], started: float) -> ServedReply:
        said = _Deltas()
        first = last = finish = tokens = None
        for line in lines:
            now = time.perf_counter() - started
            if now > self._table.timeout_seconds:  # The client's own time-out starts again with every chunk.
                raise httpx2.ReadTimeout("")
            if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                continue
            try:
                chunk = parse_json(data)
                if chunk.get("error"):
                    raise _Passing(f"the stream reported {excerpt(self._hidden(str(chunk['error'])), 200)}")
                tokens = int((chunk.get("usage") or {}).get("completion_tokens") or 0) or tokens
                choice = (chunk.get("choices") or [{}])[0]
                grew = said.add(choice.get("delta") or {"content": choice.get("text")})
            except (ValueError, AttributeError, TypeError, KeyError, OverflowError):
                raise _Passing("the stream was cut in the middle of a chunk") from None
            finish = choice.get("finish_reason") or finish
            if grew or choice.get("finish_reason"):
                first, last = first or now, now
        if finish in (None, "abort", "error"):
            raise _Passing("the stream was cut before the answer had finished")
        calls = [(self._whole(name), self._whole(arguments)) for name, arguments in said.calls.values()]
        return ServedReply(
            text=self._whole(said.text),
            reasoning=self._whole(said.reasoning),
            tool_calls=[ToolCall(name=name, arguments=_arguments(arguments)) for name, arguments in calls],
            truncated=finish == "length",
            tokens=tokens or said.chunks,
            counted_by_server=tokens is not None,
            first_token_seconds=first or 0,
            seconds=last or 0,
        )
