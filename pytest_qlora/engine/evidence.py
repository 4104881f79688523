"""The jobs that run a model on rows, and their evidence."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.reply import Reply
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, UserFunction


class Generation(Reply):
    """A reply together with its tokens."""

    tokens: list[int]
    """The token ids, including the stop token if the model produced one."""
    finite: bool = True
    """Whether every token was chosen from finite logits."""
    markers: list[str] = []
    """The special tokens within the answer, which `text` leaves out."""
    past_context: bool = sparse(False)
    """Whether the prompt alone fills the model's context."""

    @property
    def answer_tokens(self) -> list[int]:
        """The tokens without the reasoning and the stop token."""
        return self.tokens[self.reasoning_tokens : len(self.tokens) - (not self.truncated)]


class Forced(Frozen):
    """A model's score for an answer that is given to it (teacher forcing) instead of generated."""

    nats: float
    """The answer's log-likelihood, or the KL divergence from the base along it, summed over its tokens."""
    tokens: int


class ForcedRows(Frozen):
    rows: list[list[Forced]]
    """For each row, the score of each of its given answers."""


class Completions(Frozen):
    """One model's replies and scores on one set of rows."""

    generations: dict[int, Generation]
    """The replies, by row index."""
    batches: list[list[int]]
    """The row indices of each batch. Greedy output varies with the batch, so a rerun needs the same batches."""
    stop_tokens: list[int]
    path: str = "generate"
    """How the tokens were generated: on the fast path, or by `generate` and why."""
    log_likelihoods: list[float] | None = None
    """For each row, this model's log-likelihood of the base's reply, in nats per token."""
    forced: list[list[Forced]] | None = None
    """The scores of given answers, for the perplexity, multiple_choice and kl scorers."""

    def followed_by(self, more: "Completions") -> "Completions":
        """Return a copy with the next round's generations appended."""
        start = len(self.generations)
        return self.model_copy(
            update={
                "generations": self.generations | {start + at: found for at, found in more.generations.items()},
                "batches": self.batches + [[start + at for at in batch] for batch in more.batches],
            }
        )


class ServedReply(Reply):
    """A reply from a server, with its timing and any failed attempts."""

    tokens: int = 0
    counted_by_server: bool = False
    """Whether the server reported `tokens`. If not, `tokens` is the number of streamed chunks."""
    first_token_seconds: float = 0
    seconds: float = 0
    """This and `first_token_seconds` time only the attempt that succeeded."""
    retried: list[str] = []
    """What went wrong in each attempt that failed."""
    answered: bool = True
    unparsed: bool = sparse(False)
    """Whether the server left reasoning or a tool call in the answer's text."""
    prompt_tokens: int = sparse(0)
    """The server's count of the prompt's tokens, or 0 if it reports none."""


Awaited = Literal["reference", "mention", "json", "end"]


class Steering(Frozen):
    """How to change a model's logits to plant a fault of behaviour.

    The model picks all other tokens itself.
    """

    thought: Literal["skipped", "empty", "unclosed"] = "skipped"
    """What becomes of the reasoning. "skipped" puts a fault into the answer; the other two are faults themselves."""
    words: str = ""
    """The text that the model is made to write."""
    after: int = 0
    """How many tokens the model writes freely before `words`, unless it would stop sooner."""
    then: int | None = None
    """How many tokens may follow `words` before the model is made to stop."""
    period: int | None = None
    """After this many tokens, the model is made to repeat them in a loop."""
    may_stop: bool = True
    avoided_marks: str = ""
    """No token that contains one of these characters may be chosen."""
    avoided_words: list[list[str]] = []
    """For each row, the words that the model may not begin."""
    only_rows: list[int] | None = None
    """The indices of the rows that are made to write `words`. None means all rows."""


class CompleteJob(Job[Completions]):
    """Generate a reply to each row, with the adapter or, if there is none, with the base."""

    runs = "pytest_qlora.engine.worker.complete:complete"
    evidence = Completions
    beside_engine = True

    model: ModelSpec
    adapter: Pinned | None
    rows: PinnedRows
    max_new_tokens: int
    """The most tokens that a reply may have, reasoning included."""
    answer_tokens: int | None = None
    """The tokens after the reasoning at which an answer is cut, unless it is unfinished.

    None means `max_new_tokens`.
    """
    fits_references: bool = False
    """Whether `answer_tokens` is raised to twice the length of the longest reference."""
    awaits: Awaited = "reference"
    """What the scorer looks for. A cut answer that could be the beginning of that counts as unfinished."""
    batch_size: int
    likelihood: bool = False
    base: Completions | None = None
    """The base's replies, whose likelihood is measured.

    If they are given, replies are generated only for the `shown` rows on which the likelihood drops most.
    """
    shown: int = 0
    steering: Steering | None = None


class Replies(Frozen):
    replies: list[Reply]


class ReadRepliesJob(Job[Replies]):
    """Parse a server's replies in the same way as local replies."""

    runs = "pytest_qlora.engine.worker.budget:read_replies"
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
    """By index of each row that needs more tokens than it got, the most tokens that it may have."""


class ReadAnswersJob(Job[ReadAnswers]):
    """Turn a server's replies into Generations, parsed and cut as the job `asked` would have done locally."""

    runs = "pytest_qlora.engine.worker.budget:read_answers"
    evidence = ReadAnswers
    beside_engine = True
    uses_device = False

    asked: CompleteJob
    replies: list[Reply]


class Probed(Frozen):
    value: Any


class ProbeJob(Job[Probed]):
    """Call a function of the user's with the adapted model and its tokenizer."""

    runs = "pytest_qlora.engine.worker.complete:probe"
    evidence = Probed

    model: ModelSpec
    adapter: Pinned
    function: UserFunction
    arguments: dict[str, Any]


class _ScoringJob(Job[ForcedRows]):
    evidence = ForcedRows
    beside_engine = True

    model: ModelSpec
    adapter: Pinned | None
    rows: PinnedRows
    batch_size: int


class ForcedJob(_ScoringJob):
    """Measure the log-likelihood of each row's last answer, or of each of the row's `choices` in its place."""

    runs = "pytest_qlora.engine.worker.likelihoods:likelihoods"

    choices: list[list[str]] | None = None


class DivergenceJob(_ScoringJob):
    """Measure KL(base || model) along the base's own answers."""

    runs = "pytest_qlora.engine.worker.likelihoods:divergences"

    base: ModelSpec
    answers: list[list[int]]
