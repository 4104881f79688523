"""How a chat template marks reasoning and answers. This is learnt by rendering samples, never from a model's name."""

import bisect
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_qlora.core.reply import USUAL_THOUGHTS, Reply
from pytest_qlora.core.rows import Message, Row
from pytest_qlora.data.modes import modes_of
from pytest_qlora.data.templating import REASONING_KEYS, probe_reply, template_source
from pytest_qlora.engine.evidence import Generation
from pytest_qlora.engine.worker.calls import SAMPLE_CALL, SAMPLE_TOOLS, TAG, CallFormat

_THOUGHT, _ANSWER = "REASONING", "ANSWER"
_PROMPT_END = 48
"""This many tokens are enough to hold the markup at the end of a prompt."""
_PLAIN = {"role": "assistant", "content": _ANSWER}
_REASONED = _PLAIN | dict.fromkeys(REASONING_KEYS, _THOUGHT)
_NAMED_FOR_THINKING = re.compile(r"[<\[◁][\w:|]*(?:think|thought)[\w|]*[>\]▷]", re.IGNORECASE)


class Markup:
    """Parses the replies of one tokenizer into reasoning, answer and tool calls.

    transformers' response parsers read the tool calls where they know the template. They are not used for reasoning:
    several mistake cut reasoning for the answer, and none says at which token the answer begins.
    """

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
        self.tokenizer, self._stop_tokens = tokenizer, set(stop_tokens)
        self._stops = [text for token in stop_tokens if token < len(tokenizer) and (text := tokenizer.decode([token]))]
        self._special = {token: t.content for token, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._modes = modes_of(tokenizer)
        own = list(dict.fromkeys([*self._rendered_thoughts(), *self._named_thoughts()]))
        self._has_thoughts = bool(own)
        self._thoughts = list(dict.fromkeys([*own, *USUAL_THOUGHTS]))
        """The pairs of tags that open and close reasoning, with the template's own pairs first."""
        plain, reasoned = (self._samples(turn) for turn in (_PLAIN, _REASONED))
        self._leads = sorted({self._lead(*sample) for sample in plain + reasoned} - {""}, key=lambda s: (-len(s), s))
        """The texts that the template writes directly before an answer, longest first."""
        self._trails = {self._before_stop(text.partition(_ANSWER)[2]) for _, text in plain} - {""}
        """The texts that the template writes between an answer and the stop token."""
        self._answers_in_open_thought = not any(self._closes(self._written(_PLAIN, mode)) for mode in self._modes)
        self._ordinary = "".join(text for _, text in plain + reasoned)

    def _written(self, turn: Message, mode: dict[str, Any], tools: Any = None) -> str:
        return probe_reply(self.tokenizer, turn, mode, tools)[1]

    def _samples(self, turn: Message, tools: Any = None) -> list[tuple[str, str]]:
        """Return the prompt and the text after it, for each mode in which the turn is rendered after that prompt."""
        probes = (probe_reply(self.tokenizer, turn, mode, tools) for mode in self._modes)
        return [(prompt, text[len(prompt) :]) for prompt, text in probes if prompt and text.startswith(prompt)]

    def _rendered_thoughts(self) -> Iterator[tuple[str, str]]:
        """Yield the tags that the template puts around the reasoning of a sample turn."""
        # Some templates keep reasoning only in a turn that calls a tool.
        calling = _REASONED | {"content": "", "tool_calls": [SAMPLE_CALL]}
        for prompt, text in self._samples(_REASONED) + self._samples(calling, SAMPLE_TOOLS):
            before, found, after = text.partition(_THOUGHT)
            openers = [before.strip()] if before.strip() else TAG.findall(prompt)[-1:]
            if found and openers and (closer := TAG.match(after.lstrip())):
                yield openers[0], closer[0]

    def _named_thoughts(self) -> Iterator[tuple[str, str]]:
        """Yield pairs of tags such as `<think>` from the template's source and the vocabulary.

        This covers templates that expect the reasoning inside a turn's content, and so render no tags themselves.
        """
        known = " ".join([template_source(self.tokenizer), *self.tokenizer.get_added_vocab()])
        for opener in _NAMED_FOR_THINKING.findall(known):
            ended = opener.replace("START", "END").replace("start", "end").replace("begin", "end")
            if (closer := f"{opener[0]}/{opener[1:]}" if ended == opener else ended) in known:
                yield opener, closer

    def _closes(self, rendered: str) -> bool:
        return any(closer in rendered for _, closer in self._thoughts)

    def _lead(self, prompt: str, text: str) -> str:
        """Return the text of a rendered sample between the reasoning, or else the prompt, and the answer."""
        before, found, _ = self._split(prompt, text)[1].partition(_ANSWER)
        return before.strip() if found else ""

    def _before_stop(self, text: str) -> str:
        ends = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        return text[: min(ends, default=0)].strip()

    def _end_of(self, prompt: Sequence[int]) -> str:
        return str(self.tokenizer.decode(prompt[-_PROMPT_END:]))

    def _opened_by(self, prompt: str) -> tuple[str, str] | None:
        """Return the pair of reasoning tags whose opening tag ends the prompt, if any."""
        return next((pair for pair in self._thoughts if prompt.rstrip().endswith(pair[0])), None)

    def _split(self, prompt: str, text: str) -> tuple[str, str, bool]:
        """Return the reasoning, the text after it, and whether the reasoning was left unclosed."""
        pair = self._opened_by(prompt) or next((p for p in self._thoughts if text.lstrip().startswith(p[0])), None)
        if pair is None:
            return "", text, False
        reasoning, closed, rest = text.lstrip().removeprefix(pair[0]).partition(pair[1])
        return reasoning.strip(), rest.lstrip(), not closed

    @functools.cached_property
    def _calls(self) -> CallFormat:
        turn = {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]}
        prompt, text = probe_reply(self.tokenizer, turn, {}, SAMPLE_TOOLS)
        start = next((at for at, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), len(prompt))
        start = next((tag.start() for tag in TAG.finditer(text) if tag.start() < start < tag.end()), start)
        sample = self._before_stop(text[start:]) or text[start:]
        return CallFormat(self.tokenizer, sample, self._ordinary + "".join(map("".join, self._thoughts)))

    def generation(self, row: Row | None, prompt: Sequence[int], tokens: list[int], *, finite: bool) -> Generation:
        """Parse a locally generated reply. `tokens` include the stop token if the model produced one."""
        decode = self.tokenizer.decode
        said = tokens[:-1] if tokens[-1] in self._stop_tokens else tokens
        raw, special = decode(said), [self._special[token] for token in dict.fromkeys(said) if token in self._special]
        reply, begins = self._read(row, self._end_of(prompt), raw, decode(tokens[len(said) :]), said == tokens)
        before = bisect.bisect_left(range(len(said)), begins, key=lambda n: len(decode(said[:n]))) if begins else 0
        parts: dict[str, Any] = reply.parts() | {"reasoning_tokens": before}
        if special and reply.text == raw:  # The decoder knows which spaces to remove along with the special tokens.
            parts["text"] = decode(said, skip_special_tokens=True)
        for marker in special:
            parts |= {key: parts[key].replace(marker, "") for key in ("text", "reasoning", "call_text")}
        return Generation(**parts, tokens=tokens, finite=finite, markers=[m for m in special if m in reply.text])

    def served(self, row: Row, prompt: Sequence[int], reply: Reply) -> Reply:
        """Parse any reasoning or tool calls that a server left in the text of its reply."""
        # Unless the text is still raw, the server has removed any reasoning that the prompt opened.
        raw = not reply.reasoning and (reply.truncated or self._closes(reply.text))
        read, _ = self._read(row, self._end_of(prompt) if raw else "", reply.text, "", reply.truncated)
        changes: dict[str, Any] = {}
        if reply.reasoning:
            changes |= {"reasoning": reply.reasoning.strip(), "open_thought": not reply.spoken.strip()}
        if reply.tool_calls:
            calls = [SAMPLE_CALL | {"function": dict(call)} for call in reply.tool_calls]
            written = self._written({"role": "assistant", "content": "", "tool_calls": calls}, {}, row.tools)
            call_text = self._calls.last_in(written)
            changes |= {"tool_calls": reply.tool_calls, "call_text": self._before_stop(call_text) or call_text}
            for marker in self._special.values():
                changes["call_text"] = changes["call_text"].replace(marker, "")
        return read.model_copy(update=changes | {"reasoning_tokens": reply.reasoning_tokens})

    def with_tokens(self, reply: Reply) -> Generation:
        """Tokenize a server's reply, without the template's markup, because habits are measured in tokens."""
        thought, answer = self.tokenizer([reply.reasoning, reply.written], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        stop = [] if reply.truncated else [min(self._stop_tokens, default=0)]
        return Generation(**reply.parts() | {"reasoning_tokens": len(thought)}, tokens=[*thought, *answer, *stop])

    def _read(self, row: Row | None, prompt: str, raw: str, stop: str, truncated: bool) -> tuple[Reply, int]:
        """Return the parsed reply, and the offset in `raw` at which its answer begins."""
        reasoning, rest, is_open = self._split(prompt, raw)
        if is_open and not truncated and self._answers_in_open_thought and self._opened_by(prompt):
            reasoning, rest = "", raw  # This template puts answers inside the unclosed reasoning.
        lead = next((lead for lead in self._leads if rest.lstrip().startswith(lead)), "")
        markup = (*self._leads, *(opener for opener, _ in self._thoughts))
        if lead:
            rest = rest.lstrip().removeprefix(lead).lstrip()
        elif truncated and rest.strip() and any(part.startswith(rest.strip()) for part in markup):
            rest = ""
        begins = len(raw) - len(rest)
        text, call_text, calls = self._calls.split(rest, stop, row)
        if call_text and self._leads and not lead:
            text = ""  # The text before the call is only the call's header.
        for trail in self._trails:
            text = text.rstrip().removesuffix(trail).rstrip() if text.rstrip().endswith(trail) else text
        parts: dict[str, Any] = {"text": text, "reasoning": reasoning, "tool_calls": calls, "call_text": call_text}
        return Reply(**parts, truncated=truncated, open_thought=is_open), begins

    def start_for(self, prompt: Sequence[int], thought: str) -> tuple[str, str]:
        """Return the text that begins a control's reply for a `Steering.thought`, and the tag that closes reasoning."""
        end = self._end_of(prompt)
        opened = self._opened_by(end)
        opener, closer = ("", opened[1]) if opened else self._thoughts[0]
        lead = self._leads[0] if self._leads else "\n\n"
        if thought == "unclosed":
            return opener, closer
        if end.rstrip().endswith(closer) or (thought == "skipped" and not self._has_thoughts):
            return "", closer
        return f"{opener}\n\n{closer}{lead}", closer
