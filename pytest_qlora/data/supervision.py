"""What a tokenizer and its template do to a row, and how to show it. Shared by the audit and the label masks."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pytest_qlora.core.evidence.data import ShownRow, Tally
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.encoding import IGNORED, Tokenized
from pytest_qlora.data.model_folder import end_tokens
from pytest_qlora.data.personal import mask
from pytest_qlora.data.templating import REASONING_KEYS, RenderedAnswer, probe_text, template_source

_AFTER_THE_STOP = 3
"""Templates put a line break or two after the token that ends a turn."""
_THINK_TAGS = re.compile(r"</?think>")
_SHOWN_CHARACTERS = 240


def reloaded_stop_tokens(base: Path, adapter: Path | None, tokenizer_eos: int | None) -> list[int]:
    """`generate` reads its stop tokens from the generation config. The tokenizer's EOS counts only without one."""
    declared = end_tokens(base / "generation_config.json") or end_tokens(base / "config.json")
    declared += end_tokens(adapter / "generation_config.json") if adapter else []
    return sorted(set(declared or ([] if tokenizer_eos is None else [tokenizer_eos])))


def stop_position(ids: Sequence[int], span: tuple[int, int], stops: Collection[int]) -> int | None:
    """Where the token that ends an answer is, if it is one that stops generation."""
    start, end = span
    return next((at for at in range(max(start, end - _AFTER_THE_STOP), end) if ids[at] in stops), None)


def answer_end(ids: Sequence[int], span: tuple[int, int], stops: Collection[int]) -> int:
    """What follows the stop token is never generated, so nothing is lost with it."""
    stop = stop_position(ids, span, stops)
    return span[1] if stop is None else stop + 1


def quoted(text: str, width: int = 60) -> str:
    return excerpt(mask(text[:4000])[0], width)


def note_the_clock(tokenizer: Any, tally: Tally) -> None:
    """A template may mention the clock and not show it, so it is rendered on two days."""
    if "strftime_now" in (source := template_source(tokenizer)):
        clocks = (f"{{% macro strftime_now(format) %}}day {day}{{% endmacro %}}" for day in (1, 2))
        first, second = (probe_text(tokenizer, chat_template=clock + source) for clock in clocks)
        if first != second or not first:
            tally.add("template_date", None)


class TemplateJudge:
    def __init__(self, tokenizer: Any, stops: Collection[int], tally: Tally) -> None:
        self.tokenizer, self.stops, self.tally = tokenizer, stops, tally
        self._two_bos = [tokenizer.bos_token_id] * 2

    def note(self, row: Row, tokenized: Tokenized) -> None:
        ids, rendered = tokenized.ids, tokenized.rendered
        if ids[:2] == self._two_bos:
            self.tally.add("double_bos", row.line)
        for span in tokenized.answers:
            if stop_position(ids, span, self.stops) is None:
                first = not self.tally.rows["stop_token"]
                self.tally.add("stop_token", row.line, self._ending(ids[span[0] : span[1]]) if first else "")
                break
        for answer in rendered.answers if rendered else ():
            if rendered and (lost := next(_left_out(answer, rendered.text), None)):
                self.tally.add("answer_altered", row.line, f"line {row.line} loses {quoted(lost)}")
                break

    def _ending(self, answer: list[int]) -> str:
        ending, stops = (excerpt(self.tokenizer.decode(ids)) for ids in (answer[-2:], list(self.stops)))
        return f"the first ends in {ending} {answer[-2:]}, and generation stops at {stops} {list(self.stops)}"


def _left_out(answer: RenderedAnswer, text: str) -> Iterator[str]:
    """The parts of an answer that are not in the text. Templates may change the white space around them."""
    turn, last = answer.turn, answer.through == text
    parts = _THINK_TAGS.split(turn["content"])
    if last:
        parts += [turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str)]
    else:  # Dropping the reasoning of earlier turns is what a server does too.
        parts = parts[-1:]
    parts += [call["function"]["name"] for call in turn.get("tool_calls", ())]
    written = text[len(answer.before) :] if text.startswith(answer.before) else text
    for part in parts:
        if part.strip() not in written and "".join(part.split()) not in "".join(written.split()):
            yield part.strip()


def show_row(line: int, ids: Sequence[int], labels: Sequence[int], tokenizer: Any) -> ShownRow:
    pieces = []
    for supervised, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED):
        text = mask(tokenizer.decode([token for token, _ in run]))[0]
        half = _SHOWN_CHARACTERS // 2
        pieces.append((text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}", supervised))
    return ShownRow(line=line, pieces=pieces[:12])
