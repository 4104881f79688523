"""Verdicts of the checks on server rules and on a running server, from evidence built in the test."""

import pytest

from pytest_qlora import checks
from pytest_qlora.engine.evidence import ServedReply
from pytest_qlora.subjects.quality.evidence import Answer
from pytest_qlora.subjects.serving.evidence import Exchange, Servable, Served
from tests.subjects.adapter_files.test_checks import LORA
from tests.support.verdicts import STEP, said

EXPERTS = {"target_parameters": ["experts.up"]}


@pytest.mark.parametrize(
    ("changes", "by_vllm", "by_llama_cpp", "by_transformers"),
    [
        ({}, "", "", ""),
        ({"ranks": {}}, "?empty", "?empty", "?empty"),
        ({"ranks": {"q": 8}}, "scale", "scale", "scale"),
        ({"ranks": {"mlp.experts": 8}}, "scale", "scale", "scale"),
        ({"ranks": {"q": 8}} | EXPERTS, "scale", "scale unsupported", "scale"),
        ({"ranks": {"mlp.experts": 8}} | EXPERTS, "", "unsupported", ""),
        ({"ranks": {"mlp.experts": 9}} | EXPERTS, "scale", "scale unsupported", "scale"),
        ({"ranks": {"mlp.experts": 9}, "rank_pattern": {"x": 3}} | EXPERTS, "", "unsupported", ""),
        ({"peft_type": "IA3", "ranks": {}, "other_tensors": ["q.ia3"]}, "unsupported", "unsupported", ""),
        ({"peft_type": "PREFIX_TUNING"}, "unsupported", "unsupported", "unsupported"),
        ({"use_dora": True, "other_tensors": ["q.lora_magnitude_vector"]}, "dora", "dora", "dora"),
        ({"init_lora_weights": "pissa"}, "residual_base", "residual_base", ""),
        ({"use_qalora": True}, "unsupported", "unsupported", ""),
        ({"alora_invocation_tokens": [1]}, "unsupported", "", "unsupported"),
        ({"alora_invocation_tokens": [1], "rules": 1}, "unsupported", "unsupported", ""),
        ({"other_tensors": ["norm.weight"]}, "saved_modules", "saved_modules", ""),
        ({"other_tensors": ["lm_head.base_layer.weight"]}, "", "", ""),
        ({"other_tensors": ["score.weight"]}, "", "saved_modules", ""),
        ({"resized_vocabulary": True}, "vocabulary", "vocabulary", "vocabulary"),
        ({"classes": ("A", "B")}, "unbound", "", "unbound"),
        ({"bias": "all"}, "unsupported", "", ""),
        ({"max_lora_rank": 4}, "", "", ""),
        ({"max_lora_rank": 4, "rank_pattern": {"v": 5}}, "rank", "", ""),
        ({"ranks": {"q": 4, "lm_head": 4}}, "lm_head", "", ""),
        (
            {"ranks": {"q": 4, "lm_head": 4}, "enable_embedding_modules": True, "tied_embeddings": True},
            "",
            "lm_head",
            "",
        ),
        ({"use_rslora": True}, "", "scale", ""),
        *(({"architecture": name}, "architecture", "", "") for name in ("GPT2LMHeadModel", "MambaForCausalLM")),
        ({"architecture": "FalconH1ForCausalLM"}, "", "", ""),
    ],
    ids=str,
)
def test_each_servers_rules_give_their_verdict(changes, by_vllm, by_llama_cpp, by_transformers):
    fields = {"version": "1", "max_lora_rank": 16, "enable_embedding_modules": False, "ranks": {"q": 4}, "rules": 2}
    fields |= {"other_tensors": [], "resized_vocabulary": False, "tied_embeddings": False, "config": LORA | changes}
    fields |= {key: value for key, value in changes.items() if key in Servable.model_fields}
    verdicts = [
        checks.server_accepts(Servable(server=name, **fields)) for name in ("vllm", "llama.cpp", "transformers")
    ]
    assert list(map(said, verdicts)) == [by_vllm, by_llama_cpp, by_transformers]


@pytest.mark.parametrize("server", ["vllm", "llama.cpp"])
def test_rank_and_alpha_are_8_where_the_config_leaves_them_out(server):
    fields = {"version": "1", "max_lora_rank": 8, "enable_embedding_modules": False, "ranks": {"q": 8}}
    fields |= {"other_tensors": [], "resized_vocabulary": False, "tied_embeddings": False}
    assert said(checks.server_accepts(Servable(server=server, config={"peft_type": "LORA"}, **fields))) == ""


def exchange(text="tuned", *, base="plain", judged="tuned", score=None, had_room=True, **reply):
    sides = {"base": Answer(text=base, score=0), "judged": Answer(text=judged, score=1)}
    reply = ServedReply(**{"text": text, "counted_by_server": True} | reply)
    return Exchange(cohort="c", line=1, had_room=had_room, reply=reply, score=score, **sides)


def served(*groups, seconds=2):
    """Build a server's evidence. Each group is a number of rows, and the exchange to repeat for them."""
    exchanges = [one for rows, one in groups for _ in range(rows)]
    ranges = {"c": (0, 1)} if any(one.score is not None for one in exchanges) else {}
    return Served(url="u", model="m", concurrency=1, seconds=seconds, exchanges=exchanges, score_ranges=ranges)


ALIKE = {"base": "Yes it is", "judged": "Yes indeed"}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(6, exchange())], ""),
        ([(5, exchange())], "?inconclusive"),
        ([(1, exchange(truncated=True)), (6, exchange(had_room=False))], ""),
        ([(6, exchange("plain"))], "like_the_base"),
        ([(5, exchange("plain"))], "?inconclusive"),
        ([(6, exchange("other"))], "differs"),
        ([(6, exchange()), (6, exchange("other"))], ""),
        ([(6, exchange()), (6, exchange("plain"))], "?inconclusive"),
        ([(6, exchange()), (60, exchange("same", base="same", judged="same"))], ""),
        ([(6, exchange()), (60, exchange("Yes it is", **ALIKE))], ""),
        ([(60, exchange("Yes it is", score=1, **ALIKE))], "like_the_base"),
        ([(60, exchange("Yes, indeed", score=1, **ALIKE))], "differs"),
        ([(60, exchange("Yes in deed", score=1, **ALIKE))], ""),
        ([(6, exchange("abcdefgh", base="abcdefgh", judged="abcdefgX"))], "like_the_base"),
        ([(6, exchange("abcdefghi", base="abcdefghi", judged="abcdefghX"))], "?inconclusive"),
        ([(6, exchange("other", base=""))], "differs"),
        ([(6, exchange("tunedX"))], "does_not_stop"),
        ([(6, exchange("tuned and on", had_room=False))], ""),
        ([(17, exchange(truncated=True)), (83, exchange())], "does_not_stop"),
        ([(16, exchange(truncated=True)), (84, exchange())], ""),
        ([(6, exchange(reasoning="hm"))], "other_mode"),
        ([(6, exchange(unparsed=True, retried=["503"]))], "~retried ~unparsed"),
        ([(6, exchange()), (60, exchange("plain", answered=False))], "?unanswered"),
        ([(1, exchange(answered=False))], "?unanswered"),
        ([(60, exchange(score=0))], "scores"),
        ([(60, exchange(score=1)), (9, exchange())], ""),
    ],
)
def test_a_servers_answers_give_their_verdict(groups, expected):
    assert said(checks.serves_the_tune(served(*groups), scores_within=0.1)) == expected


def timed(first=1, seconds=2, tokens=3, **more):
    return exchange(first_token_seconds=first, seconds=seconds, tokens=tokens, **more)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(2, timed())], ""),
        ([(2, timed(first=1 + STEP))], "first_token"),
        ([(2, timed(seconds=2 + STEP))], "token_time"),
        ([(3, timed(tokens=2))], "token_time"),
        ([(5, timed(tokens=1))], "throughput"),
        ([(96, timed()), (5, timed(9, 99))], ""),
        ([(95, timed()), (6, timed(9, 99))], "first_token token_time"),
        ([(1, timed()), (1, timed(answered=False))], "?unanswered"),
        ([(1, timed(answered=False))], "?unanswered"),
        ([], "?empty"),
        ([(1, timed()), (1, timed(counted_by_server=False))], "~no_usage"),
    ],
)
def test_a_servers_speed_gives_its_verdict(groups, expected):
    limits = {"first_token_seconds": 1, "seconds_per_token": 0.5, "tokens_per_second": 3}
    assert said(checks.serves_in_time(served(*groups), **limits)) == expected
