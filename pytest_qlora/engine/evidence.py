"""The jobs that run a model on rows, and what they return."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.reply import Reply
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, UserFunction


class Generation(Reply):
    """A reply that was generated here."""

    tokens: list[int]
    """Including the stop token, if it came."""
    finite: bool = True
    markers: list[str] = []
    """Special tokens within the answer, which `text` leaves out."""
    past_context: bool = sparse(False)
    """Its prompt alone takes all the positions that the model has."""

    @property
    def answer_tokens(self) -> list[int]:
        """Without the reasoning and the stop token."""
        return self.tokens[self.reasoning_tokens : len(self.tokens) - (not self.truncated)]


class Forced(Frozen):
    """A model's view of one given answer."""

    nats: float
    """The answer's log-likelihood, or the KL divergence from the base along it, summed over its tokens."""
    tokens: int


class ForcedRows(Frozen):
    rows: list[list[Forced]]
    """By row, then by answer."""


class Completions(Frozen):
    """One model's work on one set of rows."""

    generations: dict[int, Generation]
    """By row index."""
    batches: list[list[int]]
    """The rows that were generated together. Greedy output varies with the batch, so a rerun needs this."""
    stop_tokens: list[int]
    path: str = "generate"
    log_likelihoods: list[float] | None = None
    """Nats a token for the base's own output, by row."""
    forced: list[list[Forced]] | None = None
    """For the perplexity, multiple_choice and kl scorers."""

    def followed_by(self, more: "Completions") -> "Completions":
        """With the generations of the next round's rows."""
        start = len(self.generations)
        return self.model_copy(
            update={
                "generations": self.generations | {start + at: found for at, found in more.generations.items()},
                "batches": self.batches + [[start + at for at in batch] for batch in more.batches],
            }
        )


class ServedReply(Reply):
    tokens: int = 0
    counted_by_server: bool = False
    """Otherwise `tokens` is the number of chunks."""
    first_token_seconds: float = 0
    seconds: float = 0
    """Both are of the attempt that succeeded."""
    retried: list[str] = []
    """What went wrong in each attempt that failed."""
    answered: bool = True
    unparsed: bool = sparse(False)
    """The server left reasoning or a call in the answer's text."""
    prompt_tokens: int = sparse(0)
    """As the server counts them; 0 where it does not say."""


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
    runs = "pytest_qlora.engine.worker.complete:complete"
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


class Replies(Frozen):
    replies: list[Reply]


class ReadRepliesJob(Job[Replies]):
    """A server's replies, read as local ones are."""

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
    """By index, the rows that need more tokens than they got, and the most that each may have."""


class ReadAnswersJob(Job[ReadAnswers]):
    """A server's replies as the generations that `asked` would have made of them."""

    runs = "pytest_qlora.engine.worker.budget:read_answers"
    evidence = ReadAnswers
    beside_engine = True
    uses_device = False

    asked: CompleteJob
    replies: list[Reply]


class Probed(Frozen):
    value: Any


class ProbeJob(Job[Probed]):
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
    """The log-likelihood of each row's last answer, or of each of its `choices` in that place."""

    runs = "pytest_qlora.engine.worker.likelihoods:likelihoods"

    choices: list[list[str]] | None = None


class DivergenceJob(_ScoringJob):
    """KL(base || model), along the base's own answers."""

    runs = "pytest_qlora.engine.worker.likelihoods:divergences"

    base: ModelSpec
    answers: list[list[int]]
