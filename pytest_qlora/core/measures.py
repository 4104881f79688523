"""What each score measures, in words to show beside it."""

from pytest_qlora.core.habits import HABITS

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
