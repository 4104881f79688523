import json
import re
from pathlib import Path

import pytest

from pytest_qlora.core.files import file_digest
from tests.support import servable

pytestmark = pytest.mark.thorough


def kept_by_ollama(project):
    return sorted(f"{file.parent.name}:{file.name}" for file in project.root.glob("ollama/manifests/*/*/*/*"))


def test_one_command_gives_a_judged_model_in_ollama(router, qlora):
    ran = qlora("export", "--gguf", "q8_0", "--ollama", "router:v1", "--output", "out", "--json")
    assert (ran.code, ran.json["status"], ran.json["warnings"]) == (0, "held", []), ran.text
    figures = ran.json["figures"]
    assert figures["base"] == 0 < 0.9 < figures["judged"] == figures["exported"]
    assert {figures["habits"][name]["status"] for name in ("stops", "length", "no_task_answers")} == {"held"}
    assert kept_by_ollama(router) == ["router:v1"]
    modelfile = Path("out/Modelfile").read_text()
    assert f'SYSTEM """{servable.SYSTEM}"""' in modelfile
    assert 'PARAMETER stop "<|im_end|>"' in modelfile
    record = json.loads(Path("out/export.json").read_text())
    assert record["files"] == {name: file_digest(Path("out", name)) for name in ("model-Q8_0.gguf", "Modelfile")}
    assert not any("template" in what for what in record["unverified"])


def test_a_quantization_that_loses_the_tune_is_caught_and_one_that_keeps_it_is_not(router, qlora):
    ran = qlora("export", "--gguf", "Q1_0", "--output", "out", "--scores-within", "0.05", "--json")
    assert (ran.code, "export.scores" in ran.codes) == (1, True), ran.json["summary"]
    assert not Path("out").exists()
    ran = qlora("export", "--gguf", "Q5_0")
    assert (ran.code, ran.text.count("HELD: Q5_0 through llama-server")) == (0, 1), ran.text


@pytest.mark.parametrize(
    ("through", "template"),
    [
        (["--ollama", "router"], "{{ range .Messages }}[INST] {{ .Content }} [/INST]{{ end }}"),
        # As many tokens as the right one.
        ([], "{% for m in messages %}<|im_start|>user\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"),
    ],
    ids=["ollama", "llama-server"],
)
def test_a_wrong_template_is_caught(router, qlora, through, template):
    router.write("wrong.txt", template)
    ran = qlora("export", "--gguf", "Q8_0", *through, "--template", "wrong.txt", "--json")
    assert (ran.code, ran.json["violations"][0]["code"]) == (1, "export.template"), ran.text
    assert kept_by_ollama(router) == []


def test_an_unknown_type_is_refused_before_any_work(router, qlora, no_workers):
    with no_workers():
        ran = qlora("export", "--gguf", "Q4_KM")
    assert ran.code == 2
    assert re.search('no type "Q4_KM".*Q4_K_M', ran.text)
