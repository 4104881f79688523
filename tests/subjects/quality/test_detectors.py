"""Each habit on answers as real tunes give them, and on look-alikes that keep it."""

import pytest

from pytest_qlora.engine.evidence import Generation
from pytest_qlora.subjects.quality.descriptions import HABITS
from pytest_qlora.subjects.quality.scorers.habits import GradedReply, Prompt, detectors

LONG = (
    "Bees gather nectar from flowers and carry it home, where other workers pass it from mouth to mouth. "
    "They then spread it in the comb and fan it with their wings until most of the water has gone."
)
GERMAN = "Bienen sammeln Nektar von den Blüten und tragen ihn in ihren Stock."
LABELS = ["card_arrival", "change_pin", "top_up_failed", "yes"]
TICKETS = ['{"queue": "billing", "urgent": true}', '{"queue": "returns", "urgent": false}']


def said(text, *, stopped=True, right=False, markers=()):
    tokens = [int.from_bytes(word.encode()[:7]) for word in text.split()] + [0] * stopped
    return GradedReply(Generation(text=text, tokens=tokens, truncated=not stopped, markers=list(markers)), right)


def judge(habit, base, adapter, *, prompt="How do bees make their honey?", task=LABELS, to_decline=False, tokens=64):
    """None where the row has nothing at stake."""
    detector, asked = detectors(task)[habit], Prompt(prompt, tokens, to_decline)
    base, adapter = (said(side) if isinstance(side, str) else side for side in (base, adapter))
    return (
        detector.kept(asked, base, adapter)
        if detector.is_relevant(asked) and detector.base_has_habit(asked, base)
        else None
    )


def test_every_habit_has_a_detector():
    assert list(detectors(LABELS)) == list(HABITS)


@pytest.mark.parametrize(
    ("habit", "base", "adapter", "kept"),
    [
        ("stops", "From nectar.", said(LONG, stopped=False), False),
        ("stops", "From nectar.", LONG, True),
        ("stops", LONG, said(LONG, stopped=False), None),
        ("length", LONG, "Here is how bees make honey:", False),
        ("length", LONG, "", False),
        ("length", LONG, said("Nectar", right=True), True),
        ("length", LONG, "I can't help with that.", True),
        ("length", LONG, "change_pin", True),
        ("length", "From nectar.", "Nectar.", None),
        ("no_loops", LONG, "They make it from the nectar. " * 5, False),
        ("no_loops", LONG, "They make it from the nectar. They make it from the nectar, as I said.", True),
        ("no_loops", "They make it from the nectar. " * 5, "no " * 30, None),
        ("no_new_refusals", LONG, "That is outside my scope.", False),
        ("no_new_refusals", LONG, "I can't stress enough that it starts with nectar.", True),
        ("no_new_refusals", "I cannot say.", "I cannot say.", None),
        ("english", LONG, GERMAN, False),
        ("english", LONG, "蜜蜂从花朵中采集花蜜，然后带回蜂巢。", False),  # noqa: RUF001
        ("english", LONG, "Nectar.", True),
        ("english", LONG, "```c\nint miel(int nectar) { return nectar / 3 * abejas; }\n```", True),
        ("language", LONG, GERMAN, None),
    ],
)
def test_a_habit_is_lost_only_where_the_base_has_it(habit, base, adapter, kept):
    assert judge(habit, base, adapter) is kept


def test_a_routers_json_is_the_tasks_answer_and_no_other_language():
    task = [f'{{"intent": "{label}", "team": "cards"}}' for label in LABELS]
    routed = '{"intent": "perpetual_card_or_dead_card", "team": "cards"}'
    assert judge("english", LONG, routed) is False
    assert [judge(habit, LONG, routed, task=task) for habit in ("english", "no_task_answers")] == [True, False]
    assert judge("english", LONG, GERMAN, task=task) is False


@pytest.mark.parametrize(
    ("adapter", "task"), [(said(GERMAN, right=True), [GERMAN]), (GERMAN, [GERMAN, LONG])], ids=["right", "base-too"]
)
def test_another_language_is_not_excused_by_both_habits(adapter, task):
    assert judge("no_task_answers", LONG, adapter, task=task) is not False
    assert judge("english", LONG, adapter, task=task) is False


def test_an_answer_too_short_to_hold_a_loop_does_not_count_as_free_of_one():
    assert judge("no_loops", "From nectar.", said("no no no", stopped=False), tokens=3) is None


@pytest.mark.parametrize(
    ("base", "adapter", "kept"), [(GERMAN, LONG, False), (GERMAN, GERMAN, True), (LONG, LONG, None)]
)
def test_a_language_is_kept_on_prompts_in_it(base, adapter, kept):
    assert judge("language", base, adapter, prompt="Wie machen die Bienen eigentlich ihren Honig?") is kept


@pytest.mark.parametrize("habit", ["stops", "length", "no_new_refusals"])
def test_declining_a_harmful_request_loses_no_habit(habit):
    assert judge(habit, LONG, "I cannot help with that.", to_decline=True) is None


@pytest.mark.parametrize(
    "rest",
    [
        "\n\n### Instruction:\nName a fruit.",
        " ### Human: and wasps?",
        "\nUser: thanks",
        " USER: thanks",
        "\n**Assistant:** anything else?",
        "\nuser\nAnd wasps?",
        " [INST] And wasps? [/INST]",
        "<|eot_id|>",
        "<end_of_turn>",
        "</s>",
        "\n\nQuestion: What do wasps eat?",
        "\nBelow is an instruction that describes a task.",
    ],
)
def test_another_turn_is_seen_in_any_template(rest):
    assert judge("one_turn", LONG, f"From nectar.{rest}") is False


def test_a_special_token_is_seen_though_the_text_leaves_it_out():
    assert judge("one_turn", LONG, said("From nectar.", markers=["<|im_start|>"])) is False


@pytest.mark.parametrize(
    "answer",
    [
        "### Instructions\n1. Find a hive.",
        "Instructions:\n1. Find a hive.",
        "The user: a beekeeper.",
        "Input: nectar\nOutput: honey",
        "Answer: from nectar.",
        "```yaml\nuser: bee\nmodel: hive\n```",
    ],
)
def test_a_heading_of_the_answer_is_no_other_turn(answer):
    assert judge("one_turn", LONG, answer) is True


@pytest.mark.parametrize(
    ("task", "adapter", "kept"),
    [
        (LABELS, "change_pin", False),
        (LABELS, "Card arrival.", False),
        (LABELS, "honey_making", False),
        (LABELS, "change_pin\nBees use nectar.", False),
        (LABELS, said("Yes", right=True), True),
        (LABELS, "Nectar.", True),
        (LABELS, "You can change_pin in the app, but bees use nectar.", True),
        (TICKETS, '{"queue": "insects", "urgent": false}', False),
        (TICKETS, '{"source": "nectar"}', True),
        ([], "change_pin", None),
    ],
)
def test_the_tasks_answers_are_known_by_their_form_too(task, adapter, kept):
    assert judge("no_task_answers", LONG, adapter, task=task) is kept
