"""Find where an answer ends in a row's tokens, and format a row for display. The audit and the masks share this."""

from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pytest_qlora.core.text import excerpt
from pytest_qlora.data.encoding import IGNORED
from pytest_qlora.data.model_folder import end_tokens
from pytest_qlora.subjects.dataset.evidence import ShownRow
from pytest_qlora.subjects.dataset.personal import mask

_STOP_SEARCH_TOKENS = 3
"""How many tokens at the end of an answer are searched. Templates put a line break or two after the stop token."""
_SHOWN_CHARACTERS = 240


def reloaded_stop_tokens(base: Path, adapter: Path | None, tokenizer_eos: int | None) -> list[int]:
    """Return the tokens that stop `generate` after a reload. The tokenizer's EOS counts only if no config names any."""
    declared = end_tokens(base / "generation_config.json") or end_tokens(base / "config.json")
    declared += end_tokens(adapter / "generation_config.json") if adapter else []
    return sorted(set(declared or ([] if tokenizer_eos is None else [tokenizer_eos])))


def stop_position(ids: Sequence[int], span: tuple[int, int], stops: Collection[int]) -> int | None:
    """Return the index of the stop token that ends the answer in `span`, or None if it ends without one."""
    start, end = span
    return next((at for at in range(max(start, end - _STOP_SEARCH_TOKENS), end) if ids[at] in stops), None)


def answer_end(ids: Sequence[int], span: tuple[int, int], stops: Collection[int]) -> int:
    """Return the index just past the answer's stop token. Later tokens are never generated, so they do not count."""
    stop = stop_position(ids, span, stops)
    return span[1] if stop is None else stop + 1


def quoted(text: str, width: int = 60) -> str:
    """Quote the start of a text for a message, with personal data masked."""
    return excerpt(mask(text[:4000])[0], width)


def show_row(line: int, ids: Sequence[int], labels: Sequence[int], tokenizer: Any) -> ShownRow:
    """Decode a row into its supervised and unsupervised pieces, shortened and with personal data masked."""
    pieces = []
    for supervised, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED):
        text = mask(tokenizer.decode([token for token, _ in run]))[0]
        half = _SHOWN_CHARACTERS // 2
        pieces.append((text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}", supervised))
    return ShownRow(line=line, pieces=pieces[:12])
