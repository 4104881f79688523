"""The client for OpenAI-compatible servers. It never takes an error or a broken stream for the model's answer."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from multiprocessing.pool import ThreadPool
from typing import Any, Self
from urllib.parse import urlsplit

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.limits import parse_json
from pytest_qlora.core.recipe.sources import Connection
from pytest_qlora.core.reply import ToolCall
from pytest_qlora.core.text import excerpt
from pytest_qlora.engine.evidence import ServedReply

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60
_USUAL_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
_BROKEN_CHARACTER = re.compile(r"Failed to parse input at pos \d+: (.*\ufffd.*)", re.DOTALL)
"""Matches the HTTP 500 of llama.cpp's build 9222 for a reply that is not valid UTF-8. The error quotes the reply."""


class Question(Frozen):
    """One request to a server: the route after the base URL, and the JSON body."""

    route: str
    body: dict[str, Any]


class RequestRefused(BadInput):
    """The server will not answer this request, however often it is sent."""


class _TransientFailure(Exception):
    """A failure that may not happen again if the request is retried."""

    def __init__(self, cause: str, wait_seconds: float | None = None) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class Client:
    """Sends requests through the `openai` package, but retries them itself: the package retries no broken stream."""

    def __init__(self, url: str, table: Connection, name: str) -> None:
        """`name` is the name of the recipe's table, for error messages."""
        import httpx2
        import openai  # Importing this takes a second.

        self.url, self._table, self._name = url, table, name
        self._key = os.environ.get(table.api_key_env, "").strip() if table.api_key_env else None
        if table.api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise RequestRefused(f"{name}.api_key_env: {table.api_key_env} is not set, or is not printable ASCII")
        root, _, query = url.partition("?")
        http = httpx2.Client(
            # Connections are not reused: llama.cpp may close one after a stream, which would look like a cut reply.
            limits=httpx2.Limits(max_connections=table.concurrency, max_keepalive_connections=0),
            # A proxy set in the environment must not receive requests that are meant for this machine.
            trust_env=urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"),
            event_hooks={"request": [self._set_headers]},
        )
        self._openai = openai.OpenAI(
            base_url=root,
            api_key="unused",
            default_query=dict([query.split("=")]) if query else None,
            timeout=table.timeout_seconds,
            max_retries=0,
            http_client=http,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._openai.close()

    def _set_headers(self, request: Any) -> None:
        """Send the recipe's key, and drop the headers that `openai` adds from OPENAI_* variables meant for others."""
        for name in request.headers.keys() - _USUAL_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        if self._key and "?" in self.url:  # Only Azure's URLs have a query, and Azure reads the key from this header.
            request.headers["api-key"] = self._key

    def ask_all(
        self,
        questions: Sequence[Question],
        *,
        give_up_after: int,
        on_reply: Callable[[Question, ServedReply], None] = lambda question, reply: None,
    ) -> list[ServedReply]:
        """Send the requests concurrently. Once `give_up_after` of them have got no answer, the rest are not sent."""
        stop, unanswered = threading.Event(), []

        def ask(question: Question) -> ServedReply:
            try:
                reply = self._ask(question, stop)
            except RequestRefused:
                stop.set()
                raise
            if reply.answered:
                on_reply(question, reply)
            else:
                unanswered.append(question)
            if len(unanswered) >= give_up_after:
                stop.set()
            return reply

        # The pool's threads are daemons, so Ctrl-C does not wait for a request that is under way.
        with ThreadPool(self._table.concurrency) as pool:
            try:
                return pool.map(ask, questions, chunksize=1)
            finally:
                stop.set()

    def _ask(self, question: Question, stop: threading.Event) -> ServedReply:
        """Send one request, and retry it with growing waits after each transient failure."""
        failures: list[str] = []
        while not stop.is_set():
            try:
                return self._attempt(question).model_copy(update={"retried": failures})
            except _TransientFailure as failure:
                failures.append(str(failure))
                if len(failures) > self._table.retries:
                    break
                growing = _FIRST_WAIT_SECONDS * 4 ** (len(failures) - 1)
                stop.wait(min(growing if failure.wait_seconds is None else failure.wait_seconds, _LONGEST_WAIT_SECONDS))
        return ServedReply(answered=False, retried=failures)

    def _attempt(self, question: Question) -> ServedReply:
        import httpx2
        import openai

        started, limit = time.perf_counter(), self._table.timeout_seconds
        try:
            return (
                self._streamed(question, started)
                if question.body.get("stream")
                else self._unstreamed(question, started)
            )
        except openai.APIStatusError as error:
            raise self._status_error(error.response) from None
        except (openai.APIError, httpx2.StreamError, _TransientFailure) as error:
            if isinstance(error, openai.APITimeoutError) or time.perf_counter() - started > limit:
                raise _TransientFailure(f"timed out after {limit:g} s ({self._name}.timeout_seconds)") from None
            if isinstance(error.__cause__, httpx2.ConnectError):
                raise _TransientFailure(f"it cannot be reached ({self._mask_key(str(error.__cause__))})") from None
            if isinstance(error, openai.APIConnectionError | httpx2.StreamError):
                raise _TransientFailure(f"the reply was cut ({type(error.__cause__ or error).__name__})") from None
            if isinstance(error, openai.APIError):
                raise _TransientFailure(
                    f"the stream reported {excerpt(self._mask_key(str(error.body)), 200)}"
                ) from None
            raise

    def _streamed(self, question: Question, started: float) -> ServedReply:
        import openai

        chunks = self._openai.post(
            question.route, body=question.body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
        )
        # The package's own timeout restarts with every byte, so it does not limit the whole reply.
        deadline = threading.Timer(started + self._table.timeout_seconds - time.perf_counter(), chunks.close)
        with chunks:
            if "event-stream" not in chunks.response.headers.get("content-type", ""):
                raise RequestRefused(f"{self.url} answered without streaming; is it OpenAI-compatible?")
            deadline.start()
            try:
                return _assemble_reply(chunks, started, self._mask_key)
            finally:
                deadline.cancel()

    def _unstreamed(self, question: Question, started: float) -> ServedReply:
        """Send a request without streaming."""
        import openai

        try:
            text = self._openai.post(question.route, body=question.body, cast_to=str)
        except openai.InternalServerError as error:
            message = error.body.get("message") if isinstance(error.body, dict) else None
            if not (quoted := _BROKEN_CHARACTER.fullmatch(str(message))):
                raise
            # The error does not say whether the model stopped, so the reply counts as truncated.
            cut = {"text": quoted[1], "finish_reason": "length"}
            return _assemble_reply([{"choices": [cut]}], started, self._mask_key)
        try:
            body = parse_json(text)
            choice = body["choices"][0]
            ended = {"delta": choice.get("message"), "finish_reason": choice.get("finish_reason") or "stop"}
        except (ValueError, LookupError, TypeError, AttributeError):
            said = excerpt(self._mask_key(text), 200)
            raise RequestRefused(f"{self.url} sent something other than a chat completion: {said}") from None
        return _assemble_reply([body | {"choices": [choice | ended]}], started, self._mask_key)

    def _status_error(self, response: Any) -> Exception:
        status, variable = response.status_code, self._table.api_key_env
        cause = f"HTTP {status} {excerpt(self._mask_key(response.text), 300)}"
        if status in (408, 429) or status >= 500:
            return _TransientFailure(cause, asked_wait(response.headers))
        if status in (401, 403):  # The body is left out, because it may quote part of the key.
            advice = f"check {variable}" if variable else f"name a variable in {self._name}.api_key_env"
            cause = f"HTTP {status}; {advice}"
        if status == 404 or response.is_redirect:
            cause += f'; check {self._name}.model and {self._name}.url, which usually ends in "/v1"'
        return RequestRefused(f"{self.url} refused the request with {cause}")

    def _mask_key(self, text: str) -> str:
        """Mask the API key in a server's text. Some servers quote a key that they refuse."""
        return text.replace(self._key, "[key]") if self._key else text


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a busy server asks the client to wait. The header holds a number or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


@dataclass
class _Deltas:
    """The parts of a reply that have been streamed so far."""

    text: str = ""
    reasoning: str = ""
    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    """By index, each tool call's name and its arguments so far."""
    chunks: int = 0

    def add(self, delta: dict[str, Any]) -> bool:
        """Append a chunk's delta, and return whether it held anything.

        vLLM sends reasoning as `reasoning`, and llama.cpp and SGLang send it as `reasoning_content`.
        """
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


def _assemble_reply(chunks: Iterable[Any], started: float, mask_key: Callable[[str], str]) -> ServedReply:
    """Join a stream's chunks into a reply, timed from `started`. Raise _TransientFailure if the stream was cut."""

    def joined(streamed: str) -> str:
        """Rejoin surrogate pairs that were split between chunks. Raise UnicodeDecodeError if a half is missing."""
        return mask_key(streamed.encode("utf-16", "surrogatepass").decode("utf-16"))

    said, usage = _Deltas(), dict[str, int]()
    first = last = finish = None
    try:
        for chunk in chunks:
            now, counted = time.perf_counter() - started, chunk.get("usage") or {}
            usage |= {key: int(counted[key]) for key in ("prompt_tokens", "completion_tokens") if counted.get(key)}
            choice = (chunk.get("choices") or [{}])[0]
            grew = said.add(choice.get("delta") or {"content": choice.get("text")})
            finish = choice.get("finish_reason") or finish
            if grew or choice.get("finish_reason"):
                first, last = first or now, now
        text, reasoning = joined(said.text), joined(said.reasoning)
        calls = [
            ToolCall(name=joined(name), arguments=_arguments(joined(given))) for name, given in said.calls.values()
        ]
    except (ValueError, AttributeError, TypeError, LookupError, OverflowError, RecursionError):
        raise _TransientFailure("the reply was cut in the middle of a chunk") from None
    if finish in (None, "abort", "error"):
        raise _TransientFailure("the reply was cut before the answer had finished")
    return ServedReply(
        text=text,
        reasoning=reasoning,
        tool_calls=calls,
        truncated=finish == "length",
        tokens=usage.get("completion_tokens", said.chunks),
        prompt_tokens=usage.get("prompt_tokens", 0),
        counted_by_server="completion_tokens" in usage,
        first_token_seconds=first or 0,
        seconds=last or 0,
    )


def _arguments(text: str) -> Any:
    """Parse a tool call's arguments. Return the text itself if it is not JSON."""
    try:
        return parse_json(text or "{}")
    except ValueError:
        return text
