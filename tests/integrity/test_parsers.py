"""What fuzzing has found, and that the inputs from which it starts are sound."""

import json

import pytest

from pytest_qlora.core.errors import BadInput
from tests.drafting.look_alikes import TRL
from tests.integrity.parsers import PARSERS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PARSERS)
def test_sound_inputs_are_not_refused(name):
    parse, sound = PARSERS[name]
    assert [parse(data) for data in sound] == [None] * len(sound) != []


HUGE = "9" * 400
FINDINGS = {
    "text config": ("model_settings", '{"text_config": 5}', "text_config is not a JSON object"),
    "architectures": ("model_settings", '{"vision_config": {}, "architectures": 5}', "architectures is not"),
    "template": ("model_settings", '{"chat_template": [{}]}', "needs a name and a template"),
    "offsets": ("weights_header", f'{{"w": {{"dtype": 1, "shape": [], "data_offsets": [{HUGE}, 0.5]}}}}', "header"),
    "step": ("trainer_state", f'{{"log_history": [{{"step": {HUGE}, "loss": 1}}]}}', "entry 1 of log_history"),
    "size": ("out_of_memory", f"Tried to allocate {HUGE} GiB", "not a CUDA out-of-memory message"),
    "capacity": ("recipe", f'[base]\nmodel = "m"\n[target]\ncapacity = "{HUGE} GiB"', "is not a size"),
    "dotted key": ("recipe", "a." * 500_000 + "a = 1", "nested"),
    "long name": ("other_trainers_config", f"{TRL}dataset_name: acme/{HUGE * 20}", None),
    "long first part": ("other_trainers_config", f"{TRL}dataset_name: {HUGE}x/a", None),
    "rank": ("other_trainers_config", f"{TRL}lora_r: {HUGE}", "lora_r should be a whole number"),
    "loss": ("trainer_state", json.dumps({"log_history": [{"loss": 1}] * 7 + [{"loss": 1e308}]}), None),
    "half a character": ("stream", '{"choices": [{"text": "\\ud800", "finish_reason": "stop"}]}', None),
    "usage": ("stream", '{"usage": {"completion_tokens": Infinity}}', None),
    "deep chunk": ("stream", "[" * 5000, None),
    "deep call": ("tool_calls", "<|start|>" + "[s>" * 5000 + "<|end|>", None),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_is_read_or_refused_with_its_cause(finding):
    name, text, cause = FINDINGS[finding]
    if cause is None:
        assert PARSERS[name][0](text.encode()) is None
    else:
        with pytest.raises(BadInput, match=cause):
            PARSERS[name][0](text.encode())
