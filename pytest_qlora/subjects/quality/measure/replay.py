"""Makes replay rows: the base's own answers to general prompts. Training on them limits forgetting."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Message, Row
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.dataset.measure import held_out_files
from pytest_qlora.subjects.dataset.repeats import Questions
from pytest_qlora.subjects.quality.measure.answers import base_completions
from pytest_qlora.subjects.quality.measure.samples import Sample

_ANSWER_TOKENS = 256


@dataclass(frozen=True)
class Replay:
    rows: list[Row]
    left_out: Counter[str]
    """How many prompts were left out, for each reason."""


def replay(lab: Lab, prompts: Sequence[Row], *, most: int | None, max_new_tokens: int | None, seed: int) -> Replay:
    """Have the base answer up to `most` of the prompts, and return the finished answers as training rows."""
    data, left_out = lab.recipe.data, Counter[str]()
    asked = [_unanswered(row, data.system if data else None) for row in prompts]
    validation, cohorts = held_out_files(lab)
    held_out = [row for name, source in [*validation.items(), *cohorts.items()] for row in lab.rows(name, source)]
    # A training prompt with the base's answer would contradict the training row.
    known = {"held out": held_out, "trained on already": lab.training_rows if data else []}
    for why, rows in known.items():
        questions = Questions(why)
        questions.add(rows)
        alike = {index for found in questions.matches(asked) for index in found}
        left_out[why] += len(alike)
        asked = [row for index, row in enumerate(asked) if index not in alike]
    distinct = {row.question: row for row in reversed(asked) if row.question}
    left_out["repeated or empty"] += len(asked) - len(distinct)
    asked = list(distinct.values())[::-1]
    random.Random(seed).shuffle(asked)
    left_out["beyond --rows"] += len(asked) - len(asked[:most])
    if not (asked := asked[:most]):
        return Replay([], +left_out)

    table = CohortTable(data="", max_new_tokens=max_new_tokens, answer_tokens=max_new_tokens or _ANSWER_TOKENS)
    generations = base_completions(lab, [Sample("the replay prompts", table, asked)])[0].generations
    answered = []
    for index, row in enumerate(asked):
        answer = generations[index]
        if answer.truncated:  # Training adds a stop token, so a cut answer would teach the model to stop early.
            left_out["unfinished at --max-new-tokens"] += 1
        elif not answer.finite or answer.open_thought or not (answer.text.strip() or answer.tool_calls):
            left_out["answered with nothing"] += 1
        else:
            answered.append(
                lab.in_mode(row).model_copy(update={"messages": [*row.messages, _assistant_turn(row, answer)]})
            )
    return Replay(answered, +left_out)


def general_prompts() -> list[Row]:
    """Return the general prompts that come with pytest-qlora."""
    text = (resources.files("pytest_qlora.subjects.quality.starters") / "general_prompts.txt").read_text("utf-8")
    return [
        Row(messages=[{"role": "user", "content": prompt}], line=line)
        for line, prompt in enumerate(text.splitlines(), start=1)
    ]


def _unanswered(row: Row, system: str | None) -> Row:
    """Return the row without its answer, and with the `system` prompt added if the row has none."""
    turns = [{"role": "user", "content": row.prompt}] if row.is_text else row.context
    if system and turns and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": system}, *turns]
    return row.model_copy(update={"messages": turns or row.messages, "plain": row.plain and not system, "columns": {}})


def _assistant_turn(row: Row, reply: Reply) -> Message:
    """Build the assistant's turn from a reply. It includes the reasoning, so that a thinking model keeps thinking."""
    turn: Message = {"role": "assistant", "content": reply.text if row.plain else reply.text.strip()}
    calls = [{"type": "function", "function": dict(call)} for call in reply.tool_calls]
    return turn | {
        key: value for key, value in (("reasoning_content", reply.reasoning), ("tool_calls", calls)) if value
    }
