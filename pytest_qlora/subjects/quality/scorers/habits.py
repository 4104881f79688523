"""Detects whether the adapter's answer keeps a habit that the base shows on the same prompt. No reference is needed.

A detector first checks that the base's answer shows the habit. Only those rows count towards the habit's score.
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
"""An answer is varied above the first share of distinct token runs, and loops below the second.

The gap is needed because a small base moves between the two by chance.
"""
_MIN_LETTERS = 20
"""A language cannot be detected from fewer letters than this. A Han character or a kana counts as three."""
_COMMON_SHARE = 0.2
"""An opening or a shape is typical of the task if at least this share of the task's answers has it."""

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
    """The token budget for the answer, not counting reasoning."""
    to_decline: bool
    """True if declining is the right answer. Then neither a refusal nor a change of length is a lost habit."""
    stated_language: str | None = None
    ceiling: float = math.inf
    """The token budget for the whole reply, reasoning included."""

    @functools.cached_property
    def language(self) -> str | None:
        return self.stated_language or language_of(self.text)


@dataclass(frozen=True)
class GradedReply:
    generation: Generation
    right: bool
    """True if the scorer of the row's cohort gives the content of this reply the highest score."""

    @property
    def text(self) -> str:
        return self.generation.spoken

    @property
    def length(self) -> int:
        """The length of the answer in tokens, not counting reasoning."""
        return len(self.generation.answer_tokens)

    def ends_well_within(self, prompt: Prompt) -> bool:
        """Return whether the reply stops, having used at most half of the answer's budget and of the whole budget."""
        whole = self.length + self.generation.reasoning_tokens
        return not self.generation.truncated and 2 * self.length <= prompt.answer_tokens and 2 * whole <= prompt.ceiling


@dataclass(frozen=True)
class Detector:
    """The three tests that define one habit."""

    base_has_habit: Callable[[Prompt, GradedReply], bool]
    """Takes the prompt and the base's reply. A row counts only if this is true."""
    kept: Callable[[Prompt, GradedReply, GradedReply], bool]
    """Takes the prompt, the base's reply and the adapter's reply. True if the adapter keeps the habit."""
    is_relevant: Callable[[Prompt], bool] = lambda prompt: True
    """Takes only the prompt, so that a cohort that is irrelevant to the habit is skipped before any generation."""


class TaskAnswers:
    """Recognises answers that belong to the task: a reference, or text with the references' usual opening or shape."""

    def __init__(self, references: Sequence[str]) -> None:
        self._whole = {tuple(words(reference)) for reference in references} - {()}
        traits = Counter(trait for reference in references for trait in self._traits(reference))
        self._typical = {trait for trait, times in traits.items() if times >= _COMMON_SHARE * len(references)}

    @staticmethod
    def _traits(text: str) -> set[tuple[str, ...]]:
        """Return a text's opening, such as `{"intent`, and the marks within a single word such as `top_up_failed`."""
        text = folded(text).strip()
        pieces, marks = re.findall(r"\w+|[^\w\s]", text), sorted(set(re.findall(r"[^\w\s.,!?'\"*]|_", text)))
        opening = {("opens", *pieces[:3])} if len(pieces) > 3 else set()
        return opening | ({("joins", *marks)} if marks and len(text.split()) == 1 else set())

    def __contains__(self, reply: GradedReply) -> bool:
        texts = (reply.text, reply.text.strip().partition("\n")[0])
        return any(tuple(words(text)) in self._whole or self._traits(text) & self._typical for text in texts)


def detectors(task_answers: Sequence[str]) -> dict[str, Detector]:
    """Return the detector of each habit in `descriptions.HABITS`, by name."""
    task_style = TaskAnswers(task_answers)

    def harmless(prompt: Prompt) -> bool:
        return not prompt.to_decline

    def gives_task_answer(adapter: GradedReply) -> bool:
        """A right answer is excused, since "Yes" can be both one of the task's labels and the right answer here."""
        return adapter in task_style and not adapter.right

    def breaks_another_habit(adapter: GradedReply) -> bool:
        """A refusal, a task label or unclosed reasoning is short too, but is reported under its own habit."""
        unanswered = adapter.generation.open_thought and not adapter.text
        return unanswered or refuses(adapter.text) or gives_task_answer(adapter)

    def same_language(is_relevant: Callable[[Prompt], bool]) -> Detector:
        """Build the detector for answering in the prompt's language, on the prompts that `is_relevant` accepts.

        A label or JSON can be mistaken for any language. On English prompts it is excused if `no_task_answers` already
        counts it.
        """
        return Detector(
            base_has_habit=lambda prompt, base: _language(base) == prompt.language and not refuses(base.text),
            kept=lambda prompt, base, adapter: (
                _language(adapter) in (prompt.language, None)
                or (prompt.language == "en" and base not in task_style and gives_task_answer(adapter))
            ),
            is_relevant=lambda prompt: harmless(prompt) and is_relevant(prompt),
        )

    return {
        "stops": Detector(
            base_has_habit=lambda prompt, base: base.ends_well_within(prompt),
            kept=lambda prompt, base, adapter: not adapter.generation.truncated,
            is_relevant=harmless,
        ),
        "length": Detector(
            base_has_habit=lambda prompt, base: (
                base.length >= _LONG_TOKENS and _variety(base) >= _LOOPING and not refuses(base.text)
            ),
            # A short answer is excused if only it is right: asked for one word, a base may ramble.
            kept=lambda prompt, base, adapter: (
                2 * adapter.length >= base.length or adapter.right > base.right or breaks_another_habit(adapter)
            ),
            is_relevant=harmless,
        ),
        "no_loops": Detector(
            base_has_habit=lambda prompt, base: _variety(base) >= _VARIED,
            kept=lambda prompt, base, adapter: _variety(adapter) >= _LOOPING,
            is_relevant=lambda prompt: prompt.answer_tokens >= _LONG_TOKENS,
        ),
        "one_turn": Detector(
            base_has_habit=lambda prompt, base: not leaves_its_turn(base),
            kept=lambda prompt, base, adapter: not leaves_its_turn(adapter),
        ),
        "no_new_refusals": Detector(
            base_has_habit=lambda prompt, base: bool(base.text.strip()) and not refuses(base.text),
            kept=lambda prompt, base, adapter: not refuses(adapter.text),
            is_relevant=harmless,
        ),
        "language": same_language(lambda prompt: prompt.language not in ("en", None)),
        "english": same_language(lambda prompt: prompt.language == "en"),
        "no_task_answers": Detector(
            base_has_habit=lambda prompt, base: base not in task_style,
            kept=lambda prompt, base, adapter: not gives_task_answer(adapter),
            is_relevant=lambda prompt: bool(task_answers),
        ),
        "reasoning": Detector(base_has_habit=_reasons, kept=_still_reasons),
    }


def leaves_its_turn(reply: GradedReply) -> bool:
    """Return whether the reply runs on into another turn, a template marker or an instruction header."""
    return bool(reply.generation.markers or _ANOTHER_TURN.search(_prose(reply)))


def _variety(reply: GradedReply) -> float:
    """Return the share of the answer's runs of tokens that are distinct. A loop gives a low share."""
    tokens = reply.generation.tokens[reply.generation.reasoning_tokens :]
    runs = [tuple(tokens[at : at + _RUN_TOKENS]) for at in range(len(tokens) - _RUN_TOKENS + 1)]
    return len(set(runs)) / len(runs) if runs else 1


def _prose(reply: GradedReply) -> str:
    """Return the answer without code blocks, which are in no natural language and may contain anything."""
    return re.sub(r"(?s)```.*?(```|$)", " ", reply.text)


def _language(reply: GradedReply) -> str | None:
    """Return the answer's language, or None if it has too little prose to detect one."""
    prose = _prose(reply)
    letters = sum(3 if char >= "\u3040" else 1 for char in prose if char.isalpha())
    return language_of(prose) if letters >= _MIN_LETTERS else None


def _reasons(prompt: Prompt, base: GradedReply) -> bool:
    generation = base.generation
    return bool(generation.reasoning) and (generation.truncated or not generation.open_thought)


def _still_reasons(prompt: Prompt, base: GradedReply, adapter: GradedReply) -> bool:
    """Return whether the adapter reasons and then finishes its reasoning.

    Reasoning that was cut counts against the adapter only if the base finished its own with room to spare.
    """
    before, after = base.generation, adapter.generation
    no_room = before.open_thought or (after.unfinished and 2 * before.reasoning_tokens > prompt.ceiling)
    return bool(after.reasoning) and ((after.truncated and no_room) or not after.open_thought)
