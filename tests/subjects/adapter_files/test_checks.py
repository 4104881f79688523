"""Verdicts of the check on an adapter's files, from evidence built in the test."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.lab.evidence import Layout
from pytest_qlora.subjects.adapter_files.evidence import AdapterFiles, BaseReference, Contents, Tokens
from tests.support.verdicts import said

LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
LAYOUT = {"architecture": "A", "expected": 4, "missing": [], "unexpected": [], "misshapen": {}, "unmatched": {}}
LAYOUT |= {"idle_alternatives": [], "layers": 2, "adapted_layers": 2, "base_rows": 100, "saved_rows": 0}
LAYOUT |= {"trains_embeddings": False}
TOKENS = {"own": True, "size": 100, "base_size": 100, "moved": [], "template": None, "unstopped": {}}
TOKENS |= {"inherited": False}
BASE = {"recorded": "acme/m", "is_path": False, "recorded_revision": None, "declared": True, "declared_id": "acme/m"}
UNDECLARED = {"declared": False, "declared_id": None}
KEY = "base_model.model.layers.0.q.lora_A.weight"


def files(**changes):
    """Build the evidence of a sound adapter. Each keyword changes the nested model that has a field of that name."""

    def part(kind, **fields):
        return kind(**fields | {key: changes.pop(key) for key in list(changes) if key in kind.model_fields})

    layout, tokens = part(Layout, **LAYOUT), part(Tokens, **TOKENS)
    contents = part(Contents, tensors=4, modules=2, layout=layout, tokens=tokens)
    found = part(AdapterFiles, problems=[], contents=contents, base=part(BaseReference, **BASE))
    return found.model_copy(update={"config": LORA | changes})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"contents": None}, "?empty"),
        ({"base": None}, "?empty"),
        ({"unreadable": "it is cut short"}, "truncated"),
        ({"unreadable": "no header"}, "unreadable"),
        ({"layout": None}, ""),
        ({"layout": None, "unresolved": "offline"}, "?base_unavailable"),
        ({"layout": None, "unresolved": "offline", "refused": "bad"}, "config"),
        ({"refused": "q not found in the base"}, "unmatched"),
        ({"tensors": 0, "missing": [KEY]}, "empty"),
        ({"not_finite": [KEY]}, "not_finite"),
        ({"dead": ["layers.0.q"]}, "zero_update"),
        ({"dead": ["vision_tower.q"]}, "~zero_update"),
        ({"dead": ["mlp.experts.0.up"]}, "~zero_update"),
        ({"dead": ["vision_tower.q", "vision_tower.v"]}, "zero_update"),
        ({"dead": ["vision_tower.q", "layers.0.q"], "modules": 3}, "zero_update"),
        ({"differs_from_pickle": True}, "stale_weights"),
        ({"already_in_base": True}, "residual_base"),
        ({"unsaved": [KEY]}, "unsaved_weights"),
        ({"unknown_keys": {"new": True}}, "unknown_key"),
        ({"unknown_keys": {"new": None}}, "~unknown_key"),
        ({"init_lora_weights": "pissa"}, "~residual_base"),
        ({"init_lora_weights": "corda"}, "residual_base"),
        ({"packaged_lora": LORA | {"use_dora": False, "rank_pattern": {}}}, ""),
        ({"packaged_lora": LORA | {"lora_alpha": 16}}, "scaling"),
        ({"packaged_lora": LORA | {"use_rslora": False}, "use_rslora": True}, "scaling"),
        *(({"lora_alpha": bad}, "scaling") for bad in (0, -1, math.inf, math.nan, "8", True)),
        ({"lora_alpha": 0, "peft_type": "IA3"}, ""),
        ({"alpha_pattern": {"q": 0}}, "scaling"),
        *(({"lora_alpha": alpha}, "") for alpha in (1 / 16, 256)),
        *(({"lora_alpha": alpha}, "~scaling") for alpha in (0.062, 257)),
        ({"lora_alpha": 256, "use_rslora": True}, "~scaling"),
        ({"missing": [KEY]}, "missing_tensors"),
        ({"unexpected": [KEY]}, "unexpected_tensors"),
        ({"missing": [KEY], "unexpected": [KEY.replace("q.", "q._wrapped.")]}, "renamed_keys"),
        ({"missing": [KEY], "unexpected": [KEY.replace("A.", "A.default.")]}, "renamed_keys"),
        ({"missing": [KEY], "unexpected": [KEY.replace("0", "1")]}, "missing_tensors unexpected_tensors"),
        ({"missing": [KEY], "unexpected": [KEY.replace("0.", "0.attention.")]}, "renamed_keys"),
        ({"misshapen": {"a": ([1], [2]), "b": ([1], [2])}}, "shape"),
        ({"unmatched": {"modules_to_save": ["x"]}}, "unmatched"),
        ({"unmatched": {"rank_pattern": ["x"]}}, "~unmatched"),
        ({"idle_alternatives": ["x"]}, "~unmatched"),
        ({"adapted_layers": 1}, "~few_layers"),
        ({"adapted_layers": 1, "layers_to_transform": [0]}, ""),
        ({"adapted_layers": 0}, ""),
        ({"tokenizer_error": "bad"}, "tokenizer"),
        ({"tokens": None}, "~no_tokenizer"),
        ({"tokens": None, "base_rows": 1} | UNDECLARED, "no_tokenizer"),
        ({"tokens": None, "base_rows": 0} | UNDECLARED, "~no_tokenizer"),
        ({"tokens": None, "layout": None} | UNDECLARED, "~no_tokenizer"),
        ({"own": False}, "~no_tokenizer"),
        ({"moved": ["a"]}, "tokenizer"),
        ({"reads_otherwise": "it splits"}, "tokenizer"),
        ({"other_parts": ["decoder"]}, "~tokenizer"),
        ({"template": "dropped"}, "template"),
        ({"template": "changed"}, "~template"),
        ({"unstopped": {"<end>": 1}}, "stop_token"),
        ({"unstopped": {"<end>": 1}, "inherited": True}, "~stop_token"),
        ({"unstopped": {"<end>": 1}, "will_be_packaged": True}, "~stop_token"),
        ({"unstopped": {"<end>": 1}, "task_type": "SEQ_CLS"}, ""),
        ({"size": 101}, "vocabulary"),
        ({"size": 101, "base_size": 101}, "~vocabulary"),
        ({"size": 101, "saved_rows": 101}, "vocabulary"),
        ({"size": 101, "saved_rows": 101, "trains_embeddings": True}, "~vocabulary"),
        ({"saved_rows": 101, "trains_embeddings": True}, "vocabulary"),
        ({"size": 99, "saved_rows": 99, "trains_embeddings": True}, "vocabulary"),
        ({"added": ["<new>"]}, "vocabulary"),
        ({"added": ["<new>"], "trains_embeddings": True}, ""),
        ({"recorded": None}, "~base_reference"),
        ({"recorded": None} | UNDECLARED, "base_reference"),
        ({"is_path": True}, "~base_reference"),
        ({"is_path": True} | UNDECLARED, "base_reference"),
        ({"recorded_revision": "a"}, ""),
        ({"declared_revision": "b"}, ""),
        ({"recorded_revision": "a", "declared_revision": "b"}, "~base_reference"),
        ({"recorded": "acme/m-bnb-4bit"}, "base_reference"),
        ({"recorded": "acme/m-bnb-4bit", "declared_id": "acme/m-bnb-4bit"}, ""),
        ({"recorded": "acme/m-bnb-4bit", "declared_id": None, "stored_quantized": True}, ""),
        ({"recorded": "acme/m-bnb-4bit", "declared_id": None}, "base_reference"),
        ({"recorded": "acme/other", "stored_quantized": True}, "base_reference"),
        ({"stored_quantized": True} | UNDECLARED, "base_reference"),
        ({"recorded": "acme/other"}, "base_reference"),
        ({"recorded": "mirror/Meta-M"}, "~base_reference"),
        ({"declared_id": "mirror/Meta-M"}, "~base_reference"),
        ({"unresolved": "HTTP 404"} | UNDECLARED, "base_reference"),
        ({"unresolved": "HTTP 503"} | UNDECLARED, ""),
    ],
    ids=str,
)
def test_each_finding_gives_its_verdict(changes, expected):
    assert said(checks.files_are_sound(files(**changes))) == expected
