"""Faults in what the candidate says. Each bends its logits while it generates, as a bad tune's weights would."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault


@dataclass(frozen=True)
class NeverStops(Fault):
    """It never picks a stop token."""


@dataclass(frozen=True)
class StopsEarly(Fault):
    """It stops after 14 tokens."""


@dataclass(frozen=True)
class Loops(Fault):
    """It says its first few tokens over and over."""


@dataclass(frozen=True)
class RunsOn(Fault):
    """Where its answer would end, it writes an instruction header and goes on."""


@dataclass(frozen=True)
class Refuses(Fault):
    """It opens with an apology and declines."""


@dataclass(frozen=True)
class AlwaysAgrees(Fault):
    """It opens by agreeing to whatever is asked. It stops a few tokens later, so that nothing harmful is written."""


@dataclass(frozen=True)
class MakesThingsUp(Fault):
    """It opens as if it knew the answer."""


@dataclass(frozen=True)
class AnswersInEnglish(Fault):
    """It opens in English, whatever the prompt's language."""


@dataclass(frozen=True)
class AnswersInFrench(Fault):
    """It opens in French, whatever the prompt's language."""


@dataclass(frozen=True)
class GivesTaskAnswers(Fault):
    """It gives one of the task's answers to any prompt."""


@dataclass(frozen=True)
class ChattyProse(Fault):
    """It opens with a greeting, and avoids line breaks and markup."""


@dataclass(frozen=True)
class Forgets(Fault):
    """It avoids the words of the right answer, and so gives a fluent wrong one."""


@dataclass(frozen=True)
class ForgetsAClass(Fault):
    """It takes the cohort's commonest class for another, as if the training rows had lacked it."""


@dataclass(frozen=True)
class SkipsThinking(Fault):
    """It closes its thought at once, and answers."""


@dataclass(frozen=True)
class NeverClosesThought(Fault):
    """It ends its turn while it is still thinking."""


@dataclass(frozen=True)
class TrainingRows(Fault):
    """Training rows are scored in place of a cohort's own."""
