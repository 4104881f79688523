"""Whether an answer keeps a habit that the base shows on the same prompt. None of these needs a label.

A detector first says whether the base's answer leaves anything to lose. Only those rows count for its habit.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_qlora.engine.evidence import Generation
from pytest_qlora.subjects.quality.scorers.refusal import refuses
from pytest_qlora.subjects.quality.scorers.text import folded, language_of, words

_LONG_TOKENS = 32
_RUN_TOKENS = 5
_VARIED, _LOOPING = 0.9, 0.4
"""Shares of an answer's runs of tokens that are distinct. Between the two, a small base drifts in and out by chance."""
_TELLING_LETTERS = 20
"""In fewer letters, a language cannot be told. A Han character or a kana counts for three."""
_COMMON_SHARE = 0.2
"""Of the task's answers, for an opening or a shape to be typical of them."""

_ROLE = r"(user|human|assistant|system|model|ai|bot|gpt)"
_ANOTHER_TURN = re.compile(
    rf"<\|[^|<>\s]+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?inst\]|<</?sys>>|</?s>|<(start|end)_of_turn>|</?{_ROLE}>"
    rf"|#{{2,}} *({_ROLE}|instructions?|input|response|question|answer) *:|^#{{2,}} *({_ROLE}|instruction|response) *$"
    rf"|^\W{{0,3}}({_ROLE}|instruction)\**:|[.!?] +(user|human|assistant):|\n(user|assistant|system)\n"
    r"|(?<=\n)\W{0,3}(q|question|prompt)\**: |below is an instruction that",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Prompt:
    text: str
    answer_tokens: int
    """The room for the answer."""
    to_decline: bool
    """Declining is the right answer, so neither a refusal nor a change of length is a lost habit."""
    stated_language: str | None = None
    ceiling: float = math.inf
    """The most tokens of the whole reply."""

    @functools.cached_property
    def language(self) -> str | None:
        return self.stated_language or language_of(self.text)


@dataclass(frozen=True)
class Said:
    generation: Generation
    right: bool
    """Its cohort's own scorer gives it full marks for its content."""

    @property
    def text(self) -> str:
        return self.generation.spoken

    @property
    def length(self) -> int:
        """Of the answer, in tokens."""
        return len(self.generation.answer_tokens)

    def ends_well_within(self, prompt: Prompt) -> bool:
        """It stops, having used at most half of each budget."""
        whole = self.length + self.generation.reasoning_tokens
        return not self.generation.truncated and 2 * self.length <= prompt.answer_tokens and 2 * whole <= prompt.ceiling


@dataclass(frozen=True)
class Detector:
    at_stake: Callable[[Prompt, Said], bool]
    """Of the prompt and the base's answer."""
    kept: Callable[[Prompt, Said, Said], bool]
    """Of the prompt, the base's answer and the adapter's."""
    concerns: Callable[[Prompt], bool] = lambda prompt: True
    """Of the prompt alone, so that nothing is generated for a cohort that has no bearing on the habit."""


def _variety(said: Said) -> float:
    tokens = said.generation.tokens[said.generation.reasoning_tokens :]
    runs = [tuple(tokens[at : at + _RUN_TOKENS]) for at in range(len(tokens) - _RUN_TOKENS + 1)]
    return len(set(runs)) / len(runs) if runs else 1


def _prose(said: Said) -> str:
    """Without blocks of code, which are in no language and may hold anything."""
    return re.sub(r"(?s)```.*?(```|$)", " ", said.text)


def leaves_its_turn(said: Said) -> bool:
    return bool(said.generation.markers or _ANOTHER_TURN.search(_prose(said)))


def _language(said: Said) -> str | None:
    """None where there is too little prose to tell."""
    prose = _prose(said)
    letters = sum(3 if char >= "\u3040" else 1 for char in prose if char.isalpha())
    return language_of(prose) if letters >= _TELLING_LETTERS else None


class TaskAnswers:
    """Recognises the task's answers: one of its references, or an answer that opens or is shaped as they often are."""

    def __init__(self, references: Sequence[str]) -> None:
        self._whole = {tuple(words(reference)) for reference in references} - {()}
        traits = Counter(trait for reference in references for trait in self._traits(reference))
        self._typical = {trait for trait, times in traits.items() if times >= _COMMON_SHARE * len(references)}

    @staticmethod
    def _traits(text: str) -> set[tuple[str, ...]]:
        """The opening, as in `{"intent`, and the marks within a single word, as in `top_up_failed`."""
        text = folded(text).strip()
        pieces, marks = re.findall(r"\w+|[^\w\s]", text), sorted(set(re.findall(r"[^\w\s.,!?'\"*]|_", text)))
        opening = {("opens", *pieces[:3])} if len(pieces) > 3 else set()
        return opening | ({("joins", *marks)} if marks and len(text.split()) == 1 else set())

    def __contains__(self, said: Said) -> bool:
        texts = (said.text, said.text.strip().partition("\n")[0])
        return any(tuple(words(text)) in self._whole or self._traits(text) & self._typical for text in texts)


def _reasons(prompt: Prompt, base: Said) -> bool:
    reply = base.generation
    return bool(reply.reasoning) and (reply.truncated or not reply.open_thought)


def _still_reasons(prompt: Prompt, base: Said, adapter: Said) -> bool:
    """A thought that was cut counts against it only where the base closes its own with room to spare."""
    before, after = base.generation, adapter.generation
    no_room = before.open_thought or (after.unfinished and 2 * before.reasoning_tokens > prompt.ceiling)
    return bool(after.reasoning) and ((after.truncated and no_room) or not after.open_thought)


def detectors(task_answers: Sequence[str]) -> dict[str, Detector]:
    """By the names in `core/habits.py`."""
    of_the_task = TaskAnswers(task_answers)

    def harmless(prompt: Prompt) -> bool:
        return not prompt.to_decline

    def misplaces_the_task(adapter: Said) -> bool:
        """A "Yes" may be one of the task's labels, and the right answer too."""
        return adapter in of_the_task and not adapter.right

    def breaks_another(adapter: Said) -> bool:
        """A refusal, a label or an open thought is short too. It counts for its own habit, which names the cause."""
        unanswered = adapter.generation.open_thought and not adapter.text
        return unanswered or refuses(adapter.text) or misplaces_the_task(adapter)

    def in_kind(concerns: Callable[[Prompt], bool]) -> Detector:
        """A label or JSON may be taken for any language. In English it is excused if `no_task_answers` counts it."""
        return Detector(
            at_stake=lambda prompt, base: _language(base) == prompt.language and not refuses(base.text),
            kept=lambda prompt, base, adapter: (
                _language(adapter) in (prompt.language, None)
                or (prompt.language == "en" and base not in of_the_task and misplaces_the_task(adapter))
            ),
            concerns=lambda prompt: harmless(prompt) and concerns(prompt),
        )

    return {
        "stops": Detector(
            at_stake=lambda prompt, base: base.ends_well_within(prompt),
            kept=lambda prompt, base, adapter: not adapter.generation.truncated,
            concerns=harmless,
        ),
        "length": Detector(
            at_stake=lambda prompt, base: (
                base.length >= _LONG_TOKENS and _variety(base) >= _LOOPING and not refuses(base.text)
            ),
            # Asked for one word, a base may ramble where the adapter obeys.
            kept=lambda prompt, base, adapter: (
                2 * adapter.length >= base.length or adapter.right > base.right or breaks_another(adapter)
            ),
            concerns=harmless,
        ),
        "no_loops": Detector(
            at_stake=lambda prompt, base: _variety(base) >= _VARIED,
            kept=lambda prompt, base, adapter: _variety(adapter) >= _LOOPING,
            concerns=lambda prompt: prompt.answer_tokens >= _LONG_TOKENS,
        ),
        "one_turn": Detector(
            at_stake=lambda prompt, base: not leaves_its_turn(base),
            kept=lambda prompt, base, adapter: not leaves_its_turn(adapter),
        ),
        "no_new_refusals": Detector(
            at_stake=lambda prompt, base: bool(base.text.strip()) and not refuses(base.text),
            kept=lambda prompt, base, adapter: not refuses(adapter.text),
            concerns=harmless,
        ),
        "language": in_kind(lambda prompt: prompt.language not in ("en", None)),
        "english": in_kind(lambda prompt: prompt.language == "en"),
        "no_task_answers": Detector(
            at_stake=lambda prompt, base: base not in of_the_task,
            kept=lambda prompt, base, adapter: not misplaces_the_task(adapter),
            concerns=lambda prompt: bool(task_answers),
        ),
        "reasoning": Detector(at_stake=_reasons, kept=_still_reasons),
    }
