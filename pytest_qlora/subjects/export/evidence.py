"""The job that reads the form of the judged prompts, and what it returns."""

from typing import Any

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows


class Turns(Frozen):
    """What a chat template writes around the turns' own text, in the order in which a conversation meets it."""

    before_system: str
    system_to_user: str
    before_user: str
    """In place of those two, where there is no system turn."""
    user_to_assistant: str
    assistant_to_user: str
    before_answer: str
    whole: bool
    """Whether these pieces also give the template's text for a longer conversation."""


class ChatForm(Frozen):
    turns: Turns | None
    """None if there is no template, or if it does not write a question once and as it is."""
    templated: bool
    stop_texts: list[str]
    longest_prompt_tokens: int
    positions: int | None
    prompts: dict[int, str]
    """The text of each sampled row that goes through the template."""
    bos_text: str
    reads_the_clock: bool


class ChatFormJob(Job[ChatForm]):
    """The judged prompts' form, for a server that does not read Jinja."""

    runs = "pytest_qlora.subjects.export.worker:chat_form"
    evidence = ChatForm
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
    mode: dict[str, Any]
    rows: PinnedRows
    sampled: list[int]
