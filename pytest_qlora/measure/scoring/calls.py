"""The scorer of tool calls."""

from collections import Counter
from collections.abc import Hashable, Iterable

from pytest_qlora.core.reply import Reply, ToolCall
from pytest_qlora.core.rows import Row
from pytest_qlora.measure.scoring.values import comparable


def makes_the_calls(row: Row, reply: Reply) -> bool:
    """The reference's calls in any order, and no others. Where none is due, an answer in words and no call."""
    if row.calls:
        return _counted(reply.tool_calls) == _counted(row.calls)
    answers = bool(reply.text.strip()) or not (reply.open_thought or (row.reference or "").strip())
    return answers and not (reply.tool_calls or reply.call_text)


def _counted(calls: Iterable[ToolCall]) -> Counter[Hashable]:
    return Counter((call.name, comparable(call.arguments)) for call in calls)
