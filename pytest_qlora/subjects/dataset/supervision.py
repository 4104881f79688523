"""Where an answer stops, and how to show a row. Shared by the audit and the label masks."""

from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pytest_qlora.core.text import excerpt
from pytest_qlora.data.encoding import IGNORED
from pytest_qlora.data.model_folder import end_tokens
from pytest_qlora.subjects.dataset.evidence import ShownRow
from pytest_qlora.subjects.dataset.personal import mask

_AFTER_THE_STOP = 3
"""Templates put a line break or two after the token that ends a turn."""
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


def show_row(line: int, ids: Sequence[int], labels: Sequence[int], tokenizer: Any) -> ShownRow:
    pieces = []
    for supervised, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED):
        text = mask(tokenizer.decode([token for token, _ in run]))[0]
        half = _SHOWN_CHARACTERS // 2
        pieces.append((text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}", supervised))
    return ShownRow(line=line, pieces=pieces[:12])
