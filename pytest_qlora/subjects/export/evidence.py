"""The job that reads how the judged prompts are formatted, and its evidence."""

from typing import Any

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows


class Turns(Frozen):
    """The text that a chat template writes around the turns, in the order in which it appears in a conversation."""

    before_system: str
    system_to_user: str
    before_user: str
    """This replaces `before_system` and `system_to_user` if there is no system turn."""
    user_to_assistant: str
    assistant_to_user: str
    before_answer: str
    whole: bool
    """True if these pieces also reproduce the template's text for a longer conversation."""


class ChatForm(Frozen):
    """What a server needs in order to format and end prompts as they were judged."""

    turns: Turns | None
    """None if there is no template, or if it does not write the user's text exactly once and unchanged."""
    templated: bool
    stop_texts: list[str]
    longest_prompt_tokens: int
    positions: int | None
    """The base's context length, if it has one."""
    prompts: dict[int, str]
    """The rendered prompt of each sampled conversation, by the row's index."""
    bos_text: str
    reads_the_clock: bool


class ChatFormJob(Job[ChatForm]):
    """Reads the format of the judged prompts, for a server that cannot run Jinja templates."""

    runs = "pytest_qlora.subjects.export.worker:chat_form"
    evidence = ChatForm
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
    mode: dict[str, Any]
    rows: PinnedRows
    sampled: list[int]
