"""How many tokens a reply gets. Reasoning does not count against the answer, and an unfinished answer is continued."""

import re
from collections.abc import Sequence

from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Row, normalized
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.engine.evidence import CompleteJob, Generation, ReadAnswers, ReadAnswersJob, ReadRepliesJob, Replies
from pytest_qlora.engine.worker.markup import Markup
from pytest_qlora.lab.worker.load import load_config, load_tokenizer, positions_of, stop_tokens_of

_LOOP_WINDOW, _LOOP_RUN, _LOOP_NEW_RUNS = 512, 16, 25
"""A reply is stuck in a loop once its last 512 tokens hold at most 25 runs of 16 tokens that are new.

The window is long because, under greedy decoding, real reasoning loops over several hundred tokens.
"""
_LONGEST_STEP = 1024
"""The most tokens that one pass adds to long reasoning, so that a loop is noticed well before `max_new_tokens`."""


class Budget:
    """Decides where each reply of one job is cut or continued. The base and the adapter get the same budget."""

    def __init__(
        self, job: CompleteJob, markup: Markup, positions: float, rows: Sequence[Row], prompts: Sequence[list[int]]
    ) -> None:
        self._job, self._markup, self._positions, self._rows, self._prompts = job, markup, positions, rows, prompts
        self.first = self._room = job.answer_tokens or job.max_new_tokens
        """The tokens that every row gets in the first pass."""
        if job.fits_references and (references := [row.reference for row in rows if row.reference]):
            encoded = markup.tokenizer(references, add_special_tokens=False, verbose=False)["input_ids"]
            self._room = max(self._room, 2 * max(map(len, encoded)))

    def ceiling(self, index: int) -> int:
        """Return the most tokens that this row's reply may have."""
        return int(min(self._job.max_new_tokens, max(self.first, self._positions - len(self._prompts[index]))))

    def read(self, index: int, tokens: list[int], *, finite: bool) -> Generation:
        """Parse the tokens of a row's reply, and mark whether the reply is unfinished."""
        return self._marked(
            index, self._markup.generation(self._rows[index], self._prompts[index], tokens, finite=finite)
        )

    def _marked(self, index: int, reply: Generation) -> Generation:
        row, tokens, finite = self._rows[index], reply.tokens, reply.finite
        part = tokens if reply.open_thought else reply.answer_tokens  # An answer that repeats its reasoning is no loop.
        cut_short = finite and reply.truncated and _is_unfinished(reply, row, self._job.awaits) and not _is_stuck(part)
        past_context = len(self._prompts[index]) >= self._positions
        return reply.model_copy(update={"unfinished": bool(cut_short), "past_context": past_context})

    def trimmed(self, index: int, tokens: list[int], *, finite: bool) -> Generation:
        """Parse a reply, without the tokens that it got only because another row of its batch needed more."""
        whole = self.read(index, tokens[: self.ceiling(index)], finite=finite)
        for end in range(whole.reasoning_tokens + self._room, len(whole.tokens), self._room):
            if not (part := self.read(index, tokens[:end], finite=finite)).unfinished:
                return part
        return whole

    def served(self, index: int, sent: Reply) -> Generation:
        """Parse a server's reply, and cut it where a locally generated reply would have been cut."""
        whole = self._markup.with_tokens(self._markup.served(self._rows[index], self._prompts[index], sent))
        for end in () if whole.call_text else range(self._room, len(whole.answer_tokens), self._room):
            text = self._markup.tokenizer.decode(whole.answer_tokens[:end])
            cut = {"text": text, "tokens": whole.tokens[: whole.reasoning_tokens + end], "truncated": True}
            if not (part := self._marked(index, whole.model_copy(update=cut))).unfinished:
                return part
        return self._marked(index, whole)

    def wants_more(self, index: int, reply: Generation) -> bool:
        has_room = not reply.open_thought and len(reply.tokens) < reply.reasoning_tokens + self._room
        going = reply.truncated and reply.finite and len(reply.tokens) < self.ceiling(index)
        return going and (reply.unfinished or has_room)

    def next_step(self, pending: dict[int, Generation]) -> int:
        """Return how many tokens the next pass generates.

        Each pass has to read the replies so far again, so their length doubles at first, to keep the passes few.
        """
        left = max(self.ceiling(index) - len(reply.tokens) for index, reply in pending.items())
        longest = max(len(self._prompts[index]) + len(reply.tokens) for index, reply in pending.items())
        needed = (
            max(self._room, min(len(reply.tokens), _LONGEST_STEP))
            if reply.unfinished
            else self._room - len(reply.answer_tokens)
            for reply in pending.values()
        )
        return int(min(max(needed), left, self._positions - longest))


def read_replies(job: ReadRepliesJob) -> Replies:
    tokenizer = load_tokenizer(job.model, job.adapter.path)
    markup = Markup(tokenizer, stop_tokens_of(job.model, job.adapter.path, tokenizer))
    return Replies(
        replies=[
            markup.served(row, encode_prompt(row, tokenizer), reply)
            for row, reply in zip(job.rows.read(), job.replies, strict=True)
        ]
    )


def read_answers(job: ReadAnswersJob) -> ReadAnswers:
    model, adapter = job.asked.model, job.asked.adapter.path if job.asked.adapter else None
    tokenizer, rows = load_tokenizer(model, adapter), job.asked.rows.read()
    markup = Markup(tokenizer, stop_tokens_of(model, adapter, tokenizer))
    prompts = [encode_prompt(row, tokenizer) for row in rows]
    budget = Budget(job.asked, markup, positions_of(load_config(model)), rows, prompts)
    generations = [budget.served(index, reply) for index, reply in enumerate(job.replies)]
    return ReadAnswers(
        generations=generations,
        prompt_tokens=list(map(len, prompts)),
        ceilings_of_the_cut={at: budget.ceiling(at) for at, g in enumerate(generations) if budget.wants_more(at, g)},
    )


def _is_unfinished(reply: Generation, row: Row, awaits: str) -> bool:
    """Whether a reply that was cut could still become what the scorer `awaits`."""
    if awaits == "end" or reply.open_thought or (reply.reasoning_tokens and not reply.written.strip()):
        return True
    if reply.call_text:
        return not reply.tool_calls or len(reply.tool_calls) < len(row.calls)
    said, reference = normalized(reply.text.rstrip("\ufffd")), normalized(row.reference or "")
    if awaits == "json":
        bare = re.sub(r'"(\\.|[^"\\])*("|$)', "", said)
        return said.startswith(("{", "[", "```")) and sum(map(bare.count, "{[")) > sum(map(bare.count, "}]"))
    starts = [word.start() for word in re.finditer(r"\b\w", said)] if awaits == "mention" else []
    return bool(said) and any(reference.startswith(said[start:]) for start in (0, *starts))


def _is_stuck(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[at : at + _LOOP_RUN]) for at in range(len(tokens) - _LOOP_RUN + 1)]
    return len(runs) >= _LOOP_WINDOW and len(set(runs[-_LOOP_WINDOW:]) - set(runs[:-_LOOP_WINDOW])) <= _LOOP_NEW_RUNS
