"""Turning a row into a request to a server, and storing replies so that no request has to be sent twice."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.rows import Message, Row
from pytest_qlora.core.text import count
from pytest_qlora.data.encoding import untemplated_prompt
from pytest_qlora.engine.client import Client, Question
from pytest_qlora.engine.evidence import ServedReply
from pytest_qlora.lab.cache import locked
from pytest_qlora.lab.exchange import read_entry, write_entry
from pytest_qlora.lab.workers import Workers


def question_for(row: Row, model: str, max_tokens: int, *, templated: bool, more: dict[str, Any]) -> Question:
    """Build the request for a greedy reply to the row. `more` holds further fields for its body."""
    body: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    if row.is_text or not templated:
        return Question(route="completions", body=body | {"prompt": untemplated_prompt(row)} | more)
    body["messages"] = [_as_openai(turn) for turn in row.context]
    if row.tools:
        body["tools"] = row.tools
    if row.chat_template_kwargs:
        body["chat_template_kwargs"] = row.chat_template_kwargs
    return Question(route="chat/completions", body=body | more)


def _as_openai(turn: Message) -> Message:
    """Convert a chat turn to OpenAI's format, in which a tool call has an id and its arguments are JSON text."""
    calls = [
        {"id": f"call_{at}", "type": "function", **call, "function": {**function, "arguments": arguments}}
        for at, call in enumerate(turn.get("tool_calls") or ())
        for function in [call["function"]]
        for given in [function.get("arguments", {})]
        for arguments in [given if isinstance(given, str) else json.dumps(given)]
    ]
    kept = {key: turn[key] for key in ("role", "content", "name", "tool_call_id") if key in turn}
    return kept | ({"tool_calls": calls} if calls else {})


class StoredReply(Frozen):
    question: Question
    reply: ServedReply


def ask_and_keep(
    workers: Workers, connect: Callable[[], Client], questions: Sequence[Question], folder: Path, label: str
) -> list[ServedReply]:
    """Return the reply to each request, and send only the requests whose reply is not stored in `folder` yet.

    Each model needs a folder of its own. Replies are stored as they arrive. Raise CannotMeasure if one does not arrive.
    """

    def entry(question: Question) -> Path:
        return folder / json_digest([question.route, question.body | {"model": None}])

    def keep(question: Question, reply: ServedReply) -> None:
        write_entry(entry(question), StoredReply(question=question, reply=reply))
        replies[entry(question)] = reply
        workers.progress.show(f"{label}, {len(replies):,}/{len(wanted):,}")

    wanted = {entry(question): question for question in questions}
    with locked(
        workers.cache / "locks" / folder.name, lambda: workers.progress.show(f"{label}: waiting for another run")
    ):
        replies = {
            path: kept.reply
            for path in wanted
            if (kept := read_entry(path, StoredReply)) and path.stat().st_mtime >= workers.fresh_since
        }
        if missing := [question for path, question in wanted.items() if path not in replies]:
            with connect() as client:
                try:
                    asked = client.ask_all(missing, give_up_after=1, on_reply=keep)
                finally:
                    workers.progress.clear()
            if len(replies) < len(wanted):
                causes = max((reply.retried for reply in asked if not reply.answered), key=len)
                raise CannotMeasure(
                    f"{client.url} gave no answer in {count(len(causes), 'attempt')}: {causes[-1]}. "
                    f"{len(replies):,} of {count(len(wanted), 'answer')} had come, and a rerun asks only for the rest"
                )
    return [replies[entry(question)] for question in questions]
