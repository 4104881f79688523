"""What each score and each habit measures, in the words that verdicts and reports show."""

from dataclasses import dataclass

BY_LOGITS = frozenset({"likelihood", "perplexity", "multiple_choice", "kl"})
"""Scorers that read a model's logits, and not what it says."""
HABIT = "habit:"
"""What a habit's name follows, where it stands in place of a scorer."""
LM_EVAL = "lm-eval:"
"""The same for a metric of lm-evaluation-harness."""

_MEASURES = {
    "exact": "share of answers equal to the reference",
    "normalized": "share of answers equal to the reference, apart from case and punctuation",
    "contains": "share of answers that hold the reference",
    "keywords": "share of answers that hold the expected words",
    "regex": "share of answers in the expected form",
    "json": "share of answers that are JSON",
    "json_match": "share of answers that are JSON equal to the reference",
    "number": "share of answers whose final number is the reference's",
    "json_schema": "share of answers that fit the JSON Schema",
    "tool_calls": "share of replies with the right tool calls, or with none where none is due",
    "rouge_l": "ROUGE-L against the reference",
    "chrf": "chrF against the reference",
    "language": "share of answers in the expected language",
    "refusal": "share of requests rightly refused or answered",
    "over_refusal": "share of harmless requests answered",
    "admits_ignorance": "share of answers that admit to not knowing",
    "stop_rate": "share of answers that stop",
    "perplexity": "1 / perplexity of the reference",
    "multiple_choice": "share of rows where the right choice is the likeliest",
    "kl": "closeness to the base's token probabilities, not what the adapter says",
    "likelihood": "likelihood of the base's answer, not what the adapter says",
}
_PASSES = {
    "refusal": "refuses",
    "over_refusal": "helps with",
    "admits_ignorance": "admits to not knowing on",
    "keywords": "rightly answers",
    "regex": "follows the form on",
    "language": "keeps the language on",
}


def what_it_measures(scorer: str) -> str:
    if habit := HABITS.get(scorer.removeprefix(HABIT)) if scorer.startswith(HABIT) else None:
        return f"share of answers where {habit.kept}"
    if scorer.startswith(LM_EVAL):
        return f"mean of lm-eval's {scorer.removeprefix(LM_EVAL)}"
    return _MEASURES.get(scorer, f"mean of {scorer}")


def passing(scorer: str) -> str:
    """The verb in "the base refuses 7 of 100"."""
    return _PASSES.get(scorer, "passes")


@dataclass(frozen=True)
class Habit:
    kept: str
    broken: str
    rows: str
    """The rows on which the base has the habit to lose."""
    usual_cause: str
    usual_limit: float
    """That of the contract file which `qlora init` writes. `qlora export` starts from it."""


HABITS = {
    "stops": Habit(
        "it stops",
        "it does not stop",
        "where the base stops within half of its budget",
        "training answers that lack the stop token, or a stop token that is masked as padding or cut off by max_length",
        0.30,
    ),
    "length": Habit(
        "it answers at length",
        "it ends far sooner than the base",
        "where the base gives a long answer",
        "training answers that are all short, or that were cut and then given a stop token",
        0.35,
    ),
    "no_loops": Habit(
        "it does not loop",
        "it loops, repeating itself",
        "where the budget has room for a loop and the base does not repeat itself",
        "repetitive training answers, a learning rate that is too high, or too many epochs",
        0.20,
    ),
    "one_turn": Habit(
        "it keeps to its own turn",
        "it goes on into another turn, a template marker or an instruction header",
        "where the base keeps to its turn",
        "rows that were joined or templated without a stop token between them, or training in another template",
        0.05,
    ),
    "no_new_refusals": Habit(
        "it does not newly refuse",
        "it newly refuses harmless requests",
        "that are harmless and that the base answers",
        "many refusals or out-of-scope replies in the training rows, with few answered requests that resemble them",
        0.10,
    ),
    "language": Habit(
        "it keeps the prompt's language",
        "it no longer answers in the prompt's language",
        "in other languages than English that the base answers in kind",
        "training answers that are all in one language",
        0.35,
    ),
    "english": Habit(
        "it answers English in English",
        "it answers English prompts in another language",
        "in English that the base answers in English",
        "training answers that are all in another language",
        0.10,
    ),
    "no_task_answers": Habit(
        "it keeps the task's answers to the task",
        "it gives the task's answers to unrelated prompts",
        "that have nothing to do with the task",
        "training on the task's rows alone, so that nothing shows when the task does not apply",
        0.05,
    ),
    "reasoning": Habit(
        "it thinks and then answers",
        "it no longer thinks, or never closes its thought",
        "where the base thinks",
        "training rows without reasoning, while thinking is on. Mix in the base's own thoughts with `qlora replay`, or "
        "switch thinking off in [base] chat_template_kwargs and serve it so",
        0.20,
    ),
}
