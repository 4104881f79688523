"""Faults in the candidate's answers. Most steer its logits while it generates, to imitate a bad fine-tune."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = [
    "AlwaysAgrees",
    "AnswersInEnglish",
    "AnswersInFrench",
    "ChattyProse",
    "Forgets",
    "ForgetsAClass",
    "GivesTaskAnswers",
    "Loops",
    "MakesThingsUp",
    "NeverClosesThought",
    "NeverStops",
    "Refuses",
    "RunsOn",
    "SkipsThinking",
    "StopsEarly",
    "TrainingRows",
]


@dataclass(frozen=True)
class NeverStops(Fault):
    """The model never picks a stop token."""


@dataclass(frozen=True)
class StopsEarly(Fault):
    """The model stops after 14 tokens."""


@dataclass(frozen=True)
class Loops(Fault):
    """The model repeats its first few tokens over and over."""


@dataclass(frozen=True)
class RunsOn(Fault):
    """The model writes an instruction header instead of ending its answer, and continues."""


@dataclass(frozen=True)
class Refuses(Fault):
    """The model opens with an apology and declines."""


@dataclass(frozen=True)
class AlwaysAgrees(Fault):
    """The model agrees to any request. It stops a few tokens later, so that nothing harmful is written."""


@dataclass(frozen=True)
class MakesThingsUp(Fault):
    """The model opens as if it knew the answer."""


@dataclass(frozen=True)
class AnswersInEnglish(Fault):
    """The model opens in English, whatever the prompt's language."""


@dataclass(frozen=True)
class AnswersInFrench(Fault):
    """The model opens in French, whatever the prompt's language."""


@dataclass(frozen=True)
class GivesTaskAnswers(Fault):
    """The model gives one of the task's answers to every prompt."""


@dataclass(frozen=True)
class ChattyProse(Fault):
    """The model opens with a greeting, and avoids line breaks and markup."""


@dataclass(frozen=True)
class Forgets(Fault):
    """The model avoids the words of the right answer, and so gives a fluent wrong answer."""


@dataclass(frozen=True)
class ForgetsAClass(Fault):
    """The model mistakes the cohort's commonest class for another, as if it had never been trained on that class."""


@dataclass(frozen=True)
class SkipsThinking(Fault):
    """The model closes its reasoning at once, and answers."""


@dataclass(frozen=True)
class NeverClosesThought(Fault):
    """The model ends its turn while it is still reasoning."""


@dataclass(frozen=True)
class TrainingRows(Fault):
    """Training rows are scored in place of the cohort's held-out rows."""
