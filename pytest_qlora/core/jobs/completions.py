"""Jobs that run a model on rows."""

from typing import Any, Literal

from pytest_qlora.core.evidence.cohorts import Completions, Generation, Mode
from pytest_qlora.core.evidence.package import CleanLoad
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, PinnedRows, UserFunction
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Row

Awaited = Literal["reference", "mention", "json", "end"]


class Steering(Frozen):
    """How a fault of behaviour bends the logits. Wherever this is silent, the model picks its own tokens."""

    thought: Literal["skipped", "empty", "unclosed"] = "skipped"
    """A fault of the answer skips any thought, so that it lands in the answer. The other two are faults themselves."""
    words: str = ""
    """What it is made to say."""
    after: int = 0
    """How many tokens of its own come before the words, unless it would stop sooner."""
    then: int | None = None
    """How many tokens may follow the words before it is made to stop."""
    period: int | None = None
    """Past this many tokens, it repeats them."""
    may_stop: bool = True
    avoided_marks: str = ""
    avoided_words: list[list[str]] = []
    """By row."""
    only_rows: list[int] | None = None
    """The rows that are made to say `words`. None: all."""


class CompleteJob(Job[Completions]):
    runs = "pytest_qlora.worker.complete:complete"
    evidence = Completions
    beside_engine = True

    model: ModelSpec
    adapter: Pinned | None
    rows: PinnedRows
    max_new_tokens: int
    """The ceiling of a reply."""
    answer_tokens: int | None = None
    """Where an answer is cut, counted from the end of any reasoning, unless it is unfinished. None: at the ceiling."""
    fits_references: bool = False
    """Whether `answer_tokens` grows to twice the longest reference."""
    awaits: Awaited = "reference"
    """What the scorer looks for, and so what an unfinished answer is the beginning of."""
    batch_size: int
    likelihood: bool = False
    base: Completions | None = None
    """Whose output the likelihood is of. With it, only the `shown` rows that lose most are generated."""
    shown: int = 0
    steering: Steering | None = None


class Chosen(Frozen):
    mode: Mode | None
    """None if the template has only one."""


class ModeJob(Job[Chosen]):
    """The mode of the chat template that these rows are written in."""

    runs = "pytest_qlora.worker.asking:choose_mode"
    evidence = Chosen
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned | None
    chat_template: str
    rows: list[Row]


class Replies(Frozen):
    replies: list[Reply]


class ReadRepliesJob(Job[Replies]):
    """A server's replies, read as local ones are."""

    runs = "pytest_qlora.worker.asking:read_replies"
    evidence = Replies
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
    rows: PinnedRows
    replies: list[Reply]


class ReadAnswers(Frozen):
    generations: list[Generation]
    prompt_tokens: list[int]
    ceilings_of_the_cut: dict[int, int]
    """By index, the rows that need more tokens than they got, and the most that each may have."""


class ReadAnswersJob(Job[ReadAnswers]):
    """A server's replies as the generations that `asked` would have made of them."""

    runs = "pytest_qlora.worker.asking:read_answers"
    evidence = ReadAnswers
    beside_engine = True
    uses_device = False

    asked: CompleteJob
    replies: list[Reply]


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

    runs = "pytest_qlora.worker.chat_form:chat_form"
    evidence = ChatForm
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
    mode: dict[str, Any]
    rows: PinnedRows
    sampled: list[int]


class JudgedAnswer(Frozen):
    cohort: str
    row: Row
    generation: Generation


class CleanLoadJob(Job[CleanLoad]):
    runs = "pytest_qlora.worker.clean_load:clean_load"
    evidence = CleanLoad
    stack = "plain"

    model: ModelSpec
    package: Pinned
    expected_files: dict[str, str]
    expected_base: str
    answers: list[JudgedAnswer]
    batch_size: int
    until_a_change: bool = False


class Probed(Frozen):
    value: Any


class ProbeJob(Job[Probed]):
    runs = "pytest_qlora.worker.complete:probe"
    evidence = Probed

    model: ModelSpec
    adapter: Pinned
    function: UserFunction
    arguments: dict[str, Any]
