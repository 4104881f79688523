"""The words that verdicts and reports use for each scorer and each habit."""

from dataclasses import dataclass

BY_LOGITS = frozenset({"likelihood", "perplexity", "multiple_choice", "kl"})
"""The scorers that read a model's logits rather than its answers."""
HABIT = "habit:"
"""The prefix of `CohortScores.scorer` for a habit. The habit's name follows it."""
LM_EVAL = "lm-eval:"
"""The prefix of `CohortScores.scorer` for a metric of lm-evaluation-harness."""

_MEASURES = {
    "exact": "share of answers equal to the reference",
    "normalized": "share of answers equal to the reference, apart from case and punctuation",
    "contains": "share of answers that contain the reference",
    "keywords": "share of answers that contain the expected words",
    "regex": "share of answers in the expected form",
    "json": "share of answers that are JSON",
    "json_match": "share of answers that are JSON equal to the reference",
    "number": "share of answers whose final number is the reference's",
    "json_schema": "share of answers that fit the JSON Schema",
    "tool_calls": "share of replies with the right tool calls, or with none where none is expected",
    "rouge_l": "ROUGE-L against the reference",
    "chrf": "chrF against the reference",
    "language": "share of answers in the expected language",
    "refusal": "share of requests correctly refused or answered",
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
    "keywords": "correctly answers",
    "regex": "follows the format on",
    "language": "keeps the language on",
}


@dataclass(frozen=True)
class Habit:
    """The phrases from which a habit's verdict is built."""

    kept: str
    broken: str
    rows: str
    """Describes the rows on which the base has the habit. It follows the word "rows"."""
    usual_cause: str
    usual_limit: float
    """The limit in the contract file that `qlora init` writes. `qlora export` uses it as its default."""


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
        "not in English that the base answers in the same language",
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
        "it does not give the task's answers to unrelated prompts",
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
        "switch thinking off in [base] chat_template_kwargs and serve the adapter that way",
        0.20,
    ),
}


def what_it_measures(scorer: str) -> str:
    """Return a phrase that explains a scorer's mean, such as "share of answers equal to the reference"."""
    if habit := HABITS.get(scorer.removeprefix(HABIT)) if scorer.startswith(HABIT) else None:
        return f"share of answers where {habit.kept}"
    if scorer.startswith(LM_EVAL):
        return f"mean of lm-eval's {scorer.removeprefix(LM_EVAL)}"
    return _MEASURES.get(scorer, f"mean of {scorer}")


def passing_verb(scorer: str) -> str:
    """Return the verb for passing a row under this scorer, such as "refuses" in "the base refuses 7 of 100"."""
    return _PASSES.get(scorer, "passes")
